"""Renews many leases with one statement. Each run asks for its own lease, whenever its timer fires."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ilmek.aio import start_chore

# After a burst, statements are spaced out, and each carries every renewal that came meanwhile.
_BURST = 10
_LONGEST_SPACING = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class Renewal:
    uid: int
    lease: str
    duration: int


Outcomes: TypeAlias = Iterable[tuple[Renewal, bool | None]]
"""Whether each lease was still held, or `None` if its row was locked and nothing was done."""


class Renewals:
    """`send` renews what `waiting()` gives at the moment when it can write."""

    def __init__(self, send: Callable[[], Awaitable[Outcomes]], lease: float) -> None:
        self._send = send
        self._spacing = min(lease / 30, _LONGEST_SPACING)
        self._next_turn = 0.0
        self._replies: dict[Renewal, asyncio.Future[bool | None]] = {}
        self._sender: asyncio.Task[None] | None = None

    def waiting(self) -> list[Renewal]:
        """May be called from any thread."""
        return [renewal for renewal, reply in self._replies.copy().items() if not reply.done()]

    async def renew(self, renewal: Renewal) -> bool | None:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[bool | None] = loop.create_future()
        self._replies[renewal] = reply
        if self._sender is None or self._sender.done():
            self._sender = start_chore(self._send_all())
        try:
            return await reply
        finally:
            del self._replies[renewal]
            if not self._replies and self._sender is not None:  # no task is left behind for a loop that stops now
                self._sender.cancel()
                self._sender = None

    async def _send_all(self) -> None:
        while self.waiting():
            now = time.monotonic()
            self._next_turn = max(self._next_turn, now - _BURST * self._spacing) + self._spacing
            if self._next_turn > now:
                await asyncio.sleep(self._next_turn - now)
            try:
                outcomes = await self._send()
            except Exception as error:
                for renewal in self.waiting():
                    self._replies[renewal].set_exception(error)
            else:
                for renewal, is_held in outcomes:
                    if (reply := self._replies.get(renewal)) and not reply.done():
                        reply.set_result(is_held)
