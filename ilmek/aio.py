"""The asyncio and thread plumbing that cancellation needs."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

_MAX_THREADS = 128
_STUCK_SECONDS = 10.0
_LONGEST_STRETCH = 0.0005  # seconds; the event loop's own waits are rounded up to a millisecond

T = TypeVar("T")

still_wanted: contextvars.ContextVar[Callable[[], Awaitable[None]]] = contextvars.ContextVar("ilmek_still_wanted")
"""Awaited before a sync function that had to wait for a thread begins. It raises if the function must not."""

_depth = contextvars.ContextVar("ilmek_depth", default=0)  # how many sync functions enclose this code


class Wrapped(Coroutine[Any, Any, T]):
    """A coroutine that can have methods of its own. `asyncio.run`, `create_task` and `gather` all take it."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


def resolve_future(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


def start_task(
    work: Coroutine[Any, Any, T],
    context: contextvars.Context | None = None,
    loop: asyncio.AbstractEventLoop | None = None,
) -> asyncio.Task[T]:
    """Every task of ours starts here. An eager task factory would run it before its maker has noted that it exists."""
    return asyncio.Task(work, loop=loop or asyncio.get_running_loop(), context=context)


def start_chore(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """For work that runs share. Its context is empty, since the first caller's would keep that run in memory."""
    return start_task(work, contextvars.Context())


class Wakeup:
    """Wakes one waiting task. It is cheaper than an `Event`, and forgets a `set` that nobody waits for."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    def wait(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        self._future = loop.create_future()
        return self._future

    def set(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)


class Shield:
    """As `asyncio.shield`, but a task that calls `end` wakes its waiter one turn of the event loop sooner."""

    __slots__ = ("ended",)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = start_task(work)
        self.ended: asyncio.Future[None] = task.get_loop().create_future()
        task.add_done_callback(self._wake)
        return task

    def end(self) -> None:
        """Called by the task, which awaits nothing more."""
        if (task := asyncio.current_task(self.ended.get_loop())) is not None:
            task.remove_done_callback(self._wake)
        resolve_future(self.ended)

    def _wake(self, task: object) -> None:
        resolve_future(self.ended)


async def outlast(*futures: asyncio.Future[Any]) -> None:
    """Wait until all are done, however often this task is cancelled meanwhile."""
    while unfinished := [future for future in futures if not future.done()]:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(unfinished)


class _Slots:
    """Bounds how many sync functions run at once, across event loops.

    A call waits here, on its own loop, and not in the pool's queue, where it would begin with no `still_wanted` check.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may end a waiting coroutine while this is held
        self._free = _MAX_THREADS
        self._waiters: deque[Future[None]] = deque()
        self._moved = time.monotonic()

    async def take(self) -> None:
        with self._lock:
            if self._free > 0:
                self._free -= 1
                self._moved = time.monotonic()
                return
            self._waiters.append(waiter := Future[None]())
        try:
            admitted = asyncio.wrap_future(waiter)
            while not (await asyncio.wait([admitted], timeout=_STUCK_SECONDS))[0]:
                self._widen_if_stuck()
            if confirm := still_wanted.get(None):
                await confirm()
        except BaseException:
            if not waiter.cancel():
                self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            self._free += 1
            self._moved = time.monotonic()
            while self._free > 0 and self._waiters:
                self._admit(self._waiters.popleft())

    def _widen_if_stuck(self) -> None:
        """Break a deadlock: running functions may be waiting for queued ones, most likely the newest, so admit more."""
        with self._lock:
            if time.monotonic() - self._moved >= _STUCK_SECONDS:
                self._moved, until = time.monotonic(), self._free - _MAX_THREADS
                while self._free > until and self._waiters:
                    self._admit(self._waiters.pop())

    def _admit(self, waiter: Future[None]) -> None:
        if waiter.set_running_or_notify_cancel():
            self._free -= 1
            waiter.set_result(None)


@cache
def _slots(pid: int, depth: int) -> _Slots:
    # A sync function that runs a graph keeps its slot meanwhile, so that graph's functions need slots of their own.
    return _Slots()


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    # Not the loop's own pool: slow steps would fill it and hold up the name lookup of a reconnecting lease renewal.
    # Keyed by process, because threads do not survive a fork.
    return ThreadPoolExecutor(sys.maxsize, thread_name_prefix="ilmek")


def _call(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    _depth.set(_depth.get() + 1)
    try:
        return fn(*args)
    except StopIteration as error:  # a future cannot carry it, and would never complete
        raise RuntimeError("the function raised StopIteration") from error


async def _start(fn: Callable[..., Any], args: Sequence[Any]) -> Future[Any]:
    slots = _slots(os.getpid(), _depth.get())
    await slots.take()
    try:
        job = _pool(os.getpid()).submit(contextvars.copy_context().run, _call, fn, args)
    except BaseException:
        slots.give_back()
        raise
    job.add_done_callback(lambda _: slots.give_back())
    return job


async def in_thread(fn: Callable[..., Any], args: Sequence[Any], late: Callable[[Any], object] | None = None) -> Any:
    """Call a sync function. If cancelled after it began, wait and pass its result to `late`; with none, leave it."""
    job = await _start(fn, args)
    future = asyncio.wrap_future(job)
    if late is None:
        return await future
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        if not job.cancel():
            await outlast(future)
            if not future.cancelled() and future.exception() is None:
                if inspect.iscoroutine(result := future.result()):
                    result.close()  # the effect has not begun
                elif not inspect.isawaitable(result):
                    with contextlib.suppress(Exception):  # the caller gets the cancellation instead
                        late(result)
        raise
    return future.result()


UNKNOWN = object()


def last_scheduled(loop: asyncio.AbstractEventLoop) -> object:
    """The newest callback in the loop's ready queue, `None` if that is empty, or `UNKNOWN` on a loop like uvloop.

    The attribute is private, so this may only ever save a wait: callers must work without it.
    """
    ready = getattr(loop, "_ready", None)
    return UNKNOWN if ready is None else ready[-1] if ready else None


class Courtesy:
    """For work that never waits: says when it should let the event loop run, which takes longer than such work."""

    __slots__ = ("_until",)

    def __init__(self) -> None:
        self._until = 0.0

    def is_due(self) -> bool:
        """At once if anything else is ready to run, and often enough for timers and sockets."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        if now < self._until and last_scheduled(loop) is None:
            task = asyncio.current_task(loop)
            return task is None or task.cancelling() > 0  # a task that has cancelled itself learns it when it waits
        self._until = now + _LONGEST_STRETCH
        return True
