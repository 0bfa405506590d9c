"""Running a node again on a copy of its journal, with no effects, to see what its code goes on to ask for."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.replay.deploys import Deploys

_SECONDS = 5.0  # a dry pass may be stuck on a lock that the real pass holds


async def dry_pass(attempt: Attempt, reached: Callable[[Deploys], bool], *, outcomes_pass: bool = False) -> Deploys:
    """The attempt's last such pass is reused if `reached` is true of it.

    A pass may have to wait for timeouts, and the real one's run meanwhile. So let its outcomes pass where order allows.
    """
    with attempt.turns.held(outcomes_pass=outcomes_pass):
        if attempt.dry_pass is not None and reached(found := await asyncio.shield(attempt.dry_pass)):
            return found
        attempt.dry_pass = attempt.loop.create_task(_run(attempt))
        return await asyncio.shield(attempt.dry_pass)


async def _run(real: Attempt) -> Deploys:
    task = real.task
    run = real.run.dry_copy(real.run.draft.journal.copy_of(task.path))
    superstep = dataclasses.replace(task.superstep, graph=task.superstep.graph._replace(run=run))
    attempt = Attempt(dataclasses.replace(task, run=run, superstep=superstep), real.arguments, real.run_subgraph)
    longest = max((entry.details.get("took", 0) for entry in real.keys.entries.values()), default=0)
    with contextlib.suppress(Exception):  # only what it asked for matters
        async with asyncio.timeout(longest + _SECONDS):
            await attempt.execute()
    return attempt.deploys
