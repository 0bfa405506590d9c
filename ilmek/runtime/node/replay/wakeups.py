"""Keeping the place of an unrecorded wait among a node's outcomes.

A node may go on by the clock while a step is in flight, as after `asyncio.wait(timeout=)` or `asyncio.sleep`. On replay
that step's result is there at once, and would come first. So the journal notes the operation with which the node went
on, and a replay holds later outcomes back until the node has made it again.

A timeout that fires while an answer waits for its turn is such a moment too. The answer is still handed over, so
nothing is given up, but a `gather` or a task group around it ends as cancelled all the same.
"""

import asyncio
from contextvars import Context

from ilmek.runtime.node.replay.keys import Keys, Setback
from ilmek.runtime.node.replay.pace import Pace
from ilmek.runtime.node.replay.turns import GRACE, Turn, Turns
from ilmek.runtime.scope.scopes import TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import put_off_key, wakeup_key


class Wakeups:
    def __init__(self, task: TaskScope, keys: Keys, turns: Turns, pace: Pace) -> None:
        self._pace = pace
        self._task = task
        self._keys = keys
        self._turns = turns
        self.awaited: dict[str, tuple[Turn, asyncio.TimerHandle]] = {}
        self._ahead: list[tuple[int, str]] | None = None  # records that the replay has yet to reach, oldest first

    def expect(self, entry: Entry) -> None:
        patience = entry.details["took"] + GRACE
        timer = asyncio.get_running_loop().call_later(patience, self._forget, entry.key, context=Context())
        self.awaited[entry.key] = self._turns.take((entry.rank[0], entry.details.get("due", 0))), timer

    def note(self, key: str, took: float) -> None:
        """Record that the node made this operation after a wait of its own, and not in answer to an outcome."""
        draft, path = self._task.run.draft, self._task.path
        if draft.journal.get(path, wakeup_key(key)) is None:
            self._pace.note_fired()
            # It comes before an outcome that is still being committed.
            rank = self._turns.next_rank or draft.next_seq()
            details = Details(took=took, rank=rank, times=self._pace.times_for(wakeup_key(key)))
            draft.record(path, wakeup_key(key), kinds.WOKE, details=details)

    def meet(self, key: str) -> None:
        """The replay has made this operation, so stop holding later outcomes back for it."""
        if wakeup_key(key) in self.awaited:
            self._pace.note_fired()
            self._release(wakeup_key(key))

    def put_off(self, key: str, turn: Turn, cancellation: asyncio.CancelledError, took: float) -> Setback | None:
        """An operation was cancelled while it waited for this turn. Gives what a replay must wait for, if anything."""
        turns, made = self._turns, len(self._keys.uses)
        if put_off_key(key) in self.awaited:
            self._release(put_off_key(key))
        elif (turns.is_prompted and not turns.has_stalled) or self._went_beyond(turn.rank[0]):
            return None
        self._pace.note_fired(key)
        # A replay waits for it where the line stood. But the node learns of it only with this turn.
        rank, due = turns.first_of(turn).rank
        return Setback(kinds.WOKE, cancellation, turn.rank[0], made, Details(took=took, rank=rank, due=due, timed=True))

    def _went_beyond(self, seq: int) -> bool:
        """Whether an earlier pass may have acted on the outcome of this rank. Then its path stands, not this one's."""
        keys, path, asked_seq = self._keys, self._task.path, self._task.run.draft.journal.asked_seq
        if self._ahead is None:
            binding = (key for key in keys.unasked() if not keys.is_exempt(key))
            self._ahead = sorted((asked_seq.get((path, key), keys.entries[key].seq), key) for key in binding)
        while self._ahead and self._ahead[-1][1] in keys.asked:
            self._ahead.pop()
        return bool(self._ahead) and self._ahead[-1][0] > seq

    def close(self) -> None:
        for _, timer in self.awaited.values():
            timer.cancel()

    def _release(self, key: str) -> None:
        if key in self.awaited:
            turn, timer = self.awaited.pop(key)
            timer.cancel()
            self._turns.drop(turn)
            self._turns.stir()

    def _forget(self, key: str) -> None:
        """The replay did not make the operation in time. Stop waiting; strict mode decides whether that matters."""
        self._task.run.draft.record(self._task.path, key, kinds.FORGOTTEN)
        self._release(key)
