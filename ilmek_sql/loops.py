"""Connections belong to the event loop that opened them, so each loop gets a driver, closed when the loop ends."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

from ilmek_sql.driver import Driver


@dataclass(slots=True)
class _Slot:
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    driver: Driver | None = None
    lifetime: AsyncGenerator[None, None] | None = None


class DriverPerLoop:
    def __init__(self) -> None:
        self._slots: dict[asyncio.AbstractEventLoop, _Slot] = {}

    def current(self) -> Driver | None:
        slot = self._slots.get(asyncio.get_running_loop())
        return slot.driver if slot and slot.driver and not slot.driver.closed else None

    async def open(self, connect: Callable[[], Awaitable[Driver]]) -> Driver:
        for loop in list(self._slots):
            if loop.is_closed():
                self._slots.pop(loop, None)
        slot = self._slots.setdefault(asyncio.get_running_loop(), _Slot())
        async with slot.opening:
            if driver := self.current():
                return driver
            slot.driver = driver = await connect()
            slot.lifetime = _lifetime(driver)
            await anext(slot.lifetime)
            return driver

    async def close(self) -> None:
        slot = self._slots.get(asyncio.get_running_loop())
        if slot and (lifetime := slot.lifetime):
            slot.driver = slot.lifetime = None
            await lifetime.aclose()


async def _lifetime(driver: Driver) -> AsyncGenerator[None, None]:
    """asyncio closes a suspended generator when its loop shuts down or it is dropped. No other hook does both."""
    try:
        yield
    finally:
        await driver.close()
