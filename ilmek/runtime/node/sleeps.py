"""A timeout that fires during an `asyncio.sleep`, as around a loop that polls.

It ends no operation, so nothing would record it. A replay, which gets its results at once, would have time left to poll
again, and might not take the fallback. So the cancellation is kept or forgotten like a give-up, and a replay keeps the
first pace up to it. If the sleep still ends a moment before the timeout fires, what the node makes next never begins.
"""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

from ilmek.runtime.node.replay.keys import KeyUse, Setback
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import is_sleep_key, put_off_key, sleep_key

if TYPE_CHECKING:
    from ilmek.runtime.node.attempt import Attempt

Task = asyncio.Task[Any]

_OPERATIONS = f"{__package__}.operations"


class Sleeps:
    """A sleep is known by the last operation that its asyncio task made before it."""

    __slots__ = ("_last", "_too_late")

    def __init__(self) -> None:
        self._last: dict[Task, KeyUse] = {}
        self._too_late: dict[Task, list[KeyUse]] = {}

    def follow(self, attempt: "Attempt", use: KeyUse) -> None:
        """Called as an operation is made. Sets `use.timeout_in` if an earlier pass was cancelled before making it."""
        task = use.creator
        if (last := self._last.get(task)) is None:
            # asyncio has no other way to tell of a cancellation that the task goes on to catch.
            task.cancel = partial(self._cancel, attempt, task)  # type: ignore[method-assign]
        elif attempt.is_replay and _recorded(attempt, last):
            use.timeout_in = attempt.pace.until_firing(sleep_key(last.key))
            if use.timeout_in is not None:
                self._too_late.setdefault(task, []).append(use)
                return
            _outlive(attempt, last, use)
        self._last[task] = use

    def go_on(self, attempt: "Attempt", use: KeyUse) -> None:
        """The timeout did not come after all."""
        _outlive(attempt, self._last[use.creator], use)
        self._too_late.pop(use.creator, None)
        self._last[use.creator] = use

    def close(self) -> None:
        for task in self._last:
            if type(task.cancel) is partial:  # a task that serves two nodes may have been put right already
                del task.cancel

    def _cancel(self, attempt: "Attempt", task: Task, msg: object = None) -> bool:
        last = self._last[task]
        is_own = attempt.is_live and attempt.loop.is_running()  # `asyncio.run` ends by cancelling from outside the loop
        if is_own and not attempt.cancelled_wait and not is_sleep_key(last.key):
            too_late = self._too_late.pop(task, [])
            for use in reversed(too_late):
                attempt.keys.take_back(use)
            if too_late or (not attempt.turns.is_prompted and _is_asleep(task)):
                self._last[task] = _note(attempt, last)
        return type(task).cancel(task, msg)


def _recorded(attempt: "Attempt", last: KeyUse) -> Entry | None:
    return attempt.keys.entries.get(put_off_key(sleep_key(last.key)))


def _outlive(attempt: "Attempt", last: KeyUse, use: KeyUse) -> None:
    """If this pass makes something new in place of timing out, as after a deploy, later ones must get that far too."""
    if use.entry is None and attempt.run.dry is None and (entry := _recorded(attempt, last)):
        attempt.run.draft.record(entry.task, entry.key, kinds.FORGOTTEN)


def _note(attempt: "Attempt", last: KeyUse) -> KeyUse:
    """Gives what stands for the sleep among the operations."""
    uses, entry = attempt.keys.uses, _recorded(attempt, last)
    uses.append(sleep := KeyUse(sleep_key(last.key), len(uses), None, last.creator, None, is_dormant=True))
    attempt.pace.note_fired()
    attempt.pace.note_handed(sleep.key)
    rank = entry.rank[0] if entry else attempt.run.draft.next_seq()
    details = Details(took=attempt.took, rank=rank, timed=True)
    sleep.setback = Setback(kinds.WOKE, asyncio.CancelledError(), rank, len(uses), details)
    if entry is None:
        attempt.setbacks.add(sleep, sleep.setback)
    return sleep


def _is_asleep(task: Task) -> bool:
    """In the node's own code. Other unrecorded waits do not count, since a replay's may take any time."""
    coroutine: Any = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code is asyncio.sleep.__code__:
            return True
        if frame.f_globals.get("__package__") == _OPERATIONS:
            return False
        coroutine = coroutine.cr_await
    return False
