"""Threads on many machines, with Procrastinate doing the distributing.

A job is a turn at the claim that `Worker` makes too: priorities and limits decide which thread it runs. So a job that
is doubled does no harm, and one that is lost is made again by the sweep.
"""

import contextlib
import hashlib
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from ilmek import ArgumentError, Checkpointer, Graph, Result, Run, RunOptions, Schedule, ThreadInfo
from ilmek.arguments import checked_name, checked_seconds
from ilmek.logs import log
from ilmek.workers.deps import DepsFor
from ilmek.workers.runner import Runner
from ilmek.workers.schedules import Scheduler
from ilmek.workers.turns import Turn, Watch
from ilmek.workers.upkeep import Upkeep

try:
    from procrastinate import App, JobContext
    from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
    from procrastinate.jobs import Status
    from procrastinate.manager import QUEUEING_LOCK_CONSTRAINT
except ModuleNotFoundError as error:
    raise ImportError("ilmek_sql.procrastinate needs Procrastinate: install the extra ilmek[procrastinate]") from error

__all__ = ["Fleet"]

S = TypeVar("S", bound=BaseModel)

_PAGE = 100
_WAITING_TURNS = 8  # more merge with these; with only one, the whole fleet would start its runs one by one
_ANY_VERSION = 2**31 - 1
_LONGEST_QUEUE_NAME = 40  # bytes: Procrastinate makes it part of a channel's name, for which PostgreSQL allows 63


class Fleet:
    """Registers on `app` a task that advances one thread of `graphs`, and a sweep every `sweep` seconds (1 to 60).

    Build it where the app is defined, and start `procrastinate worker`. The tasks' names begin with `<queue>.`.
    The other arguments are `Worker`'s.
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
        schedules: Iterable[Schedule] = (),
        deps_for: DepsFor | None = None,
    ) -> None:
        if not hasattr(app, "periodic_registry"):  # Django's app is a proxy, and no instance of App
            raise ArgumentError(f"the first argument of Fleet is your procrastinate.App, not a {type(app).__name__}")
        options = RunOptions(deps=deps, recursion_limit=recursion_limit, max_concurrency=max_concurrency, strict=strict)
        self._runner = Runner(graphs, checkpointer, options, deps_for=deps_for, max_crashes=max_crashes)
        self._graphs = self._runner.graphs
        self._scheduler = Scheduler(schedules, checkpointer, self._graphs)
        self._upkeep = Upkeep(self._runner)
        self._watch = Watch(checkpointer, self._graphs, self._defer_turn)
        self._checkpointer = checkpointer
        self._queue = checked_name(queue, "queue", _LONGEST_QUEUE_NAME)
        if len(queue.encode()) > _LONGEST_QUEUE_NAME:
            raise ArgumentError(f"queue must be at most {_LONGEST_QUEUE_NAME} bytes in UTF-8; choose a shorter name")
        self._sweep_seconds = _checked_sweep(sweep)
        self._swept_at = 0.0
        advance, sweeper = f"{queue}.advance", f"{queue}.sweep"
        if advance in app.tasks:
            raise ArgumentError(f'this app already has a Fleet on queue "{queue}"; give it all graphs, or pass queue=')
        self._task = app.task(name=advance, queue=queue, pass_context=True)(self._advance)
        self._turns = app.task(name=f"{queue}.turn", queue=queue)(self._take_turn)
        self._ticks = app.task(name=f"{queue}.tick", queue=queue)(self._tick)
        # No queueing lock: where the server's messages are not in English, a collision would end the worker.
        self._sweeper = app.task(name=sweeper, queue=queue, priority=1)(self._sweep)
        seconds = ",".join(map(str, range(0, 60, self._sweep_seconds)))
        app.periodic(cron=f"* * * * * {seconds}")(self._sweeper)

    async def submit(self, run: Run[S], *, priority: int = 0, delay: float | timedelta | None = None) -> Result[S]:
        """Submit a call, such as `run(...)` or `resume_keyed(...)`, and defer its thread's job.

        Once the call is committed nothing is lost: a failure to defer is only logged, and the sweep makes the job.
        """
        if not isinstance(run, Run):
            raise ArgumentError(f"submit takes a call that was not awaited, as in submit(run(...)), not {type(run)}")
        result = await run.submit(priority=priority, delay=delay)
        with _left_to_the_sweep(result.thread_id):
            if (info := await self._describe(result.thread_id)) is None:
                message = "thread %r is not in this fleet's database or graphs"
                log(logging.WARNING, message, result.thread_id, thread_id=result.thread_id)
            else:
                await self._follow_up(info)
        return result

    # A task gives nothing back, because Procrastinate logs its result, and ours holds state.
    async def _advance(self, context: JobContext, thread_id: str) -> None:
        if (info := await self._describe(thread_id)) is None or info.due_at is None or info.status == "running":
            return
        async with self._scheduler.beside(), Turn(self._runner, self._after_run) as turn:
            if self._runner.claimer is None or info.status == "stalled":
                turn.start(info)
            elif (claim := await turn.start_next()) is None:
                await self._wait_for(turn)
                if _is_put_off(info) and info.due_at != context.job.scheduled_at:
                    await self._follow_up(info)
            elif claim.row.thread_id != thread_id:  # its own thread still needs a job, unless another has taken it
                await self._defer_turn()

    async def _take_turn(self) -> None:
        """Each turn that finds a thread makes the next, so that all slots fill."""
        async with self._scheduler.beside(), Turn(self._runner, self._after_run) as turn:
            await (self._defer_turn() if await turn.start_next() else self._wait_for(turn))

    async def _wait_for(self, turn: Turn) -> None:
        if turn.wait < self._sweep_seconds:
            await self._defer_turn(turn.wait)

    async def _after_run(self, before: ThreadInfo) -> None:
        with _left_to_the_sweep(before.thread_id):
            info = await self._describe(before.thread_id)
            # A job for the same time again would loop, on a thread that this code cannot run.
            if info is not None and info.due_at != before.due_at:
                await self._follow_up(info)
        if self._graphs[before.graph].limits:  # it has freed a place
            await self._defer_turn()

    async def _describe(self, thread_id: str) -> ThreadInfo | None:
        info = await self._checkpointer.describe(thread_id)
        return info if info is not None and info.graph in self._graphs else None

    async def _follow_up(self, info: ThreadInfo) -> None:
        """Defer the job that the thread needs next. Its time is on the database's clock, as Procrastinate expects."""
        if info.due_at is not None and info.status != "running":
            await self._defer_thread(info.thread_id, info.due_at if _is_put_off(info) else None)

    async def _defer_thread(self, thread_id: str, at: datetime | None = None) -> None:
        # A worker reads past every waiting job of the same priority, so scheduled jobs get a lower one.
        await self._defer(self._task, thread_id, at, -1 if at else 0, thread_id=thread_id)

    async def _defer_turn(self, seconds: float = 0) -> bool:
        with _left_to_the_sweep(None):
            name = "" if seconds else f"{random.randrange(_WAITING_TURNS)}"
            await self._defer(self._turns, name, _in(seconds), 0)
            return True
        return False

    async def _defer(self, task: Any, name: str, at: datetime | None, priority: int, /, **arguments: str) -> None:
        # A queueing lock merges only jobs that have not begun, so no wake-up is lost to a running one. The time is part
        # of the lock, or a job for a distant timer would absorb an earlier one. It is hashed because Procrastinate
        # parses it back out of an error message, and fails on a newline.
        wake_up = f"{at.timestamp() if at else 'now'} {name}" if task is self._task else f"{task.name} {at} {name}"
        lock = f"{self._queue}:{hashlib.sha256(wake_up.encode()).hexdigest()}"
        try:
            await task.configure(queueing_lock=lock, schedule_at=at, priority=priority).defer_async(**arguments)
        except Exception as error:
            if not _is_already_enqueued(error):
                raise

    async def _tick(self) -> None:
        if self._scheduler.schedules:
            seconds = await self._scheduler.tick()
            if self._runner.claimer is not None:
                await self._defer_turn()
            if seconds < 2 * self._sweep_seconds:
                await self._defer(self._ticks, "", _in(seconds), 1)

    async def _sweep(self, timestamp: int) -> None:
        # Sweeps pile up behind a backlog, and one does the work of all that were due before it began.
        if timestamp < self._swept_at and 0 <= time.time() - self._swept_at < self._sweep_seconds:
            return
        self._swept_at = time.time()
        await self._tick()
        for name, graph in self._graphs.items():
            while not await self._upkeep.retry_set_aside(graph):
                pass
            if graph.limits:  # a job for each thread that is over a limit would only find that out
                await self._defer_each(partial(self._checkpointer.threads, graph=name, status="stalled"))
                await self._defer_turn()
            else:
                # Newer versions too: during a deploy this may be an old worker, and the job may reach a new one.
                await self._defer_each(partial(self._checkpointer.due, name, version=_ANY_VERSION))
        await self._close_abandoned_jobs()
        await self._upkeep.tidy()
        if self._runner.claimer is not None:
            self._watch.keep(2 * self._sweep_seconds)

    async def _defer_each(self, listing: Callable[..., Awaitable[list[ThreadInfo]]]) -> None:
        after: ThreadInfo | None = None
        while True:
            page = await listing(limit=_PAGE, after=after)
            for info in page:
                await self._defer_thread(info.thread_id)
            if len(page) < _PAGE:
                return
            after = page[-1]

    async def _close_abandoned_jobs(self) -> None:
        """Procrastinate leaves the jobs of a killed worker `doing` for ever."""
        jobs = cast(App, self._task.blueprint).job_manager  # Django's app has none until it is ready
        for task in (self._task, self._turns, self._ticks, self._sweeper):
            for job in await jobs.get_stalled_jobs(task_name=task.name):
                thread_id = job.task_kwargs.get("thread_id")
                info = await self._checkpointer.describe(thread_id) if isinstance(thread_id, str) else None
                if info is None or info.status != "running":  # a worker that is shutting down sends no heartbeat either
                    with contextlib.suppress(ConnectorException):  # another sweep came first
                        await jobs.finish_job(job, Status.FAILED, delete_job=False)


def _is_put_off(info: ThreadInfo) -> bool:
    """Whether it was to wait when it was last written."""
    return info.due_at is not None and info.due_at > info.updated_at and info.status != "stalled"


def _in(seconds: float) -> datetime | None:
    """Rounded up to a tenth of a second, so that the jobs of several workers merge."""
    return datetime.fromtimestamp(math.ceil((time.time() + seconds) * 10) / 10, UTC) if seconds > 0 else None


@contextlib.contextmanager
def _left_to_the_sweep(thread_id: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        what = "the due threads" if thread_id is None else f"thread {thread_id!r}"
        log(
            logging.WARNING,
            "left %s to the sweep: deferring raised %s",
            what,
            type(error).__name__,
            thread_id=thread_id,
        )


def _is_already_enqueued(error: Exception) -> bool:
    """Procrastinate reads the server's message for the lock's name, and fails an assertion if it is not in English."""
    diagnostics = getattr(error.__context__, "diag", None)
    return isinstance(error, AlreadyEnqueued) or getattr(diagnostics, "constraint_name", "") == QUEUEING_LOCK_CONSTRAINT


def _checked_sweep(sweep: object) -> int:
    seconds = checked_seconds(sweep, "sweep", least=1)
    if seconds > 60:
        raise ArgumentError(f"sweep must be at most 60 seconds, not {sweep!r}")
    return int(seconds)
