"""Replaying a thread's unfinished tasks without calling a step's function or storing anything."""

import asyncio
from typing import NamedTuple

from ilmek.runtime.engine.subgraphs import run_subgraph
from ilmek.runtime.engine.superstep import Superstep
from ilmek.runtime.node.dry_passes import seconds_of_timeouts
from ilmek.runtime.scope.options import Options
from ilmek.runtime.scope.scopes import DryRun, GraphScope, SuperstepScope, dry_run
from ilmek.runtime.thread.draft import Draft


class Replayed(NamedTuple):
    found: DryRun
    failures: list[tuple[str, BaseException]]  # by task


async def replay_dry(draft: Draft, options: Options, seconds: float) -> Replayed:
    """`draft` is changed, and can no longer commit. The limit is `seconds` plus the timeouts that it waits for."""
    draft.store = None
    run = dry_run(draft, options)
    assert run.dry is not None
    if draft.head.upgraded:
        draft.forget_results(draft.head)
    scope = SuperstepScope(GraphScope(run), draft.head.checkpoint.superstep, options.recursion_limit - 1, draft.head)
    superstep = Superstep(scope, draft.head, run_subgraph)
    try:
        async with asyncio.timeout(seconds + seconds_of_timeouts(draft.journal.tasks)) as timer:
            await superstep.run()
    except (Exception, SystemExit):  # each task's own failure is kept below
        if timer.expired():
            run.dry.problems.append(f"its replay did not come to a step or a wait within {seconds:g} seconds")
    return Replayed(run.dry, [(scope.path, error) for scope, error in superstep.failures.values()])
