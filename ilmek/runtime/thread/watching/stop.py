"""Whether a run is to wind down, and telling the parts of it that are idle."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.watching.cut_off import CutOff
from ilmek.storage.details import details_of
from ilmek.storage.stopping.marks import is_stopped


class Hearer(Protocol):
    def hear_stop(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Callback:
    hear_stop: Callable[[], None]


class Stop:
    __slots__ = ("_draft", "_has_spread", "_replays_all", "begun", "cut_off", "hearers", "is_asked")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        # A dry pass has no store. It replays the stops that are recorded, and raises no new one.
        self.is_asked = self._has_spread = is_stopped(draft.row) and draft.store is not None
        self._replays_all = self.is_asked and "begun" in details_of(draft.row)
        self.cut_off = CutOff.of(draft) if self.is_asked else None
        self.begun: set[str] = set()  # tasks that have halted or failed in this run, perhaps with no entry yet
        self.hearers: dict[Hearer, None] = {}

    def spread(self) -> None:
        """The stop is committed. Close the open waits, and tell each hearer, once."""
        self.is_asked = True
        if not self._has_spread:
            self._has_spread = True
            self._draft.journal.close_waits()
            for hearer in list(self.hearers):
                hearer.hear_stop()

    def replays(self, task: str, *, takes_context: bool) -> bool:
        """Whether a task that is not running is run to wind it down.

        One that has not begun never will. Nor is a node with no context tried again, since no `Stopped` would end it.
        """
        if task in self._draft.journal.tasks or (self.cut_off is not None and self.cut_off.is_catching_up(task)):
            return True
        return takes_context and (self._replays_all or task in self.begun)

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call it if the stop comes during the block."""
        self.hearers[hearer := _Callback(callback)] = None
        try:
            yield
        finally:
            del self.hearers[hearer]

    async def sleep(self, seconds: float) -> None:
        """A stop that comes meanwhile ends it."""
        has_come = asyncio.Event()
        with self.calling(has_come.set), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await has_come.wait()
