"""A loop that finds threads with work due, and continues them."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from ilmek.aio import outlast, start_task
from ilmek.arguments import checked_count, checked_seconds
from ilmek.errors import StorageError
from ilmek.graphs.compiled import Graph
from ilmek.logs import log
from ilmek.results import Result
from ilmek.runtime.scope.options import RunOptions
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.hints import due_topic
from ilmek.workers.deps import DepsFor
from ilmek.workers.finding import ClaimingFinder, Finder
from ilmek.workers.runner import Runner
from ilmek.workers.schedules import Schedule, Scheduler
from ilmek.workers.slots import Slots
from ilmek.workers.upkeep import Upkeep


class Worker:
    """Continues the threads of `graphs` that are queued, stalled or have a timer due. Run as many as you like.

    It is told of new work, and also looks every `poll` seconds. It puts a thread in `error` once `max_crashes` runs in
    a row have died on it with no progress. `deps`, `recursion_limit`, `max_concurrency` and `strict` are passed to each
    run; or `deps_for(info)` gives each its own deps, or an async context manager of them.
    """

    def __init__(
        self,
        graphs: Graph[Any] | Iterable[Graph[Any]],
        checkpointer: Checkpointer,
        deps: Any = None,
        concurrency: int = 10,
        *,
        poll: float | timedelta = 0.25,
        grace: float | timedelta = 20.0,
        max_crashes: int = 5,
        recursion_limit: int = 100,
        max_concurrency: int | None = None,
        strict: bool = True,
        schedules: Iterable[Schedule] = (),
        deps_for: DepsFor | None = None,
    ) -> None:
        self._concurrency = checked_count(concurrency, "concurrency")
        self._poll = checked_seconds(poll, "poll", least=0.001)
        self._grace = checked_seconds(grace, "grace")
        self._runner = Runner(
            graphs,
            checkpointer,
            RunOptions(deps=deps, recursion_limit=recursion_limit, max_concurrency=max_concurrency, strict=strict),
            deps_for=deps_for,
            max_crashes=max_crashes,
            most_suspects=max(2, self._concurrency // 2),
        )
        self._scheduler = Scheduler(schedules, checkpointer, self._runner.graphs)

    async def serve(self) -> None:
        """Work until cancelled. Then claim nothing more, give the runs `grace` to finish, and queue the rest again."""
        runner, slots = self._runner, Slots(self._concurrency)
        await runner.store.threads(limit=1)  # a wrong URL is an error now, not a warning for ever
        runner.report_backlogs()  # the meter provider may be newer than this worker
        finder = (Finder if runner.claims is None else ClaimingFinder)(runner, slots, self._poll)
        chores = [start_task(each) for each in (self._scheduler.serve(self._poll), Upkeep(runner).serve())]
        try:
            with contextlib.ExitStack() as watches:
                for name in runner.graphs:
                    watches.enter_context(
                        local_of(runner.store).hints.watch(due_topic(name), partial(finder.hear, name))
                    )
                await self._keep_filled(finder, slots)
        finally:
            for chore in chores:
                chore.cancel()
            await self._stop(finder)
            await outlast(*chores)

    async def advance(self, thread_id: str | UUID) -> Result[Any] | None:
        """Continue one thread if it is due, as `serve` would. For a job queue that says which thread to look at.

        Gives `None` if the thread is gone, is not this worker's to run now, is over a limit, or failed; a failure is
        logged. Cancelling it leaves the thread `queued`.
        """
        return await self._runner.advance(await self._runner.store.describe(thread_id))

    async def _keep_filled(self, finder: Finder, slots: Slots) -> None:
        loop = asyncio.get_running_loop()
        while True:
            slots.freed.clear()
            try:
                pause = await finder.fill()
            except StorageError as error:
                log(logging.WARNING, "could not look for due threads: %s", error)
                pause = self._poll
            timer = loop.call_later(pause, slots.freed.set)
            try:
                await slots.freed.wait()
            finally:
                timer.cancel()
            await asyncio.sleep(0)  # runs that end together are replaced by one claim

    async def _stop(self, finder: Finder) -> None:
        finder.is_stopping = True
        with contextlib.suppress(asyncio.CancelledError):  # a second cancellation ends the grace
            await asyncio.sleep(0)  # a task that is cancelled before it starts could not give its claim back
            begun = finder.runs.keys() & self._runner.active.tasks
            for task in finder.runs.keys() - begun:
                task.cancel()
            if begun:
                await asyncio.wait(begun, timeout=self._grace)
        for task in finder.runs:
            task.cancel()
        await outlast(*finder.runs)
        await finder.close()
