"""What workers do now and then, beside running threads."""

import asyncio
import logging
import time
from typing import Any

from ilmek.errors import StorageError
from ilmek.graphs.compiled import Graph
from ilmek.logs import log
from ilmek.storage.commits import retrying
from ilmek.storage.listings import info_of
from ilmek.storage.queue.lanes import ASIDE
from ilmek.storage.streams.retention import drop_old_events
from ilmek.workers.runner import Runner

_PAGE = 100
_TIDY_SECONDS = 60.0


class Upkeep:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cursors: dict[str, tuple[int, int] | None] = {}
        self._next_tidying = 0.0

    async def retry_set_aside(self, graph: Graph[Any]) -> bool:
        """Put back in their lanes those of the next page that this code can load. True if that was the last page."""
        runner = self._runner
        if runner.claims is None or runner.claimer is None:
            return True
        read, after = runner.claims.read_lane, self._cursors.get(graph.name)
        now, rows = await retrying(
            runner.store, read, graph.name, ASIDE, version=graph.version, limit=_PAGE, after=after
        )
        self._cursors[graph.name] = (rows[-1].due_at or 0, rows[-1].uid) if len(rows) == _PAGE else None
        await runner.claimer.move(graph, [row for row in rows if await runner.can_load(graph, info_of(row, now))])
        return len(rows) < _PAGE

    async def serve(self) -> None:
        while True:
            try:
                await self.tidy()
            except StorageError as error:
                log(logging.WARNING, "could not drop old events and quotas: %s", error)
            await asyncio.sleep(_TIDY_SECONDS)

    async def tidy(self) -> None:
        """Does nothing if it was done lately."""
        runner = self._runner
        if time.monotonic() >= self._next_tidying:
            self._next_tidying = time.monotonic() + _TIDY_SECONDS
            await drop_old_events(runner.store)
            if runner.claims is not None and any(graph.limits for graph in runner.graphs.values()):
                await retrying(runner.store, runner.claims.drop_quotas)
