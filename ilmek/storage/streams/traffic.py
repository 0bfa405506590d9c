"""Keeps the streams of one event loop to a few connections, so that the pool has some left for steps."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ilmek.storage.streams.port import EventPage, StoredEvents

if TYPE_CHECKING:
    from ilmek.storage.local import Local

ROWS_IN_A_PAGE = 50
_READS_AT_ONCE, _WRITES_AT_ONCE = 2, 2


@dataclass(slots=True)
class _Read:
    task: asyncio.Task[EventPage | None]
    readers: int = 0


@dataclass(slots=True)
class Traffic:
    users: int = 0
    writes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_WRITES_AT_ONCE))
    _reads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_READS_AT_ONCE))
    _unsent: dict[tuple[str, int], _Read] = field(default_factory=dict)

    async def read(self, storage: StoredEvents, thread_id: str, after: int) -> EventPage | None:
        """Those who want the same page share a read, but never one that began before they asked."""
        key = thread_id, after
        if (read := self._unsent.get(key)) is None:
            read = self._unsent[key] = _Read(asyncio.create_task(self._send(storage, thread_id, after)))
        read.readers += 1
        try:
            return await asyncio.shield(read.task)
        finally:
            read.readers -= 1
            if not read.readers and read.task.cancel() and self._unsent.get(key) is read:
                del self._unsent[key]

    async def _send(self, storage: StoredEvents, thread_id: str, after: int) -> EventPage | None:
        async with self._reads:
            del self._unsent[thread_id, after]
            return await storage.read_events(thread_id, after=after, limit=ROWS_IN_A_PAGE)


@contextlib.contextmanager
def traffic_of(local: "Local") -> Iterator[Traffic]:
    """It is kept only while in use, so that it keeps no event loop alive."""
    loop = asyncio.get_running_loop()
    traffic = local.traffic[loop] = local.traffic.get(loop) or Traffic()
    traffic.users += 1
    try:
        yield traffic
    finally:
        traffic.users -= 1
        if not traffic.users:
            del local.traffic[loop]
