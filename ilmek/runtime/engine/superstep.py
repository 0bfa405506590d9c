"""One superstep: run the tasks that can run, and if all have finished, fold and plan."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.errors import IlmekError
from ilmek.graphs.routing import ENTRY, Task, dump_tasks, load_tasks, plan, split_deferred, task_names
from ilmek.notes import add_note
from ilmek.runtime.engine.lanes import Lanes, Planned
from ilmek.runtime.engine.tasks import Finished, run_task, stopped
from ilmek.runtime.node.failures.missing import explain_missing_attribute
from ilmek.runtime.node.failures.summaries import summary_of
from ilmek.runtime.node.subgraph_runs import RunSubgraph
from ilmek.runtime.scope.scopes import Halt, SuperstepScope, TaskScope
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.waking import Waking
from ilmek.state import Delta, Values
from ilmek.storage.damage import reading
from ilmek.storage.journal import kinds
from ilmek.storage.journal.paths import with_callers

Folded = tuple[Values[Any], Delta | None, Sequence[Task]]

_OTHER_FAILURES_NOTED = 10


class Superstep:
    def __init__(self, scope: SuperstepScope, head: Head, run_subgraph: RunSubgraph) -> None:
        self._scope = scope
        self._run = scope.graph.run
        self._run_subgraph = run_subgraph
        self._prefix = scope.graph.prefix(head)
        self._head = head
        self._draft = self._run.draft
        self._finished: dict[int, Finished] = {}
        self.failures: dict[int, tuple[TaskScope, BaseException]] = {}
        self._halts: dict[int, Halt] = {}
        self.halt = Halt()  # also filled when `run` raises: a failure does not close its siblings' pauses
        self.failed_node: str | None = None
        self.is_cut_short = False  # a stop ends its subgraph early

    async def run(self) -> Folded | None:
        """The state and the tasks that follow, or `None` if a task waits. Raises the first failure in task order."""
        head = self._head
        if head.tasks == [ENTRY]:
            return self._fold((ENTRY,), ())
        tasks, deferred = split_deferred(head.graph, head.tasks)
        nodes, runnable = head.graph._nodes, []
        for index, name in enumerate(task_names(tasks)):
            task = tasks[index]
            runnable.append(
                (TaskScope(self._run, self._scope, nodes[task.node], name, self._prefix + name, index), task)
            )
        halted: list[Planned] = []
        asleep: list[Planned] = []
        if self._draft.journal.tasks or self._run.dry or self._run.stop.is_asked:
            if (cut_off := self._run.stop.cut_off) and (unsure := cut_off.add_superstep([s.path for s, _ in runnable])):
                message = 'a run was cut off before its stop; %d tasks from "%s" on have no record, and may have begun'
                self._run.log(logging.WARNING, message, len(unsure), unsure[0])
            everyone, runnable = runnable, [(scope, task) for scope, task in runnable if self._must_run(scope)]
            if runnable and len(runnable) + len(self._finished) < len(everyone):
                halted, asleep = self._still_halted(everyone, runnable)
        if (emitter := self._run.emitter) and (runnable or not self._run.stop.is_asked):
            emitter.emit(
                "superstep_start",
                self._scope.graph.ns,
                superstep=self._scope.number,
                nodes=[t.node for _, t in runnable],
            )
        try:
            if len(runnable) == 1 and not halted and not asleep:
                await self._run_one(*runnable[0])
            elif runnable:
                await Lanes(self._run, self._run_one).run(runnable, halted, asleep)
        finally:
            self._scope.last_function = None  # a closure leads back here, and would need the cycle collector
            for halt in self._halts.values():
                self.halt.absorb(halt)
            if len(self._finished) < len(tasks):
                self._keep_results(runnable + halted + asleep)
        if self.failures:
            raise self._first_failure()
        return self._fold(tasks, deferred) if len(self._finished) == len(tasks) else None

    def _must_run(self, scope: TaskScope) -> bool:
        run = self._run
        if (outcome := self._draft.journal.outcome(scope.path)) is None:
            if run.stop.is_asked:
                return not self._never_begins(scope)
            return run.dry is None or scope.path in self._draft.journal.tasks  # a dry pass only replays
        if outcome.kind == kinds.HALTED:
            run.waking = run.waking or Waking(self._draft.journal)
            return run.dry is not None or run.stop.is_asked or not run.waking.stays_halted(scope.path)
        graph = self._head.graph
        with reading(run.options.thread_id):
            writes, goto, *_ = from_json(outcome.value)
        try:
            stored = Finished(
                graph._schema.load_writes(writes, scope.node.name),
                goto and load_tasks(goto),
                "stopped" in outcome.details,
            )
            Head(graph, self._head.checkpoint, self._head.values, stored.goto or []).check_tasks("")
        except IlmekError:  # the stored result does not fit this deploy; replaying the task repeats none of its steps
            return True
        self._finished[scope.index] = stored
        return False

    def _never_begins(self, scope: TaskScope) -> bool:
        if self._run.stop.replays(scope.path, takes_context=scope.node.takes_context):
            return False
        self._finished[scope.index] = stopped(scope, self._head)
        return True

    def _still_halted(self, everyone: list[Planned], runnable: list[Planned]) -> tuple[list[Planned], list[Planned]]:
        """The tasks that stay halted for now: those that an answer or a timer continues at once, and the rest."""
        journal = self._draft.journal
        paths = {path for (task, _), wait in journal.open.items() if wait.eager for path in with_callers(task)}
        others = self._finished.keys() | {scope.index for scope, _ in runnable}
        halted = [each for each in everyone if each[0].index not in others]
        return [each for each in halted if each[0].path in paths], [
            each for each in halted if each[0].path not in paths
        ]

    async def _run_one(self, scope: TaskScope, task: Task) -> Halt | None:
        if self._run.stop.is_asked and self._never_begins(scope):
            return None
        outcome, load = None, self._run.load
        self._halts.pop(scope.index, None)
        try:
            running = run_task(scope, task, self._head, self._run_subgraph)
            outcome = await (running if load is None else load.counted("tasks", running))
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self.failures[scope.index] = (scope, error)
            self.halt.absorb(scope.left_waiting or Halt())
            scope.emit("node_error", error=summary_of(error))
        finally:
            if self._draft.journal.tasks and not isinstance(outcome, Halt) and self._draft.journal.outcome(scope.path):
                self._draft.record(scope.path, kinds.OUTCOME, kinds.FORGOTTEN)
        if isinstance(outcome, Finished):
            self._finished[scope.index] = outcome
            return None
        self._run.stop.begun.add(scope.path)
        if outcome is not None:
            self._halts[scope.index] = outcome
        return outcome

    def _keep_results(self, ran: list[Planned]) -> None:
        """Store the results of finished tasks, so that they do not run again while their siblings wait."""
        for scope, _ in ran:
            if finished := self._finished.get(scope.index):
                goto = "null" if finished.goto is None else dump_tasks(finished.goto)
                text = f"[{to_json(finished.writes.dump()).decode()},{goto}]"
                self._draft.record(
                    scope.path, kinds.OUTCOME, kinds.RESULT, text, {"stopped": True} if finished.is_stopped else None
                )

    def _first_failure(self) -> BaseException:
        (scope, error), *others = sorted(
            self.failures.values(), key=lambda each: (not self._run.is_final(each[1]), each[0].index)
        )
        self.failed_node = scope.node.name
        explain_missing_attribute(error)
        self._note(error, f'in node "{scope.name}"')
        for sibling, other in others[:_OTHER_FAILURES_NOTED]:
            add_note(error, f'node "{sibling.name}" failed too: {summary_of(other)[:300]}')
        if len(others) > _OTHER_FAILURES_NOTED:
            add_note(error, f"and so did {len(others) - _OTHER_FAILURES_NOTED:,} more tasks")
        return error

    def _fold(self, tasks: Sequence[Task], deferred: Sequence[Task]) -> Folded:
        head, graph = self._head, self._head.graph
        try:
            if not self._finished:
                return head.values, None, self._plan(head.values, [(ENTRY.node, None)], ())
            writes, routes = [], []
            for index, task in enumerate(tasks):
                finished = self._finished[index]
                writes.append(finished.writes)
                routes.append((task.node, finished.goto))
            values, delta = graph._schema.fold(head.values, writes)
            return values, delta, self._plan(values, routes, deferred)
        except Exception as error:
            self._draft.forget_results(head, self._prefix)
            self._note(error, "while folding and routing")
            raise

    def _plan(
        self, values: Values[Any], routes: Sequence[tuple[str, Sequence[Task] | None]], deferred: Sequence[Task]
    ) -> Sequence[Task]:
        """Nothing follows a stop. Only a subgraph still routes: its caller gets its state if it was to end here."""
        if not self._run.stop.is_asked:
            return plan(self._head.graph, values, routes, deferred)
        if self._scope.graph.path:
            self.is_cut_short = True
            if not any(each.is_stopped for each in self._finished.values()):
                with contextlib.suppress(Exception):  # a router may not expect what a stopped node returned
                    self.is_cut_short = bool(plan(self._head.graph, values, routes, deferred))
        return ()

    def _note(self, error: BaseException, where: str) -> None:
        thread_id = self._run.options.thread_id
        add_note(error, f'{where} of graph "{self._head.graph.name}", on thread "{thread_id}"')
