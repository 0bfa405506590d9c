"""What holds a worker back from starting a run."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from typing import Any

from ilmek.storage.listings import ThreadInfo

_ALONE_SECONDS = 30.0


class RecentFailures:
    """Threads whose run failed lately. One that is still due and unchanged would otherwise be tried in a spin."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._ends: OrderedDict[tuple[str, datetime | None], float] = OrderedDict()

    def add(self, info: ThreadInfo, *, until_changed: bool) -> None:
        """Skip the thread for a while. With `until_changed`, a write to it ends that sooner."""
        key = (info.thread_id, info.updated_at if until_changed else None)
        self._ends.setdefault(key, time.monotonic() + self._seconds)

    def __contains__(self, info: ThreadInfo) -> bool:
        self._forget_old()
        return (info.thread_id, info.updated_at) in self._ends or (info.thread_id, None) in self._ends

    def __len__(self) -> int:
        self._forget_old()
        return len(self._ends)

    def _forget_old(self) -> None:
        while self._ends and next(iter(self._ends.values())) <= time.monotonic():
            self._ends.popitem(last=False)


class ActiveRuns:
    """The runs under way. One at a time may ask to run alone, which holds the others back for a bounded time."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._open = asyncio.Event()
        self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    async def until_open(self) -> None:
        while not self._open.is_set():
            await self._open.wait()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """For a run that holds its thread already, and so cannot wait."""
        task = asyncio.current_task()
        assert task is not None
        self.tasks.add(task)
        try:
            yield
        finally:
            self.tasks.remove(task)

    @contextlib.asynccontextmanager
    async def admit(self, alone: bool) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            await self.until_open()
            if alone:
                self._open.clear()
                stack.callback(self._open.set)
                if self.tasks:
                    await asyncio.wait(self.tasks, timeout=_ALONE_SECONDS)
                stack.callback(asyncio.get_running_loop().call_later(_ALONE_SECONDS, self._open.set).cancel)
            stack.enter_context(self.entered())
            yield
