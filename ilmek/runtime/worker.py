"""A loop that finds threads with work due, and continues them."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from uuid import UUID

from ilmek.arguments import checked_count, checked_seconds
from ilmek.errors import ArgumentError, IncompatibleThreadError, StorageError
from ilmek.graphs.compiled import Graph
from ilmek.results import Result
from ilmek.runtime.options import RunOptions, check_checkpointer, check_graph, read_options
from ilmek.runtime.requests import Recover
from ilmek.runtime.runs import Run
from ilmek.runtime.tasks import outlast
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.listings import ThreadInfo

logger = logging.getLogger("ilmek")

_PAGE = 100
_SKIP_SECONDS = 60.0
_SKIPS_KEPT = 10_000


class Worker:
    """Continues the threads of `graphs` that are queued, stalled or have a timer due. Run as many as you like.

    It looks for work every `poll` seconds, and puts a thread in `error` once `max_crashes` runs in a row have died
    on it with no progress. `deps`, `recursion_limit`, `max_concurrency` and `strict` are passed to each run.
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
    ) -> None:
        check_checkpointer(checkpointer)
        self._checkpointer = checkpointer
        self._concurrency = checked_count(concurrency, "concurrency")
        self._poll = checked_seconds(poll, "poll", least=0.001)
        self._grace = checked_seconds(grace, "grace")
        self._max_crashes = checked_count(max_crashes, "max_crashes")
        self._options = RunOptions(
            checkpointer=checkpointer,
            deps=deps,
            recursion_limit=recursion_limit,
            max_concurrency=max_concurrency,
            strict=strict,
        )
        self._graphs: dict[str, Graph[Any]] = {}
        for graph in graphs if isinstance(graphs, Iterable) else [graphs]:
            check_graph(graph)
            read_options(graph, self._options)
            if self._graphs.setdefault(graph.name, graph) is not graph:
                raise ArgumentError(f'two graphs are named "{graph.name}"; give a worker the newest version of each')
        if not self._graphs:
            raise ArgumentError("a worker needs at least one graph")
        self._skipped: OrderedDict[str, float] = OrderedDict()
        self._suspect: str | None = None

    async def serve(self) -> None:
        """Work until cancelled. Then claim nothing more, give the runs `grace` to finish, and queue the rest again."""
        runs: dict[str, asyncio.Task[Any]] = {}
        await self._checkpointer.threads(limit=1)  # a wrong URL is an error now, not a warning for ever
        try:
            while True:
                try:
                    await self._claim(runs)
                except StorageError as error:
                    logger.warning("could not look for due threads: %s", error)
                if runs:
                    await asyncio.wait(runs.values(), timeout=self._poll, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(self._poll)
                runs = {thread_id: task for thread_id, task in runs.items() if not task.done()}
        finally:
            if runs:
                with contextlib.suppress(asyncio.CancelledError):  # a second cancellation ends the grace
                    await asyncio.wait(runs.values(), timeout=self._grace)
                for task in runs.values():
                    task.cancel()
                await outlast(*runs.values())

    async def advance(self, thread_id: str | UUID) -> Result[Any] | None:
        """Continue one thread if it is due, as `serve` would. For a job queue that says which thread to look at.

        Gives `None` if the thread is gone, is not this worker's to run, or failed; a failure is logged and stored.
        """
        info = await self._checkpointer.describe(thread_id)
        return await self._continue(info) if info and self._takes(info) else None

    async def _claim(self, runs: dict[str, asyncio.Task[Any]]) -> None:
        for graph in list(self._graphs.values()):
            after = None
            while len(runs) < self._concurrency:
                page = await self._checkpointer.due(graph.name, version=graph.version, limit=_PAGE, after=after)
                for info in page:
                    if len(runs) < self._concurrency and info.thread_id not in runs and self._takes(info):
                        runs[info.thread_id] = asyncio.create_task(self._continue(info))
                        self._graphs[graph.name] = self._graphs.pop(graph.name)  # the other graphs go first next time
                if len(page) < _PAGE:
                    break
                after = page[-1]

    def _takes(self, info: ThreadInfo) -> bool:
        graph = self._graphs.get(info.graph)
        if graph is None or info.version > graph.version or self._skipped.get(info.thread_id, 0) > time.monotonic():
            return False
        # A thread that kills its process takes its neighbours with it. Running those that crashed before one at a
        # time lets the innocent finish, so that only the cause uses up its crashes.
        if info.status == "stalled" and info.crashes:
            if self._suspect is not None:
                return False
            self._suspect = info.thread_id
        return True

    async def _continue(self, info: ThreadInfo) -> Result[Any] | None:
        options = self._options | RunOptions(thread_id=info.thread_id)
        try:
            return await Run(self._graphs[info.graph], Recover(self._max_crashes), options)
        except Exception as error:
            fields = {"thread_id": info.thread_id, "run_id": None, "node": None}
            logger.warning("could not finish a thread: %s", type(error).__name__, extra=fields)
            if isinstance(error, IncompatibleThreadError | StorageError):  # still due, and would be tried in a spin
                wait = _SKIP_SECONDS if isinstance(error, IncompatibleThreadError) else self._checkpointer.lease
                self._skipped[info.thread_id] = time.monotonic() + wait
                self._skipped.move_to_end(info.thread_id)
                if len(self._skipped) > _SKIPS_KEPT:
                    self._skipped.popitem(last=False)
            return None
        finally:
            if self._suspect == info.thread_id:
                self._suspect = None
