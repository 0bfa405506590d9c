"""What the `ilmek` command asks about a thread beyond the public API. Nothing here writes."""

from typing import Any

from ilmek.errors import IncompatibleThreadError, NondeterminismError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.call.inputs import unfit_inputs
from ilmek.runtime.engine.dry import replay_dry
from ilmek.runtime.node.failures.summaries import summary_of
from ilmek.runtime.scope.options import read_options
from ilmek.runtime.thread.opening import open_thread
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import read_state
from ilmek.storage.damage import reading
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.reports import Failure, failure_of
from ilmek.storage.mail.summary import Part, stored_mail

__all__ = ["Part", "handled_failures", "replay_problems", "stored_failure", "stored_mail", "thread_id_for"]

_LONGEST_REPLAY = 30.0  # seconds


def thread_id_for(graph: Graph[Any], thread_id: str | None, request_id: str | None) -> str:
    """The thread that a `run` with these options is on. With neither, it is a new one."""
    return read_options(graph, {"thread_id": thread_id, "request_id": request_id}).thread_id


async def stored_failure(checkpointer: Checkpointer, thread_id: str) -> Failure | None:
    """`Thread.failure`, without the graph."""
    loaded = await read_state(checkpointer, thread_id)
    with reading(thread_id):
        return failure_of(loaded.thread, Journal(loaded.entries)) if loaded.thread else None


async def handled_failures(checkpointer: Checkpointer, thread_id: str) -> list[str]:
    """A sentence for each step that was completed after a failure which `recover` would try again."""
    loaded = await read_state(checkpointer, thread_id)
    with reading(thread_id):
        steps = Journal(loaded.entries).handler_steps()
    return [f'task "{task}" completed "{key}" after "{failed}" failed' for (task, key), failed in steps.items()]


async def replay_problems(graph: Graph[Any], *, thread_id: str, checkpointer: Checkpointer, deps: Any) -> list[str]:
    """What this code would do wrong with the thread's unfinished tasks. It calls no step."""
    _, draft = await open_thread(graph, checkpointer, thread_id)
    if draft is None:
        return []
    draft.head.check_tasks(thread_id)
    unfit = await unfit_inputs(draft)
    if not draft.journal.tasks:
        return unfit
    is_waiting, old_error = draft.status in ("interrupted", "sleeping"), draft.row.error or ""
    options = read_options(graph, {"thread_id": thread_id, "checkpointer": checkpointer, "deps": deps})
    found, failures = await replay_dry(draft, options, _LONGEST_REPLAY)
    problems = found.problems + unfit
    for task, error in failures:
        summary = summary_of(error)
        lacks_deps = deps is None and "'NoneType'" in summary
        if isinstance(error, NondeterminismError | IncompatibleThreadError):
            # A moved step also leaves its old key unasked, which need not be said twice.
            if not any(problem.startswith((f'task "{task}"', f'task "{task}/')) for problem in problems):
                problems.append(str(error))
        # A task that failed, or has yet to act on an answer, may raise with good reason.
        elif (is_waiting or lacks_deps) and not old_error.startswith(summary):
            advice = "; if the graph needs deps, pass --deps" if lacks_deps else ""
            problems.append(f'task "{task}" raised {summary} on replay{advice}')
    return problems
