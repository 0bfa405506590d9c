"""Where an operation raises `Stopped`. That is recorded under its key, like any other outcome."""

import asyncio
from typing import Any, ClassVar

from ilmek.errors import Stopped
from ilmek.runtime.node.operations.giving_up import Abandonable
from ilmek.runtime.node.stopping import Told
from ilmek.state import codec_for
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.paths import finishing_key, owner_key

_TEXT = "the text of a stopped step"


class Stoppable(Abandonable):
    """The base class of `Operation` that deals with a stop."""

    is_undo: ClassVar[bool] = False
    is_wait: ClassVar[bool] = True  # false for an operation that has no effect and never waits
    must_finish = False  # an effect that may have happened although it has no record
    _has_met_stop = False  # it was last performed with the stop known

    def meets_stop(self) -> bool:
        """Whether it raises `Stopped` in place of being performed."""
        if not (stop := self.attempt.run.stop).is_asked:
            return False
        stop.spread()
        self._has_met_stop = True
        return self.is_cut_short()

    async def may_begin_despite_stop(self) -> bool:
        """For an effect. What was left in flight is marked so first, or a second crash would lose sight of it."""
        if not self.meets_stop():
            return True
        if not self.was_left_in_flight():
            return False
        task = self.attempt.task
        task.run.draft.record(task.path, finishing_key(self.use.key), kinds.FINISHING)
        await task.run.writer.flush()
        return True

    def is_cut_short(self) -> bool:
        """A wait always is. A step is unless its branch made it after it had `Stopped`, perhaps in answer to that."""
        keys, use = self.attempt.keys, self.use
        if self.is_wait and not self.has_effect:
            return True
        if self.is_undo or finishing_key(use.key) in keys.entries:
            return False
        if keys.stopped_at is None or use.index < keys.stopped_at:
            return True
        return self.attempt.told is None or not self.attempt.told.may_answer_stop(use)

    def was_left_in_flight(self) -> bool:
        """Whether a run that was cut off may have begun its effect."""
        cut_off = self.attempt.run.stop.cut_off
        if cut_off is None or self.use.entry is not None or not self.must_finish:
            return False
        return cut_off.is_catching_up(self.attempt.task.path)

    def note_failed_attempt(self) -> None:
        """The attempt that was in flight at the stop is over, and no other may take its place."""
        task, key = self.attempt.task, finishing_key(self.use.key)
        self.use.is_performing = False
        if key in self.attempt.keys.entries:
            task.run.draft.record(task.path, key, kinds.FORGOTTEN)

    def _waits_for_steps(self) -> bool:
        """`Stopped` would make a race, an SDK or a `TaskGroup` cancel the steps in flight, which must finish."""
        attempt = self.attempt
        if not attempt.in_flight:
            return False
        runners = (self._runner, *attempt.in_flight.values())
        return bool(attempt.parking.races or attempt.parking.works) or any(map(_is_in_task_group, runners))

    async def _record_stop(self) -> None:
        attempt, use = self.attempt, self.use
        draft, path = attempt.run.draft, attempt.task.path
        self._is_alone = False
        attempt.expecting += 1
        try:
            await attempt.turns.settle()
            while self._waits_for_steps():
                attempt.after_effects += (use,)
                await self.rest(None)
                await attempt.turns.settle()
            attempt.setbacks.record()
            for key in [key for task, key in draft.journal.open if task == path and owner_key(key) == use.key]:
                draft.record(path, key, kinds.FORGOTTEN)  # a backoff
            text = codec_for(str, _TEXT).encode("".join(use.tokens), _TEXT)[0] if use.tokens else "null"
            self.finish(draft.record(path, use.key, kinds.STOPPED, text).seq)
            await attempt.run.writer.flush()
        finally:
            attempt.expecting -= 1

    def _stopped(self, entry: Entry) -> Stopped:
        """Call it as the node gets the exception."""
        attempt, made = self.attempt, len(self.attempt.keys.uses)
        if attempt.told is None:
            assert attempt.body is not None and attempt.variables is not None
            attempt.keys.stopped_at, attempt.told = made, Told(attempt.body, attempt.variables, made)
        attempt.told.add(self.use, made)
        error = Stopped(f'thread "{self.attempt.run.options.thread_id}" was stopped at "{self.use.key}"')
        if entry.value != "null":
            error.text = codec_for(str, _TEXT).decode(entry.value, _TEXT)
        return error


def _is_in_task_group(task: "asyncio.Task[Any] | None") -> bool:
    """Asyncio's or AnyIO's. Only the callback by which a group hears of a task's end shows it."""
    callbacks = getattr(task, "_callbacks", None) or ()
    return any("TaskGroup" in getattr(callback, "__qualname__", "") for callback, _ in callbacks)
