"""Background work that is a timer while it waits, so that a loop which stops has no task of ours to complain of."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from ilmek.aio import start_chore
from ilmek_sql.hints.asyncio_internals import let_go_quietly

_GRACE = 1.0  # seconds; a statement that is cancelled costs its connection


class Chore:
    """Runs `work` when asked, never twice at once. `work` gives the seconds until its next turn, or `None`."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, float | None]]) -> None:
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._is_owed = self._is_closed = False
        self.task: asyncio.Task[float | None] | None = None

    @property
    def is_idle(self) -> bool:
        """A turn that has ended or is being cancelled does not count, since it will see nothing that happens now."""
        return self._timer is None and (self.task is None or self.task.done() or self.task.cancelling() > 0)

    def within(self, seconds: float) -> None:
        """Begin a turn no later than this, or right after the one under way."""
        when = self._loop.time() + seconds
        if not self._is_closed and (self._timer is None or when < self._timer.when()):
            self.cancel_timer()
            self._timer = self._loop.call_at(when, self._on_time, context=contextvars.Context())

    def begin(self) -> None:
        """Begin a turn now, unless one is under way."""
        if self.task is None and not self._is_closed:
            self.cancel_timer()
            self._is_owed = False
            self.task = start_chore(self._work())
            let_go_quietly(self.task)
            self.task.add_done_callback(self._on_done)

    async def finish(self) -> None:
        """Wait briefly for the turn under way."""
        if self.task is not None:
            await asyncio.wait([self.task], timeout=_GRACE)

    async def close(self) -> None:
        self._is_closed = True
        self.cancel_timer()
        try:
            await self.finish()
        finally:
            await self.cut_short()

    async def cut_short(self) -> None:
        """Cancel the turn under way. On a loop that then stops, it would keep a half-open socket."""
        if (task := self.task) is not None:
            task.cancel()
            await asyncio.wait([task])

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_time(self) -> None:
        self._timer, self._is_owed = None, True
        self.begin()

    def _on_done(self, task: asyncio.Task[float | None]) -> None:
        self.task = None
        if self._is_owed:
            self.begin()
        elif not task.cancelled() and (seconds := task.result()) is not None:
            self.within(seconds)
