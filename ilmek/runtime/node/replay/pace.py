"""Keeping an earlier pass's pace while a timer runs that fired on that pass.

A replay hands outcomes over at once, but it has to wait for such a timer. Meanwhile the node would run ahead, start
other timeouts too soon, and see those fire. So an entry that the clock caused also says when the node began and was
handed what came before it. A replay keeps to those times only while that timer runs, so it takes no longer.
"""

import asyncio
import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from operator import itemgetter
from typing import Any

from ilmek.runtime.node.replay.keys import Keys
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.journal.entries import Times

# Seconds by which a timer may seem due before or after the moment at which one was seen to fire, and count as that one.
# To take the wrong timer for it only costs a wait.
_BEFORE, _AFTER = 1.0, 0.25
_MOST_KEYS = 5_000  # in one entry, which so stays within the size limit; older outcomes come at once
_SAME_MOMENT = 0.005  # seconds within which the loop's timers are not searched again
_TICK = 0.002  # seconds by which a loop's timers may be off
_MARGIN = 0.02  # seconds kept between an outcome and a timer, so that a replay's jitter does not swap them


class Pace:
    """Its times are in seconds from the start of a pass."""

    def __init__(
        self, draft: Draft, keys: Keys, began: float, stir: Callable[[], None], owner: Callable[[Context], Keys | None]
    ) -> None:
        self._owner = owner  # whose code made a timer, by the copy of its variables that the timer holds
        self._draft, self._keys, self._start, self._stir = draft, keys, began, stir
        self._loop = asyncio.get_running_loop()
        # This pass, since it last stored its times.
        self._new = _no_times(0, 0)
        self._began: dict[str, float] = {}
        self._stored: dict[str, list[Times]] = {}
        self._seen_uses = 0
        self._last = 0.0
        # The earlier pass.
        self._earlier = _latest(times for entry in keys.entries.values() for times in entry.details.get("times", ()))
        self._offset = began  # the loop's time less that pass's
        self._is_keeping = False
        self._clear_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    def note_begun(self, key: str) -> None:
        """Not called for straight-line code."""
        self._new["began"][key] = self._began[key] = self.now()
        if not self._is_keeping and key in self._earlier["began"]:
            self._offset = self._loop.time() - self._earlier["began"][key]

    def note_handed(self, key: str) -> None:
        self._new["handed"][key] = self.now()

    def note_fired(self, key: str = "", at: float | None = None) -> None:
        """A timer has fired. It may have cancelled the operation with this key, and then ran at least as long."""
        at = at or self.now()
        self._new["fired"].append((at, self._began.get(key, at)))

    def times_for(self, key: str) -> list[Times]:
        """What to store with this entry: only what no other entry of this pass holds."""
        new, uses, entries = self._new, self._keys.uses, self._keys.entries
        started = self._draft.now() / 1e6 - self.now()
        for use in uses[self._seen_uses :]:  # straight-line code notes nothing, so go by when its entries were made
            entry = entries.get(use.key)
            if entry is not None and use.key not in self._began and (at := entry.at / 1e6 - started) > 0:
                new["handed"].setdefault(use.key, round(at, 6))
        self._seen_uses = max(len(uses) - 1, 0)  # the last may be in flight
        new["run"] = new["run"] or self._draft.next_seq()
        self._new = _no_times(new["run"], new["part"] + 1)
        new["began"], new["handed"] = _last_of(new["began"]), _last_of(new["handed"])
        self._stored[key] = [*self._stored.get(key, ()), new]  # it supersedes an entry with the same key
        return self._stored[key]

    def is_early(self, key: str) -> bool:
        """Whether this outcome, which is next in line, must be held back. If so, the line is stirred in time."""
        if (handed := self._earlier["handed"].get(key)) is None:
            return False
        now, until, fired = self._loop.time() - self._offset, None, self._earlier["fired"]
        following = bisect_left(fired, (handed,))
        if handed > self._clear_until:
            until = self._held_until(handed, following)
            self._is_keeping = until is not None
        if not self._is_keeping:
            self._offset += now - handed
        if until is None or until - now < _TICK / 2:
            if handed > self._clear_until:
                self._clear_until = min([handed + _SAME_MOMENT, *(at for at, _ in fired[following : following + 1])])
            return False
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(until - now, self._stir, context=Context())
        return True

    def _held_until(self, handed: float, following: int) -> float | None:
        """For an outcome that came at this time, before this firing. `None` if no timer that matters is running."""
        fired, until = self._earlier["fired"], None
        after_last = fired[following - 1][0] + _TICK if following else 0.0
        on_time = max(after_last, min(handed, fired[following][0] - _MARGIN)) if following < len(fired) else None
        if on_time is not None and fired[following][1] < handed:
            return on_time
        for due in self._due_to_fire():
            if due < max(after_last, handed - _MARGIN):  # it fired first
                until = max(until or 0.0, due + _MARGIN)
            elif on_time is not None:
                return on_time
        return until

    def until_firing(self, key: str) -> float | None:
        """Seconds until the timer that ended this sleep on the earlier pass, if one did and it is running."""
        if (at := self._earlier["handed"].get(key)) is None:
            return None
        now = self._loop.time() - self._offset
        return min((max(due - now, 0.0) for due in self._due_to_fire() if -_BEFORE <= due - at <= _AFTER), default=None)

    def _due_to_fire(self) -> Iterator[float]:
        """When each running timer of the node that fired on the earlier pass is due, in that pass's time."""
        fired = self._earlier["fired"]
        for timer in _timers(self._loop):
            due = timer.when() - self._offset
            nearest = bisect_left(fired, (due - _AFTER,))
            if nearest < len(fired) and fired[nearest][0] <= due + _BEFORE and self._is_nodes(timer):
                yield due

    def _is_nodes(self, timer: asyncio.TimerHandle) -> bool:
        variables = (each for each in gc.get_referents(timer) if type(each) is Context)
        return not timer.cancelled() and any(self._owner(each) is self._keys for each in variables)

    def now(self) -> float:
        """Never the same twice, so that times also give the order."""
        self._last = round(max(self._loop.time() - self._start, self._last + 1e-6), 6)
        return self._last


def _last_of(times: dict[str, float]) -> dict[str, float]:
    return times if len(times) <= _MOST_KEYS else dict(sorted(times.items(), key=itemgetter(1))[-_MOST_KEYS:])


def _no_times(run: int, part: int) -> Times:
    return Times(run=run, part=part, began={}, handed={}, fired=[])


def _latest(stored: Iterable[Times]) -> Times:
    """The times of the last pass that stored any, which went through all that earlier ones did.

    A part may have been forgotten with its entry. Those after it are then of no use.
    """
    parts = {(part["run"], part["part"]): part for part in stored}
    whole = _no_times(max((run for run, number in parts if number == 0), default=0), 0)
    while part := parts.get((whole["run"], whole["part"])):
        whole["part"] += 1
        whole["began"] |= part["began"]
        whole["handed"] |= part["handed"]
        whole["fired"] += ((at, since) for at, since in part["fired"])
    fired, earliest = sorted(whole["fired"]), math.inf
    for index, (at, since) in reversed(list(enumerate(fired))):  # so that each says if any later timer is running
        fired[index] = at, (earliest := min(earliest, since))
    whole["fired"] = fired
    return whole


def _timers(loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
    """No loop lists its timers. asyncio keeps them in a private list, and uvloop in a set that has no name in Python.

    On any other loop there seem to be none, and the pace is kept only from the start of the operation that timed out.
    """
    yield from getattr(loop, "_scheduled", ())
    for held in gc.get_referents(loop):
        if type(held) is set:
            yield from (each for each in held if type(each).__name__ == "TimerHandle")
