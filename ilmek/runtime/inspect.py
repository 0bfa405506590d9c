"""Reading a thread and its history, outside a run."""

import asyncio
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from ilmek.arguments import checked_count, checked_seconds
from ilmek.errors import ThreadStateError
from ilmek.graphs.compiled import Graph, S
from ilmek.results import Snapshot, Thread, later
from ilmek.runtime.scope.options import checked_thread
from ilmek.runtime.thread.forks import checkpoint_seq
from ilmek.runtime.thread.head import stored_tasks
from ilmek.runtime.thread.opening import check_graph_fits, open_thread
from ilmek.runtime.thread.versions import restore
from ilmek.runtime.thread.views import checkpoint_id, thread_of, unfinished_nodes
from ilmek.state import Sharing, Values
from ilmek.storage import deltas
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import retrying
from ilmek.storage.damage import reading
from ilmek.storage.hints import thread_topic
from ilmek.storage.journal.fold import Journal
from ilmek.storage.listings import pending_of, to_datetime
from ilmek.storage.rows import CheckpointRow, EntryRow, ThreadRow

_AT_REST = ("done", "cancelled", "error", "aborted", "interrupted")


async def get_thread(graph: Graph[S], *, thread_id: str | UUID, checkpointer: Checkpointer) -> Thread[S] | None:
    """The thread as last committed, or `None`. Reading never blocks a run or runs a reducer."""
    thread_id = checked_thread(graph, thread_id, checkpointer)
    _, draft = await open_thread(graph, checkpointer, thread_id)
    if draft is None:
        return None
    draft.head.check_tasks(thread_id)
    return thread_of(draft)


async def wait_thread(
    graph: Graph[S], *, timeout: float | timedelta | None = None, thread_id: str | UUID, checkpointer: Checkpointer
) -> Thread[S]:
    """Wait until the thread has finished, failed or paused for a person, whoever runs it; or raise `TimeoutError`."""
    thread_id = checked_thread(graph, thread_id, checkpointer)
    seconds = math.inf if timeout is None else checked_seconds(timeout, "timeout")
    hints, give_up = local_of(checkpointer).hints, time.monotonic() + seconds
    async with hints.waiting(thread_topic(thread_id)) as hint:
        while row := (await retrying(checkpointer, checkpointer.read_thread, thread_id)).thread:
            check_graph_fits(graph, row)
            if row.status in _AT_REST:
                thread = await get_thread(graph, thread_id=thread_id, checkpointer=checkpointer)
                # A pause that is past its deadline waits for a worker, and no longer for a person.
                if thread and thread.status in _AT_REST and (thread.pending or thread.status != "interrupted"):
                    return thread
            if (left := give_up - time.monotonic()) <= 0:
                raise TimeoutError(f'thread "{thread_id}" is still {row.status} after {seconds:g} seconds')
            await hint.wait(min(left, hints.poll_gap))
    raise ThreadStateError(f'there is no thread "{thread_id}" to wait for; check the id and the database')


async def history(
    graph: Graph[S],
    *,
    thread_id: str | UUID,
    checkpointer: Checkpointer,
    limit: int = 100,
    before: str | Snapshot[Any] | None = None,
) -> list[Snapshot[S]]:
    """The thread's checkpoints on all its branches, newest first. `before` is a snapshot or its id."""
    thread_id = checked_thread(graph, thread_id, checkpointer)
    checked_count(limit, "limit")
    thread = (await retrying(checkpointer, checkpointer.read_thread, thread_id)).thread
    if thread is None:
        return []
    check_graph_fits(graph, thread)
    cursor = before.checkpoint_id if isinstance(before, Snapshot) else before
    stop = None if cursor is None else checkpoint_seq(thread, cursor)
    rows = await retrying(checkpointer, checkpointer.read_checkpoints, thread.uid, before=stop, limit=limit)
    journals = {
        scope: await retrying(checkpointer, checkpointer.read_entries, thread.uid, scope=scope)
        for scope in {row.scope for row in rows[-limit:] if row.last_entry is not None}
    }
    page: list[Snapshot[S]] = []
    sharing, first = Sharing(), len(rows) - limit
    with reading(thread_id):
        for index, (row, document) in enumerate(zip(deltas.with_tasks(rows), deltas.documents(rows), strict=True)):
            if index >= first:
                await asyncio.sleep(0)  # so that other tasks are held up by one snapshot at most
                values, _ = restore(graph, thread_id, document, row.version, sharing)
                page.append(_snapshot(thread, row, values, journals.get(row.scope, ())))
    return page[::-1]


def _snapshot(thread: ThreadRow, row: CheckpointRow, values: Values[Any], entries: Sequence[EntryRow]) -> Snapshot[Any]:
    journal = Journal(entry for entry in entries if entry.seq <= (row.last_entry or 0))
    return Snapshot(
        checkpoint_id=checkpoint_id(thread.uid, row.seq),
        parent_id=None if row.parent is None else checkpoint_id(thread.uid, row.parent),
        state=later(values.view),
        next=unfinished_nodes(stored_tasks(thread.thread_id, row), journal),
        pending=[pending_of(wait, thread.thread_id) for wait in journal.pauses().values()],
        at=to_datetime(row.at),
    )
