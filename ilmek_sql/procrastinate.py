"""Threads on many machines, with Procrastinate doing the distributing.

A job says only which thread to look at. The lease and the journal decide the rest, so a job that is doubled does
nothing, and one that is lost is made again by the sweep.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from pydantic import BaseModel

from ilmek import ArgumentError, Checkpointer, Graph, Result, Run, ThreadInfo, Worker
from ilmek.arguments import checked_name, checked_seconds
from ilmek.logs import log

try:
    from procrastinate import App, JobContext
    from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
    from procrastinate.jobs import Status
except ModuleNotFoundError as error:
    raise ImportError("ilmek_sql.procrastinate needs Procrastinate: install the extra ilmek[procrastinate]") from error

__all__ = ["Fleet"]

S = TypeVar("S", bound=BaseModel)

_PAGE = 100
_ANY_VERSION = 2**31 - 1
_LONGEST_QUEUE_NAME = 40  # Procrastinate makes it part of a channel's name, for which PostgreSQL allows 63
_WAITING = ("interrupted", "sleeping")


class Fleet:
    """Registers on `app` a task that advances one thread of `graphs`, and a sweep every `sweep` seconds (1 to 60).

    Build it where the app is defined, and start `procrastinate worker`. The tasks are `<queue>.advance` and
    `<queue>.sweep`. The other arguments are `Worker`'s.
    """

    def __init__(
        self,
        app: App,
        graphs: Graph[Any] | Iterable[Graph[Any]],
        checkpointer: Checkpointer,
        deps: Any = None,
        *,
        queue: str = "ilmek",
        sweep: float | timedelta = 15,
        max_crashes: int = 5,
        recursion_limit: int = 100,
        max_concurrency: int | None = None,
        strict: bool = True,
    ) -> None:
        if not isinstance(app, App):
            raise ArgumentError(f"the first argument of Fleet is your procrastinate.App, not a {type(app).__name__}")
        known = list(graphs) if isinstance(graphs, Iterable) else [graphs]
        self._worker = Worker(
            known,
            checkpointer,
            deps,
            max_crashes=max_crashes,
            recursion_limit=recursion_limit,
            max_concurrency=max_concurrency,
            strict=strict,
        )
        self._jobs = app.job_manager
        self._names = {graph.name for graph in known}
        self._checkpointer = checkpointer
        self._queue = checked_name(queue, "queue", _LONGEST_QUEUE_NAME)
        cron = _cron_for(sweep)
        advance, sweeper = f"{queue}.advance", f"{queue}.sweep"
        if advance in app.tasks:
            raise ArgumentError(f'this app already has a Fleet on queue "{queue}"; give it all graphs, or pass queue=')
        self._task = app.task(name=advance, queue=queue, pass_context=True)(self._advance)
        self._sweeper = app.task(name=sweeper, queue=queue, queueing_lock=sweeper)(self._sweep)
        app.periodic(cron=cron)(self._sweeper)

    async def submit(self, run: Run[S]) -> Result[S]:
        """Submit a call, such as `run(...)` or `resume_keyed(...)`, and defer its thread's job.

        Once the call is committed nothing is lost: a failure to defer is only logged, and the sweep makes the job.
        """
        if not isinstance(run, Run):
            raise ArgumentError(f"submit takes a call that was not awaited, as in submit(run(...)), not {type(run)}")
        result = await run.submit()
        await self._follow_up(result.thread_id)
        return result

    async def _advance(self, context: JobContext, thread_id: str) -> None:
        # Gives nothing back, because Procrastinate logs a task's result, and ours holds state.
        try:
            result = await self._worker.advance(thread_id)
        except asyncio.CancelledError:  # this worker is shutting down, and has left the thread queued for another
            await self._follow_up(thread_id)
            raise
        if result is not None and result.status in _WAITING:
            await self._follow_up(thread_id, fired=context.job.scheduled_at)

    async def _follow_up(self, thread_id: str, fired: datetime | None = None) -> None:
        """Defer the job that the thread needs next. Its time is on the database's clock, as Procrastinate expects."""
        try:
            info = await self._checkpointer.describe(thread_id)
            if info is None or info.graph not in self._names:
                log(
                    logging.WARNING,
                    "thread %r is not in this fleet's database or graphs",
                    thread_id,
                    thread_id=thread_id,
                )
            elif info.status in ("queued", "stalled"):
                await self._defer(thread_id)
            elif info.status in _WAITING and info.due_at not in (None, fired):  # the same time again would spin
                await self._defer(thread_id, at=info.due_at)
        except Exception as error:
            cause = type(error).__name__
            log(
                logging.WARNING,
                "left thread %r to the sweep: deferring raised %s",
                thread_id,
                cause,
                thread_id=thread_id,
            )

    async def _defer(self, thread_id: str, at: datetime | None = None) -> None:
        # A queueing lock merges only jobs that still wait, so none swallows news that came after it began. The time
        # is part of it, or a far-off timer would swallow an earlier wake-up. It is hashed because Procrastinate
        # parses it back out of an error message, and fails on a newline.
        wake_up = f"{at.timestamp() if at else 'now'} {thread_id}"
        lock = f"{self._queue}:{hashlib.sha256(wake_up.encode()).hexdigest()}"
        # A worker reads past every waiting job of the same priority, so far-off timers must not stand in front.
        job = self._task.configure(queueing_lock=lock, schedule_at=at, priority=-1 if at else 0)
        with contextlib.suppress(AlreadyEnqueued):
            await job.defer_async(thread_id=thread_id)

    async def _sweep(self, timestamp: int) -> None:
        for name in self._names:
            after: ThreadInfo | None = None
            while True:
                # Newer versions too: during a deploy this may be an old worker, and the job may reach a new one.
                page = await self._checkpointer.due(name, version=_ANY_VERSION, limit=_PAGE, after=after)
                for info in page:
                    await self._defer(info.thread_id)
                if len(page) < _PAGE:
                    break
                after = page[-1]
        await self._close_abandoned_jobs()

    async def _close_abandoned_jobs(self) -> None:
        """Procrastinate leaves the jobs of a killed worker `doing` for ever."""
        for task in (self._task, self._sweeper):
            for job in await self._jobs.get_stalled_jobs(task_name=task.name):
                thread_id = job.task_kwargs.get("thread_id")
                info = await self._checkpointer.describe(thread_id) if isinstance(thread_id, str) else None
                if info is None or info.status != "running":  # a worker that is shutting down sends no heartbeat either
                    with contextlib.suppress(ConnectorException):  # another sweep came first
                        await self._jobs.finish_job(job, Status.FAILED, delete_job=False)


def _cron_for(sweep: object) -> str:
    seconds = checked_seconds(sweep, "sweep", least=1)
    if seconds > 60:
        raise ArgumentError(f"sweep must be at most 60 seconds, not {sweep!r}")
    return f"* * * * * {','.join(map(str, range(0, 60, int(seconds))))}"  # the sixth column is seconds
