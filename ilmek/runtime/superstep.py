"""One pass over a superstep: run the tasks that can run, and if all have finished, fold and plan."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.errors import IlmekError, RecursionLimitError
from ilmek.graphs.routing import ENTRY, Task, dump_tasks, load_tasks, plan, split_deferred, task_names
from ilmek.notes import add_note
from ilmek.runtime.failures import summary_of
from ilmek.runtime.frames import Frame, Halt, Shared, Site
from ilmek.runtime.node import Finished, run_task
from ilmek.runtime.tasks import outlast
from ilmek.runtime.timeline import Timeline
from ilmek.runtime.waking import Waking
from ilmek.state import Delta, Values
from ilmek.storage import journal as kinds
from ilmek.storage.chain import reading

Folded = tuple[Values[Any], Delta | None, Sequence[Task]]

_OTHER_FAILURES_NOTED = 10
_WAVE = 500


class Superstep:
    def __init__(self, frame: Frame, timeline: Timeline) -> None:
        self._frame = frame
        self._timeline = timeline
        self._ledger = frame.shared.ledger
        self._finished: dict[int, Finished] = {}
        self._failures: dict[int, tuple[Site, BaseException]] = {}
        self.halt = Halt()  # also filled when `run` raises: a failure does not close its siblings' pauses
        self.failed_node: str | None = None

    async def run(self) -> Folded | None:
        """The state and the tasks that follow, or `None` if a task waits. Raises the first failure in task order."""
        frame, timeline = self._frame, self._timeline
        if timeline.tasks == [ENTRY]:
            return self._fold((ENTRY,), ())
        tasks, deferred = split_deferred(timeline.graph, timeline.tasks)
        nodes = timeline.graph._nodes
        runnable = [
            (Site(frame, nodes[task.node], name, frame.prefix + name, index), task)
            for index, (task, name) in enumerate(zip(tasks, task_names(tasks), strict=True))
        ]
        if self._ledger.journal.tasks:
            runnable = [(site, task) for site, task in runnable if self._must_run(site)]
        if emitter := frame.shared.emitter:
            emitter.emit("superstep_start", frame.ns, superstep=frame.superstep, nodes=[t.node for _, t in runnable])
        try:
            if len(runnable) == 1:
                await self._run_one(*runnable[0])
            elif runnable:
                await self._run_together(runnable)
        finally:
            if len(self._finished) < len(tasks):
                self._keep_results(runnable)
        if self._failures:
            raise self._first_failure()
        return self._fold(tasks, deferred) if len(self._finished) == len(tasks) else None

    def _must_run(self, site: Site) -> bool:
        shared = self._frame.shared
        if (outcome := self._ledger.journal.outcome(site.path)) is None:
            return True
        if outcome.kind == kinds.HALTED:
            shared.waking = shared.waking or Waking(self._ledger.journal)
            return not shared.waking.stays_halted(site.path)
        graph = self._timeline.graph
        with reading(shared.options.thread_id):
            writes, goto = from_json(outcome.value)
        try:
            stored = Finished(graph._schema.load_writes(writes, site.node.name), goto and load_tasks(goto))
            Timeline(graph, self._timeline.head, self._timeline.values, stored.goto or []).check_tasks("")
        except IlmekError:  # left by other code; replaying the task repeats none of its steps
            return True
        self._finished[site.index] = stored
        return False

    async def _run_together(self, runnable: list[tuple[Site, Task]]) -> None:
        """Tasks start in waves, one for each turn of the event loop, and a lane that is done takes the next task.

        So a large fan-out never holds up the lease's renewal, and quick tasks are not all in memory at once.
        """
        queue = deque(runnable)
        most = self._frame.shared.options.max_concurrency or len(queue)
        lanes: list[asyncio.Task[None]] = []

        async def lane() -> None:
            while queue:
                await self._run_one(*queue.popleft())
                if queue:
                    await asyncio.sleep(0)

        try:
            while wave := min(_WAVE, len(queue), most - len(lanes)):
                lanes += [asyncio.create_task(lane()) for _ in range(wave)]
                await asyncio.sleep(0)
                if queue and self._ledger.entries:  # no faster than the database takes their steps
                    await self._frame.shared.lease.flush()
            await asyncio.wait(lanes)
        except asyncio.CancelledError:
            for each in lanes:
                each.cancel()
            await outlast(*lanes)
            raise
        for each in lanes:
            each.result()

    async def _run_one(self, site: Site, task: Task) -> None:
        outcome = None
        try:
            outcome = await run_task(site, task, self._timeline)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._failures[site.index] = (site, error)
            self.halt.absorb(site.left_waiting or Halt())
            site.emit("node_error", error=summary_of(error))
        finally:
            if not isinstance(outcome, Halt) and self._ledger.journal.outcome(site.path):
                self._ledger.record(site.path, kinds.OUTCOME, kinds.FORGOTTEN)
        if isinstance(outcome, Halt):
            self.halt.absorb(outcome)
        elif outcome is not None:
            self._finished[site.index] = outcome

    def _keep_results(self, ran: list[tuple[Site, Task]]) -> None:
        """Only an unfinished superstep pays for this. After a crash, finished tasks replay from their steps."""
        for site, _ in ran:
            if finished := self._finished.get(site.index):
                goto = "null" if finished.goto is None else dump_tasks(finished.goto)
                text = f"[{to_json(finished.writes.dump()).decode()},{goto}]"
                self._ledger.record(site.path, kinds.OUTCOME, kinds.RESULT, text)

    def _first_failure(self) -> BaseException:
        (site, error), *others = [self._failures[index] for index in sorted(self._failures)]
        self.failed_node = site.node.name
        self._note(error, f'in node "{site.name}"')
        for other_site, other in others[:_OTHER_FAILURES_NOTED]:
            add_note(error, f'node "{other_site.name}" failed too: {summary_of(other)[:300]}')
        if len(others) > _OTHER_FAILURES_NOTED:
            add_note(error, f"and so did {len(others) - _OTHER_FAILURES_NOTED:,} more tasks")
        return error

    def _fold(self, tasks: Sequence[Task], deferred: Sequence[Task]) -> Folded:
        timeline, graph = self._timeline, self._timeline.graph
        try:
            if not self._finished:
                return timeline.values, None, plan(graph, timeline.values, [(ENTRY.node, None)])
            finished = [self._finished[index] for index in range(len(tasks))]
            values, delta = graph._schema.fold(timeline.values, [each.writes for each in finished])
            routes = [(task.node, each.goto) for task, each in zip(tasks, finished, strict=True)]
            return values, delta, plan(graph, values, routes, deferred)
        except Exception as error:
            self._ledger.forget_results(timeline, self._frame.prefix)
            self._note(error, "while folding and routing")
            raise

    def _note(self, error: BaseException, where: str) -> None:
        thread_id = self._frame.shared.options.thread_id
        add_note(error, f'{where} of graph "{self._timeline.graph.name}", on thread "{thread_id}"')


def out_of_supersteps(timeline: Timeline, shared: Shared) -> RecursionLimitError:
    return RecursionLimitError(
        f'graph "{timeline.graph.name}" used its recursion_limit of {shared.options.recursion_limit:,} supersteps on '
        f'thread "{shared.options.thread_id}", with "{timeline.tasks[0].node}" next; '
        "end the loop, or call recover with a higher recursion_limit"
    )
