"""Running a graph inside a task. Its checkpoints are journal entries, so it resumes by the same replay."""

from typing import Any

from pydantic_core import from_json, to_json

from ilmek.arguments import MAX_CALL_DEPTH
from ilmek.errors import IncompatibleThreadError, LimitError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.attempt import Attempt
from ilmek.runtime.frames import Frame, Halt
from ilmek.runtime.ledger import Ledger, entry_tasks
from ilmek.runtime.replay import Use
from ilmek.runtime.superstep import Superstep, out_of_supersteps
from ilmek.runtime.timeline import IncompatibleSubgraphError, Timeline, incompatible
from ilmek.storage import journal as kinds
from ilmek.storage.chain import reading
from ilmek.storage.journal import call_path
from ilmek.storage.rows import CheckpointRow


async def call(attempt: Attempt, use: Use, graph: Graph[Any], input: object) -> Any:
    await attempt.admit(use)
    if use.entry is not None and use.entry.kind == kinds.FAILURE:
        raise attempt.replay.fail_again(use, use.entry)
    if len(attempt.site.frame.ns) >= MAX_CALL_DEPTH:
        raise LimitError(f"subgraphs are nested past the limit of {MAX_CALL_DEPTH} levels; loop instead of recursing")
    path = call_path(attempt.site.path, use.key)
    attempt.begin_effect(use)
    try:
        await attempt.prepare_effect()
        try:
            timeline = await _open(attempt, use, path, graph, input)
        except IncompatibleThreadError as error:
            raise IncompatibleSubgraphError(f'{error} (in subgraph call "{use.key}")') from error.__cause__
        halt = await _run(attempt, use, path, timeline)
    except IncompatibleSubgraphError as error:
        attempt.replay.violation = error  # if caught, a fallback would replace work that other code can still finish
        raise
    except Exception as error:
        attempt.replay.fail(use, error)
        raise
    finally:
        attempt.end_effect(use)
    if halt is not None:
        await attempt.park(halt)
    return timeline.values.view()


async def _open(attempt: Attempt, use: Use, path: str, graph: Graph[Any], input: object) -> Timeline:
    ledger = attempt.shared.ledger
    thread_id = ledger.row.thread_id
    staged = len(ledger.entries)
    if stored := ledger.journal.tasks.get(path):
        if use.entry is not None and (name := from_json(use.entry.value)) != graph.name:
            raise incompatible(thread_id, f'call "{use.key}" ran graph "{name}", not "{graph.name}"; use a new key')
        with reading(thread_id):
            rows = sorted(CheckpointRow(*from_json(entry.value)) for entry in stored.values())
            start = max(index for index, row in enumerate(rows) if row.is_snapshot)
        timeline = Timeline.load(graph, thread_id, rows[start:])
        timeline.check_tasks(thread_id)
        if timeline.upgraded:
            ledger.forget_results(timeline, _prefix(path, timeline))
        if timeline.unsaved:
            row = timeline.advance(timeline.values, None, timeline.tasks, at=ledger.now(), same_superstep=True)
            _record(ledger, path, row)
    else:
        timeline = Timeline.begin(graph, input)
        tasks = entry_tasks(timeline, timeline.values)
        _record(ledger, path, timeline.advance(timeline.values, None, tasks, at=ledger.now()))
    if use.entry is None:
        ledger.record(attempt.site.path, use.key, kinds.CALL, to_json(graph.name).decode())
    if len(ledger.entries) != staged:
        await attempt.shared.lease.flush()
    return timeline


async def _run(attempt: Attempt, use: Use, path: str, timeline: Timeline) -> Halt | None:
    shared, site = attempt.shared, attempt.site
    ns = (*site.frame.ns, f"{site.name}:{use.key}")
    order = (*site.frame.order, site.index, use.index)
    remaining = shared.options.recursion_limit
    while timeline.tasks:
        if (remaining := remaining - 1) < 0:
            raise out_of_supersteps(timeline, shared)
        frame = Frame(shared, timeline.head.superstep, remaining, _prefix(path, timeline), ns, order)
        superstep = Superstep(frame, timeline)
        use.halt = superstep.halt
        if (folded := await superstep.run()) is None:
            return superstep.halt
        _record(shared.ledger, path, timeline.advance(*folded, at=shared.ledger.now(), completed=True))
        await shared.lease.flush()
        if shared.emitter:
            shared.emitter.emit("state", ns, state=timeline.values.view())
    return None


def _prefix(path: str, timeline: Timeline) -> str:
    return f"{path}/{timeline.head.scope}/"


def _record(ledger: Ledger, path: str, row: CheckpointRow) -> None:
    ledger.record(path, str(row.seq), kinds.CHECKPOINT, to_json(tuple(row)).decode())
