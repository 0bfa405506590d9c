"""A worker's `concurrency`. A run that is only backing off lends its slot, and takes one back before it goes on."""

import asyncio
import contextlib
from collections.abc import Iterator

_MOST_LENT = 1_000  # each such run still holds a lease and its state, so an outage must not draw in every thread


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = self.lent = self.reclaiming = 0
        self.freed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        """For a new run. Those that come back from a backoff go first."""
        return self.used + self.reclaiming < self.size

    @contextlib.contextmanager
    def reserved(self) -> Iterator[int]:
        """Hold all the free slots while a claim is made for them."""
        room = max(self.size - self.used - self.reclaiming, 0)
        self.used += room
        try:
            yield room
        finally:
            self.used -= room
            if self.reclaiming:
                self.freed.set()


class Lendable:
    """One run's slot."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._is_lent = False
        slots.used += 1

    def lend(self) -> None:
        if not self._is_lent and self._slots.lent < _MOST_LENT:
            self._set_lent(True)
            self._slots.freed.set()

    async def reclaim(self) -> None:
        slots = self._slots
        slots.reclaiming += 1
        try:
            while self._is_lent and slots.used >= slots.size:
                slots.freed.clear()
                await slots.freed.wait()
        finally:
            slots.reclaiming -= 1
        if self._is_lent:
            self._set_lent(False)

    def release(self) -> None:
        if self._is_lent:
            self._set_lent(False)
        self._slots.used -= 1
        self._slots.freed.set()

    def _set_lent(self, is_lent: bool) -> None:
        self._is_lent, change = is_lent, 1 if is_lent else -1
        self._slots.lent += change
        self._slots.used -= change
