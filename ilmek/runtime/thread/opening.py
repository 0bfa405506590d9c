"""Reading a thread into a draft, and fitting it to this code."""

from typing import Any

from ilmek.graphs.compiled import Graph
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.forks import stage_branch
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.long_journals import JournalReader
from ilmek.runtime.thread.transitions import cache_state
from ilmek.runtime.thread.versions import check_version
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.damage import check_status, incompatible, reading
from ilmek.storage.journal.fold import Journal
from ilmek.storage.rows import Loaded, ThreadRow
from ilmek.storage.stopping.marks import is_stopped


async def open_thread(
    graph: Graph[Any], store: Checkpointer, thread_id: str, request_id: str | None = None, given: Loaded | None = None
) -> tuple[Loaded, Draft | None]:
    """`given` is all of the thread, if the caller has just read it."""
    cache = local_of(store).states
    if given is not None:
        cache.put_journal(thread_id, None)
    cached, reader = cache.get(thread_id, graph), JournalReader(store, cache, thread_id)
    loaded = given or await reader.read(cached.seq if cached else None, request_id)
    row, rows = loaded.thread, loaded.checkpoints
    if row is None:
        return loaded, None
    check_graph_fits(graph, row)
    is_cached = cached and rows and rows[-1].seq == cached.seq
    if cached and is_cached:
        if (row.uid, rows[-1].at) != (cached.uid, cached.at):  # the thread was recreated, or restored from a backup
            cache.put(thread_id, None)
            return await open_thread(graph, store, thread_id, request_id)
        head = Head.from_cache(graph, thread_id, rows[-1], cached)
    else:
        head = Head.load(graph, thread_id, rows)
    if row.status == "cancelled":
        head.tasks, journal = [], Journal()
    else:
        with reading(thread_id):
            journal = reader.fold(loaded)
        if is_stopped(row):
            journal.close_waits()
    draft = Draft(store, row, loaded.now, head, journal)
    if not is_cached and given is None:
        cache_state(draft)
    return loaded, draft


def check_graph_fits(graph: Graph[Any], row: ThreadRow) -> None:
    check_status(row)
    if row.graph != graph.name:
        raise incompatible(
            row.thread_id, f'it belongs to graph "{row.graph}", not "{graph.name}"; use that graph or another thread id'
        )
    check_version(graph, row.thread_id, row.version)


def adopt(draft: Draft) -> None:
    """Stage what must be stored before this code works on the superstep: a fork, an upgrade or new defaults."""
    upgraded = draft.head.upgraded
    if draft.fork is not None:
        stage_branch(draft, draft.fork)
    if upgraded:
        draft.forget_results(draft.head)
    if draft.head.unsaved:
        draft.mark()
