"""Letting answers and timers reach a run while it is busy with other work.

A task that only waits just halts. This is for a task with an eager wait while a step or a sibling is still in flight:
its pauses go into the inbox now, and the run looks for their answers until that other work ends.
"""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from ilmek.aio import resolve_future, start_task
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.mail.arrivals import end_waits
from ilmek.runtime.thread.waits import open_waits
from ilmek.runtime.thread.writer import Writer
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.paths import Address, with_callers
from ilmek.storage.journal.waits import Wait

_FIRST_GAP = 0.02  # seconds; most steps end sooner, and then nothing need be written or read
_LONGEST_GAP = 0.25


class Waiter(Protocol):
    """A task with waits, whether its node is running or has halted."""

    def unstored_waits(self) -> "dict[Address, tuple[str, Wait]]":
        """Hand over the eager waits that the journal lacks."""

    def hear(self, entry: Entry) -> None:
        """A wait of this task, or of one of its subgraphs, has ended."""


class Listener:
    def __init__(self, draft: Draft, writer: Writer) -> None:
        self._draft = draft
        self._writer = writer
        self._waiters: dict[str, Waiter] = {}  # by the task's path
        self._eager: set[str] = set()
        self._unvisited: set[str] = set()  # eager tasks that may have new waits
        self._task: asyncio.Task[None] | None = None
        self._alarm: asyncio.Future[None] | None = None
        self._gap = _FIRST_GAP
        self._due: int | None = None
        writer.on_news = self._announce

    def add(self, path: str, waiter: Waiter) -> None:
        """Tell `waiter` of any of its waits that end. This alone starts no polling: see `listen`."""
        self._waiters[path] = waiter

    def listen(self, path: str, due: int | None) -> None:
        """Store and poll for the eager waits of a task that was added. `due` is their first new deadline."""
        self._eager.add(path)
        self._unvisited.add(path)
        if due is not None and (self._due is None or due < self._due):
            self._due = due
        if self._task is None:
            self._gap, self._task = _FIRST_GAP, start_task(self._poll())
        elif self._gap > _FIRST_GAP or due is not None:
            self.nudge()

    def remove(self, path: str) -> None:
        self._waiters.pop(path, None)
        self._eager.discard(path)
        self._unvisited.discard(path)
        if self._task is not None and not self._eager:
            self._task.cancel()
            self._task = self._due = None

    def close(self) -> None:
        """Break a reference cycle, so that the run and its state are freed at once."""
        self._writer.on_news = lambda entries: None

    def nudge(self) -> None:
        self._gap = 0
        resolve_future(self._alarm)

    async def _poll(self) -> None:
        draft = self._draft
        while True:
            await self._rest()
            self._due = None
            waits: dict[Address, tuple[str, Wait]] = {}
            while self._unvisited:
                waits |= self._waiters[self._unvisited.pop()].unstored_waits()
            open_waits(draft, waits)
            await self._writer.exchange()
            self.end_waits()
            deadlines = (self._due, draft.journal.first_deadline())
            self._due = min((each for each in deadlines if each is not None), default=None)

    async def _rest(self) -> None:
        seconds = self._gap if self._due is None else min(self._gap, (self._due - self._draft.now()) / 1e6)
        self._alarm = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._alarm], timeout=max(seconds, 0))
        self._gap = min(max(self._gap * 1.5, _FIRST_GAP), _LONGEST_GAP)

    def end_waits(self, answers: Sequence[Entry] = ()) -> None:
        """The node may see a timer or mail before it is committed, since any step that follows commits it first."""
        for entry in end_waits(self._draft, answers):
            self._tell(entry)

    def _announce(self, answers: list[Entry]) -> None:
        asked = self._draft.journal.asked
        for entry in answers:
            self._tell(entry)
        # A timer that was due before one of these was stored must reach the node first.
        if self._waiters or any(
            asked[address].eager for entry in answers if (address := (entry.task, entry.key)) in asked
        ):
            self.end_waits(answers)

    def _tell(self, entry: Entry) -> None:
        self._draft.news[entry.task, entry.key] = entry.seq
        for path in with_callers(entry.task):
            if waiter := self._waiters.get(path):
                waiter.hear(entry)
