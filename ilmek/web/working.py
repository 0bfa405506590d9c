"""The worker that runs beside the app."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from ilmek import StorageError, Worker
from ilmek.web.problems import logger

_RESTART_GAP = 1.0  # seconds


class AppWorker:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._task: asyncio.Task[None] | None = None
        self._had_lifespan = False

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        self._had_lifespan = True
        task = self._start()
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    def when_mounted(self, app: ASGIApp) -> ASGIApp:
        """Middleware. A mounted app is given no lifespan, and must not accept work that nothing would run."""

        async def started(scope: Scope, receive: Receive, send: Send) -> None:
            if not self._had_lifespan and scope.get("root_path"):
                self._start()
            await app(scope, receive, send)

        return started

    def _start(self) -> asyncio.Task[None]:
        if self._task is None or self._task.done():
            # In a context of its own, so that no run sees the variables of the request that started it.
            self._task = asyncio.create_task(self._serve(), context=contextvars.Context())
        return self._task

    async def _serve(self) -> None:
        while True:
            try:
                await self._worker.serve()
            except StorageError as error:
                logger.warning("the worker is waiting for the database: %s", error)
            except Exception:
                logger.exception("the worker failed, and will start again")
            await asyncio.sleep(_RESTART_GAP)
