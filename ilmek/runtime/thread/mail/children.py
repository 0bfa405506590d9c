"""Reading how a thread's children have ended."""

from collections.abc import Collection
from typing import NamedTuple

from pydantic_core import to_json

from ilmek.storage.children.parents import ENDED, parent_of
from ilmek.storage.commits import read_state, retrying
from ilmek.storage.damage import reading
from ilmek.storage.deltas import last_document
from ilmek.storage.port import Port
from ilmek.storage.rows import Loaded, ThreadRow
from ilmek.storage.stopping.batches import RowBatches

_PAGE = 1_000


class Ending(NamedTuple):
    at: int
    status: str  # one of `ENDED`, or "deleted"
    graph: str
    version: int
    value: str  # the state of one that is done, else its error


def is_child(row: ThreadRow | None, parent: ThreadRow) -> bool:
    return row is not None and (link := parent_of(row)) is not None and link.uid == parent.uid


def ending_of(loaded: Loaded, parent: ThreadRow) -> Ending | None:
    if (row := loaded.thread) is None or not is_child(row, parent):
        return Ending(loaded.now, "deleted", "", 0, "null")
    if row.status not in ENDED:
        return None
    with reading(row.thread_id):
        value = last_document(loaded.checkpoints) if row.status == "done" else row.error
    return Ending(row.updated_at, row.status, row.graph, loaded.checkpoints[-1].version, to_json(value).decode())


async def children_among(port: Port, parent: ThreadRow, thread_ids: Collection[str]) -> list[ThreadRow]:
    ids, rows = list(thread_ids), list[ThreadRow | None]()
    if (batches := port.extension(RowBatches)) is None:
        rows += [(await retrying(port, port.read_thread, each)).thread for each in ids]
    else:
        for start in range(0, len(ids), _PAGE):
            rows += await retrying(port, batches.read_rows, ids[start : start + _PAGE])
    return [row for row in rows if row is not None and is_child(row, parent)]


async def ended_children(port: Port, parent: ThreadRow, children: Collection[str]) -> dict[str, ThreadRow | None]:
    """The rows of those that have ended; `None` for one that was deleted."""
    found = {row.thread_id: row for row in await children_among(port, parent, children)}
    return {each: found.get(each) for each in children if each not in found or found[each].status in ENDED}


async def read_endings(port: Port, parent: ThreadRow, children: Collection[str]) -> dict[str, Ending]:
    endings = {each: ending_of(await read_state(port, each), parent) for each in children}
    return {each: ending for each, ending in endings.items() if ending is not None}
