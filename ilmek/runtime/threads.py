"""Reading a thread and its history, and editing its state, outside a run."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from ilmek.arguments import checked_count, checked_id
from ilmek.errors import ThreadStateError
from ilmek.graphs.compiled import Graph, S, check_graph
from ilmek.results import Snapshot, Thread
from ilmek.runtime.ledger import Ledger, checkpoint_id, unfinished_nodes
from ilmek.runtime.opening import check_graph_fits, checkpoint_seq, fence_out, open_thread
from ilmek.runtime.options import check_checkpointer
from ilmek.runtime.requests import busy
from ilmek.runtime.timeline import restore, stored_tasks
from ilmek.storage import chain
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import retrying
from ilmek.storage.journal import Journal
from ilmek.storage.listings import pending_of, to_datetime
from ilmek.storage.rows import CheckpointRow, EntryRow, ThreadRow


async def get_thread(graph: Graph[S], *, thread_id: str | UUID, checkpointer: Checkpointer) -> Thread[S] | None:
    """The thread as last committed, or `None`. Reading never blocks a run or runs a reducer."""
    thread_id = _checked(graph, thread_id, checkpointer)
    _, ledger = await open_thread(graph, checkpointer, thread_id)
    if ledger is None:
        return None
    ledger.timeline.check_tasks(thread_id)
    return _thread(ledger)


async def update_state(
    graph: Graph[S], update: object, *, thread_id: str | UUID, checkpointer: Checkpointer
) -> Thread[S]:
    """Fold an update as a new checkpoint, and run nothing. The status, the waiting tasks and their steps stay."""
    thread_id = _checked(graph, thread_id, checkpointer)
    writes = graph._schema.read_input(update)
    while True:
        loaded, ledger = await open_thread(graph, checkpointer, thread_id)
        if ledger is None:
            raise ThreadStateError(f'there is no thread "{thread_id}" to update; create it with run')
        if ledger.status == "running":
            raise busy(thread_id)
        if any(wait.token for wait in ledger.journal.asked.values()):
            raise ThreadStateError(
                f'thread "{thread_id}" has a pause in its unfinished superstep, and people approve what they were '
                'shown; let it finish, or drop it with cancel or discard="always"'
            )
        ledger.timeline.check_tasks(thread_id)
        values, delta = graph._schema.fold(ledger.timeline.values, [writes])
        if ledger.row.lease is not None:
            await fence_out(checkpointer, loaded)
            continue
        if ledger.timeline.upgraded:
            ledger.forget_results(ledger.timeline)
        ledger.mark(values, delta)
        if await ledger.transition(ledger.status, error=ledger.row.error):
            return _thread(ledger)


async def history(
    graph: Graph[S],
    *,
    thread_id: str | UUID,
    checkpointer: Checkpointer,
    limit: int = 100,
    before: str | Snapshot[Any] | None = None,
) -> list[Snapshot[S]]:
    """The thread's checkpoints on all its branches, newest first. `before` is a snapshot or its id."""
    thread_id = _checked(graph, thread_id, checkpointer)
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
    with chain.reading(thread_id):
        page = [
            _snapshot(graph, thread, row, document, journals.get(row.scope, ()))
            for index, (row, document) in enumerate(zip(chain.with_tasks(rows), chain.documents(rows), strict=True))
            if index >= len(rows) - limit
        ]
    return page[::-1]


def _snapshot(
    graph: Graph[S], thread: ThreadRow, row: CheckpointRow, document: chain.Document, entries: Sequence[EntryRow]
) -> Snapshot[S]:
    journal = Journal(entry for entry in entries if entry.seq <= (row.last_entry or 0))
    return Snapshot(
        checkpoint_id=checkpoint_id(thread.uid, row.seq),
        parent_id=None if row.parent is None else checkpoint_id(thread.uid, row.parent),
        state=restore(graph, thread.thread_id, document, row.version)[0].view(),
        next=unfinished_nodes(stored_tasks(thread.thread_id, row), journal),
        pending=[pending_of(wait, thread.thread_id) for wait in journal.pauses().values()],
        at=to_datetime(row.at),
    )


def _checked(graph: Graph[Any], thread_id: object, checkpointer: object) -> str:
    check_graph(graph)
    check_checkpointer(checkpointer)
    return checked_id(thread_id)


def _thread(ledger: Ledger) -> Thread[Any]:
    row = ledger.row
    return Thread(
        status=ledger.status,
        state=ledger.timeline.values.view(),
        pending=[pending_of(wait, row.thread_id) for wait in ledger.journal.pauses(ledger.now()).values()],
        next=unfinished_nodes(ledger.timeline.tasks, ledger.journal),
        error=row.error,
        thread_id=row.thread_id,
        checkpoint_id=ledger.checkpoint_id,
    )
