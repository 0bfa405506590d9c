"""Running coroutines from sync code, on one event loop that the whole process shares."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import inspect
import os
import threading
from collections.abc import Awaitable, Coroutine
from typing import TypeVar

from ilmek.aio import start_task
from ilmek.errors import ArgumentError

T = TypeVar("T")

_WAIT_AT_FORK = 1.0  # seconds
_WAIT_AT_EXIT = 10.0


def run_sync(call: Awaitable[T]) -> T:
    """Wait for one of ilmek's coroutines, such as `run(...)` or `checkpointer.pending()`, and give its result.

    Any thread may call it, before or after a fork. All calls share one event loop, and so its connections.
    """
    if not inspect.isawaitable(call):
        raise ArgumentError(
            f"run_sync takes a call that could be awaited, as in run_sync(run(g, ...)), not a {type(call).__name__}"
        )
    if asyncio._get_running_loop() is not None:
        if isinstance(call, Coroutine):
            call.close()
        raise ArgumentError("run_sync was called from async code, whose event loop it would block; await the call")
    return _shared.running().wait_for(call)


class _Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._has_closed = False
        self.tasks: set[asyncio.Task[None]] = set()
        self.thread = threading.Thread(target=self._serve, name="ilmek-run-sync", daemon=True)
        self.thread.start()

    def wait_for(self, call: Awaitable[T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        started: list[asyncio.Task[None]] = []

        async def carry_out() -> None:
            try:
                outcome.set_result(await call)
            except BaseException as error:  # SystemExit too belongs to the caller
                outcome.set_exception(error)

        def start() -> None:
            started.append(task := start_task(carry_out()))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

        def cancel() -> None:
            if started:
                started[0].cancel()
            else:  # the interruption came before the call was handed over
                outcome.set_exception(asyncio.CancelledError())

        try:
            self._loop.call_soon_threadsafe(start)  # the task gets a copy of the caller's context variables
            outcome.exception()
        except BaseException:  # Ctrl-C, or a signal handler that raised. As in `asyncio.run`, let the call clean up.
            # In two hops, so that the task has taken its first step, and will report its cancellation.
            self._loop.call_soon_threadsafe(self._loop.call_soon, cancel)
            outcome.exception()
            raise
        return outcome.result()

    def hold(self, until: threading.Event) -> None:
        """Have the loop stand still between two callbacks, where it holds no lock."""
        is_still = threading.Event()

        def stand_still() -> None:
            is_still.set()
            until.wait()

        self._loop.call_soon_threadsafe(stand_still)
        is_still.wait(_WAIT_AT_FORK)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop)
        self.thread.join(_WAIT_AT_EXIT)

    def _serve(self) -> None:
        while not self._has_closed:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # one task's must not end everyone's loop
                self._loop.run_forever()
        self._loop.close()

    async def _wind_up(self) -> None:
        """As `asyncio.run` ends, but with no new thread, which an interpreter that is exiting may refuse."""
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()  # which closes the checkpointers' connections
        self._has_closed = True
        self._loop.stop()


class _Shared:
    """This process's loop, which starts at its first use."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: _Loop | None = None
        self._has_forked = threading.Event()
        # Never freed: an inherited loop shares its selector with the parent's, and its tasks' cleanup would use it.
        self._inherited: list[_Loop] = []

    def running(self) -> _Loop:
        with self._lock:
            self._loop = self._loop or _Loop()
            return self._loop

    def close(self) -> None:
        with self._lock:
            loop, self._loop = self._loop, None
        if loop is not None:
            loop.close()

    def before_fork(self) -> None:
        """A lock that the loop's thread held at the fork would stay locked in the child for ever."""
        self._lock.acquire()
        if self._loop is not None and self._loop.thread is not threading.current_thread():
            self._has_forked = threading.Event()
            self._loop.hold(self._has_forked)

    def after_fork_in_parent(self) -> None:
        self._has_forked.set()
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._inherited += [self._loop] if self._loop else []
        self._lock, self._loop, self._has_forked = threading.RLock(), None, threading.Event()


_shared = _Shared()
atexit.register(_shared.close)
# Hooks run newest first. This one must follow that of `ilmek_sql`, which waits for work on the loop.
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(
        before=_shared.before_fork,
        after_in_parent=_shared.after_fork_in_parent,
        after_in_child=_shared.after_fork_in_child,
    )
