"""Keeps the streams of one event loop to a few connections, so that the pool has some left for steps.

A read or a write goes alone while there is a slot for it. Those that would have to wait go together.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from ilmek.aio import start_chore
from ilmek.storage.streams.port import EventBatch, EventPage, StoredEvents

if TYPE_CHECKING:
    from ilmek.storage.local import Local

Call = TypeVar("Call")
Outcome = TypeVar("Outcome")

ROWS_IN_A_PAGE = 50
_SLOTS = 2  # for reads, and as many for writes
_MOST_TOGETHER = 250


class Gate(Generic[Call, Outcome]):
    """`together` gives outcomes by place in its list. A call that it leaves out, or fails, then goes alone."""

    def __init__(self, together: Callable[[Sequence[Call]], Awaitable[Mapping[int, Outcome]]]) -> None:
        self._together = together
        self._slots = asyncio.Semaphore(_SLOTS)
        self._waiting: list[tuple[Call, asyncio.Future[list[Outcome]]]] = []
        self._senders: set[asyncio.Task[None]] = set()

    async def make(self, call: Call | None, alone: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Without a `call`, it goes alone in any case."""
        if call is not None and self._slots.locked():
            future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
            self._waiting.append((call, future))
            if len(self._waiting) == 1:
                self._start_sender()
            if outcomes := await future:
                return outcomes[0]
        async with self._slots:
            return await alone()

    def close(self) -> None:
        for sender in self._senders:
            sender.cancel()

    def _start_sender(self) -> None:
        self._senders.add(sender := start_chore(self._send()))
        sender.add_done_callback(self._senders.discard)

    async def _send(self) -> None:
        async with self._slots:
            taken = [(call, future) for call, future in self._waiting[:_MOST_TOGETHER] if not future.done()]
            del self._waiting[:_MOST_TOGETHER]
            if self._waiting:
                self._start_sender()
            outcomes: Mapping[int, Outcome] = {}
            try:
                with contextlib.suppress(Exception):  # alone, only the call at fault fails
                    outcomes = await self._together([call for call, _ in taken]) if taken else {}
            finally:
                for place, (_, future) in enumerate(taken):
                    if not future.done():
                        future.set_result([outcomes[place]] if place in outcomes else [])


class Traffic:
    def __init__(self, storage: StoredEvents) -> None:
        self.users = 0
        self.reads = Gate[tuple[str, int], EventPage | None](partial(_read_together, storage))
        self.writes = Gate[EventBatch, bool](partial(_write_together, storage))


async def _read_together(storage: StoredEvents, wanted: Sequence[tuple[str, int]]) -> dict[int, EventPage | None]:
    distinct = list(dict.fromkeys(wanted))
    pages = dict(zip(distinct, await storage.read_pages(distinct, limit=ROWS_IN_A_PAGE), strict=True))
    return {place: pages[each] for place, each in enumerate(wanted)}


async def _write_together(storage: StoredEvents, batches: Sequence[EventBatch]) -> dict[int, bool]:
    return {place: True for place, is_stored in enumerate(await storage.write_batches(batches)) if is_stored}


@contextlib.contextmanager
def traffic_of(local: "Local", storage: StoredEvents) -> Iterator[Traffic]:
    """It is kept only while in use, so that it keeps no event loop alive."""
    loop = asyncio.get_running_loop()
    traffic = local.traffic[loop] = local.traffic.get(loop) or Traffic(storage)
    traffic.users += 1
    try:
        yield traffic
    finally:
        traffic.users -= 1
        if not traffic.users:
            del local.traffic[loop]
            traffic.reads.close()
            traffic.writes.close()
