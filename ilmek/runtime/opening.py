"""Reading a thread into a ledger, at its head or at an earlier checkpoint."""

import logging
import re
from typing import Any

from ilmek.errors import ThreadStateError
from ilmek.graphs.compiled import Graph
from ilmek.logs import log
from ilmek.runtime.ledger import Ledger
from ilmek.runtime.timeline import Timeline, check_version, incompatible, stored_tasks
from ilmek.storage import journal as kinds
from ilmek.storage.chain import read_journal, reading
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import commit, new_stamps, read_state
from ilmek.storage.journal import Journal
from ilmek.storage.rows import Loaded, ThreadRow, Transition

_PROGRESS_KINDS = frozenset({kinds.STEP, kinds.ANSWER, kinds.CHECKPOINT})


async def open_thread(
    graph: Graph[Any], store: Checkpointer, thread_id: str, request_id: str | None = None
) -> tuple[Loaded, Ledger | None]:
    cached = store._states.get(thread_id, graph)
    loaded = await read_state(store, thread_id, known=cached.seq if cached else None, request_id=request_id)
    row, rows = loaded.thread, loaded.checkpoints
    if row is None:
        return loaded, None
    check_graph_fits(graph, row)
    timeline = None
    if cached and rows and rows[-1].seq == cached.seq:
        if (row.uid, rows[-1].at) != (cached.uid, cached.at):  # made again, or restored from a backup
            store._states.put(thread_id, None)
            return await open_thread(graph, store, thread_id, request_id)
        head = rows[-1]._replace(tasks=cached.tasks)
        timeline = Timeline(graph, head, cached.values, stored_tasks(thread_id, head), cached.weight)
    timeline = timeline or Timeline.load(graph, thread_id, rows)
    if row.status == "cancelled":
        timeline.tasks, journal = [], Journal()
    else:
        with reading(thread_id):
            journal = read_journal(loaded.entries)
    ledger = Ledger(store, row, loaded.now, timeline, journal)
    ledger.cache()
    return loaded, ledger


def check_graph_fits(graph: Graph[Any], row: ThreadRow) -> None:
    if row.graph != graph.name:
        raise incompatible(
            row.thread_id, f'it belongs to graph "{row.graph}", not "{graph.name}"; use that graph or another thread id'
        )
    check_version(graph, row.thread_id, row.version)


async def open_earlier(head: Ledger, store: Checkpointer, checkpoint_id: str) -> Ledger:
    """The thread as it was at a checkpoint. Its first write starts a branch, if the thread is still at `head`."""
    row = head.row
    loaded = await read_state(store, row.thread_id, at=checkpoint_seq(row, checkpoint_id))
    if not loaded.checkpoints:
        raise no_checkpoint(row, checkpoint_id)
    timeline = Timeline.load(head.timeline.graph, row.thread_id, loaded.checkpoints)
    entries = [entry for entry in loaded.entries if entry.seq <= (timeline.head.last_entry or 0)]
    with reading(row.thread_id):
        journal = read_journal(entries)
    ledger = Ledger(store, row, loaded.now, timeline, journal)
    ledger.inbox, ledger.fork_seq, ledger.fork_entries = head.inbox, head.timeline.head.seq + 1, entries
    if journal.open:
        ledger.status = "interrupted" if journal.pauses() else "sleeping"
    else:
        ledger.status = "aborted" if timeline.tasks else "done"
    return ledger


def checkpoint_seq(row: ThreadRow, checkpoint_id: object) -> int:
    match = isinstance(checkpoint_id, str) and re.fullmatch(f"{row.uid:016x}-([0-9]{{1,18}})", checkpoint_id)
    if not match:
        raise no_checkpoint(row, checkpoint_id)
    return int(match[1])


def no_checkpoint(row: ThreadRow, checkpoint_id: object) -> ThreadStateError:
    return ThreadStateError(
        f'thread "{row.thread_id}" has no checkpoint "{str(checkpoint_id)[:60]}"; '
        "take a checkpoint_id from its history (prune removes old ones)"
    )


async def fence_out(store: Checkpointer, loaded: Loaded) -> None:
    """Take a lapsed lease away. Its holder may write until this commits, so the thread must be read again after."""
    row = loaded.thread
    assert row is not None
    progress = f"{loaded.checkpoints[-1].scope}:{sum(entry.kind in _PROGRESS_KINDS for entry in loaded.entries)}"
    fenced = row._replace(
        revision=row.revision + 1,
        stamps=new_stamps(row.stamps),
        lease=None,
        crashes=row.crashes + 1 if progress == row.progress else 1,
        progress=progress,
    )
    if await commit(store, Transition(fenced, if_lapsed=True)):
        log(logging.WARNING, "taking over a thread whose lease has lapsed", thread_id=row.thread_id, run_id=row.lease)
