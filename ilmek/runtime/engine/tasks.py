"""One task from start to end: its attempts, and the checking of what it returned."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ilmek.graphs.control import Command, retry_delay
from ilmek.graphs.routing import Task, resolve
from ilmek.runtime.engine.stopping import ends_as_stopped
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.context import context_of
from ilmek.runtime.node.failures.summaries import summary_of
from ilmek.runtime.node.subgraph_runs import RunSubgraph
from ilmek.runtime.scope.scopes import DryRun, Halt, TaskScope
from ilmek.runtime.scope.tracing import NO_SPAN, span
from ilmek.runtime.thread.head import Head
from ilmek.state import Writes
from ilmek.storage.journal.dropping import warn_of_spent_signals
from ilmek.storage.journal.paths import owner_key
from ilmek.storage.rows import new_row


class Finished(NamedTuple):
    writes: Writes
    goto: Sequence[Task] | None
    is_stopped: bool = False  # `Stopped` escaped its node, or a stop kept it from beginning


def stopped(scope: TaskScope, head: Head) -> Finished:
    return Finished(head.graph._schema.read_update(None, scope.node.name, None), (), is_stopped=True)


async def run_task(scope: TaskScope, task: Task, head: Head, run_subgraph: RunSubgraph) -> Finished | Halt:
    run, node = scope.run, scope.node
    if run.emitter is not None:
        scope.emit("node_start")
    halted = None if node.retry is None else run.draft.journal.outcome(scope.path)
    number = 1 if halted is None else halted.details.get("attempts", 0) + 1
    while True:
        was_stopped = run.stop.is_asked
        try:
            if run.tracer is None:
                outcome = await _attempt(scope, task, head, run_subgraph)
            else:
                outcome = await _traced_attempt(scope, task, head, run_subgraph, number)
            break
        except Exception as error:
            node.explain(error)
            if (
                node.retry is None
                or run.dry
                or run.is_final(error)
                or (delay := retry_delay(node.retry, number, error)) is None
            ):
                raise
            run.log(logging.INFO, "attempt %d failed with %s", number, type(error).__name__, node=node.name)
            scope.emit("node_retry", attempt=number, delay=delay, error=summary_of(error))
            if (blame := run.blamed.get(id(error))) is not None and blame.task == scope.path:
                scope.failed_at = run.draft.next_seq(), blame.key
        await run.writer.flush()  # the next attempt may rely only on what is committed
        with NO_SPAN if run.load is None else run.load.counting("backoffs"):
            if not run.stop.is_asked or was_stopped:  # else the next attempt is the one that gets `Stopped`
                await run.stop.sleep(delay)
        if run.stop.is_asked and not node.takes_context:
            outcome = stopped(scope, head)
            break
        if run.load is not None:
            await run.load.worker_slot.reclaim()
        number += 1
    if number > 1 and isinstance(outcome, Halt) and _is_backing_off(scope, outcome):
        outcome.failed_attempts[scope.path] = number - 1
    if run.emitter is not None and isinstance(outcome, Finished):
        scope.emit("node_end", update=outcome.writes.shown() if run.emitter.wants("node_end") else None)
    elif run.emitter is not None:
        scope.emit("node_pause")
    return outcome


def _is_backing_off(scope: TaskScope, halt: Halt) -> bool:
    """Each attempt at the node tries its step afresh. If the step's timer reset the count, they would never run out."""
    addresses = (*halt.waits, *scope.run.draft.journal.open)
    return any(task in halt.tasks and owner_key(key) != key for task, key in addresses)


@dataclass(slots=True)
class _Arguments:
    """Gives an attempt its node's arguments."""

    scope: TaskScope
    task: Task
    head: Head
    given: object

    def __call__(self, attempt: Attempt) -> tuple[object, ...]:
        # A dry pass gets its own, since the node may have changed what it was given.
        state = self.given if attempt.task is self.scope else _input(self.scope, self.task, self.head)
        return (state, context_of(attempt)) if self.scope.node.takes_context else (state,)


async def _attempt(scope: TaskScope, task: Task, head: Head, run_subgraph: RunSubgraph) -> Finished | Halt:
    node, graph = scope.node, head.graph
    given = _input(scope, task, head)
    scope.left_waiting = None
    attempt = Attempt(scope, _Arguments(scope, task, head, given), run_subgraph)
    try:
        returned = await (attempt.execute() if scope.run.dry is None else _execute_dry(attempt, scope.run.dry))
    except Exception as error:
        if not ends_as_stopped(attempt, error):
            raise
        if scope.run.dry is None:
            warn_of_spent_signals(scope.run.draft.journal, scope.run.options.thread_id, "a stop", [scope.path])
        return stopped(scope, head)
    if isinstance(returned, Halt):
        return returned
    goto = None
    if isinstance(returned, Command):
        if returned.goto is not None:
            goto = resolve(graph, returned.goto, f'the goto of node "{node.name}"')
        returned = returned.update
    # A send's input is an ordinary value that may have been changed, so returning it is not returning the state.
    writes = graph._schema.read_update(returned, node.name, given if task.input is None else None)
    return new_row(Finished, (writes, goto, False))


async def _execute_dry(attempt: Attempt, found: DryRun) -> object:
    """Once the node has been given a guessed `None`, ignore what it returns or raises."""
    try:
        returned = await attempt.execute()
    except Exception:
        if not attempt.deploys.guesses:
            raise
    finally:
        found.problems += [f'task "{attempt.task.path}" {problem}' for problem in attempt.deploys.problems()]
    return Halt() if attempt.deploys.guesses else returned


def _input(scope: TaskScope, task: Task, head: Head) -> object:
    if task.input is None:
        return head.values.view(side_by_side=len(head.tasks) > 1)
    return scope.node.input.decode(task.input, f'the input sent to "{scope.node.name}"')


async def _traced_attempt(
    scope: TaskScope, task: Task, head: Head, run_subgraph: RunSubgraph, number: int
) -> Finished | Halt:
    run = scope.run
    assert run.tracer is not None
    with span(
        run.tracer,
        f"node {scope.node.name}",
        node=scope.node.name,
        task=scope.path,
        superstep=scope.superstep.number,
        attempt=number,
        replayed=number > 1 or scope.path in run.draft.journal.tasks,
    ) as current:
        outcome = await _attempt(scope, task, head, run_subgraph)
        current.set_attribute("ilmek.paused", isinstance(outcome, Halt))
        return outcome
