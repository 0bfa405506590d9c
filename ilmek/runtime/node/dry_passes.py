"""Running a node again on a copy of its journal, with no effects, to see what its code goes on to ask for."""

import asyncio
import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping

from ilmek.aio import start_task
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.replay.deploys import Deploys
from ilmek.storage.journal.entries import Entry

_SECONDS = 5.0  # a dry pass may be stuck on a lock that the real pass holds


async def dry_pass(attempt: Attempt, reached: Callable[[Deploys], bool]) -> Deploys:
    """The attempt's last such pass is reused if `reached` is true of it. Hold the node's turns meanwhile."""
    if attempt.dry_pass is not None and reached(found := await asyncio.shield(attempt.dry_pass)):
        return found
    if attempt.is_over:
        raise asyncio.CancelledError
    attempt.dry_pass = start_task(_run(attempt))
    return await asyncio.shield(attempt.dry_pass)


async def judge_by_dry_pass(
    attempt: Attempt, reached: Callable[[Deploys], bool], judge: Callable[[Deploys], None]
) -> None:
    """No effect begins until `judge` has been called, even if this is cancelled: a fallback may be next.

    A pass may have to wait for timeouts, and the real one's run meanwhile. So its outcomes pass where order allows.
    """

    async def finish(hold: contextlib.ExitStack) -> None:
        with hold:
            judge(await dry_pass(attempt, reached))

    with contextlib.ExitStack() as hold:
        hold.enter_context(attempt.turns.held(outcomes_pass=True))
        try:
            judge(await dry_pass(attempt, reached))
        except asyncio.CancelledError:
            if attempt.is_live:
                attempt.stragglers += (start_task(finish(hold.pop_all())),)
            raise


def seconds_of_timeouts(tasks: Mapping[str, Mapping[str, Entry]]) -> float:
    """The most that a replay of these tasks waits for what was given up. A subgraph's tasks may follow each other."""
    longest: dict[str, float] = defaultdict(float)
    for path, entries in tasks.items():
        longest[path.partition("/")[0]] += max((entry.details.get("took", 0) for entry in entries.values()), default=0)
    return max(longest.values(), default=0)


async def _run(real: Attempt) -> Deploys:
    task = real.task
    run = real.run.dry_copy(real.run.draft.journal.copy_of(task.path))
    superstep = dataclasses.replace(task.superstep, graph=task.superstep.graph._replace(run=run))
    attempt = Attempt(dataclasses.replace(task, run=run, superstep=superstep), real.arguments, real.run_subgraph)
    with contextlib.suppress(Exception):  # only what it asked for matters
        async with asyncio.timeout(seconds_of_timeouts(run.draft.journal.tasks) + _SECONDS):
            await attempt.execute()
    return attempt.deploys
