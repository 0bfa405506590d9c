"""Connections belong to the event loop that opened them, so each loop gets a driver, closed when the loop ends."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakSet

from ilmek_sql.connect import forks
from ilmek_sql.driver import Driver


@dataclass(slots=True)
class _Slot:
    thread: threading.Thread = field(default_factory=threading.current_thread)
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    driver: Driver | None = None
    lifetime: AsyncGenerator[None, None] | None = None

    def close_without_loop(self) -> None:
        if self.lifetime and self.driver and not self.driver.closed:
            self.driver.close_without_loop()
            with suppress(StopIteration):  # it has nothing left to await
                self.lifetime.aclose().send(None)


class DriverPerLoop:
    def __init__(self) -> None:
        self._slots: dict[asyncio.AbstractEventLoop, _Slot] = {}
        _everyone.add(self)

    def current(self) -> Driver | None:
        slot = self._slots.get(asyncio.get_running_loop())
        return slot.driver if slot and slot.driver and not slot.driver.closed else None

    async def open(self, connect: Callable[[], Awaitable[Driver]]) -> Driver:
        self._close_abandoned()
        slot = self._slots.setdefault(asyncio.get_running_loop(), _Slot())
        async with slot.opening:
            if driver := self.current():
                return driver
            slot.driver = driver = await connect()
            slot.lifetime = _lifetime(driver)
            await anext(slot.lifetime)
            return driver

    async def close(self) -> None:
        self._close_abandoned()
        slot = self._slots.get(asyncio.get_running_loop())
        if slot and (lifetime := slot.lifetime):
            slot.driver = slot.lifetime = None
            await lifetime.aclose()

    def leave_to_parent(self) -> None:
        """In a forked child. Even the parent's own loop, should the child run it, gets new connections."""
        inherited, self._slots = self._slots, {}
        forks.keep_inherited(inherited)
        for slot in inherited.values():
            if slot.driver is not None:
                slot.driver.closed = True

    def _close_abandoned(self) -> None:
        """`asyncio.run` closes a loop's driver, but `loop.close()` does not, and some loops are never closed at all."""
        for loop, slot in self._slots.copy().items():
            moved_on = slot.thread is threading.current_thread() or not slot.thread.is_alive()
            is_abandoned = loop.is_closed() or (moved_on and not loop.is_running() and not slot.opening.locked())
            if is_abandoned and self._slots.pop(loop, None) is not None:
                slot.close_without_loop()


async def _lifetime(driver: Driver) -> AsyncGenerator[None, None]:
    """Closes `driver` when its loop shuts down or its checkpointer is dropped, as asyncio does for a generator."""
    try:
        yield
    finally:
        if not driver.closed:
            try:
                await driver.hints.close()
            finally:
                await driver.close()


_everyone: WeakSet[DriverPerLoop] = WeakSet()


def _after_fork_in_child() -> None:
    for drivers in _everyone:
        drivers.leave_to_parent()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork_in_child)
