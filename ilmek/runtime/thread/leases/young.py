"""One timer for all of an event loop's young leases. Most runs end before theirs would fire."""

import asyncio
import contextvars
from collections.abc import Callable
from weakref import WeakKeyDictionary


class YoungLeases:
    """Those of one event loop that wait equally long, so that they come of age in the order in which they came."""

    def __init__(self, age: float) -> None:
        self._age = age
        self._waiting: dict[Callable[[], None], float] = {}  # each callback, with its time
        self._has_timer = False

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop, age: float) -> "YoungLeases":
        if (by_age := _by_loop.get(loop)) is None:
            by_age = _by_loop[loop] = {}
        return by_age.get(age) or by_age.setdefault(age, cls(age))

    def add(self, loop: asyncio.AbstractEventLoop, on_age: Callable[[], None]) -> None:
        when = self._waiting[on_age] = loop.time() + self._age
        if not self._has_timer:
            self._set_timer(loop, when)

    def remove(self, on_age: Callable[[], None]) -> None:
        self._waiting.pop(on_age, None)

    def _set_timer(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        self._has_timer = True
        # An empty context, since the first run's would keep that run in memory.
        loop.call_at(when, self._on_time, loop, when, context=contextvars.Context())

    def _on_time(self, loop: asyncio.AbstractEventLoop, set_for: float) -> None:
        now, self._has_timer = max(loop.time(), set_for), False
        for on_age, when in list(self._waiting.items()):
            if when > now:
                self._set_timer(loop, when)
                break
            del self._waiting[on_age]
            on_age()


_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[float, YoungLeases]] = WeakKeyDictionary()
