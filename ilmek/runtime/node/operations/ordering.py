"""One operation's place among its node's outcomes. Straight-line code has no order to keep, and skips the waits."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.blocks import Block, Leaving, OpenRace, current_race
from ilmek.runtime.node.replay.keys import KeyUse, Setback
from ilmek.runtime.node.replay.turns import Turn
from ilmek.storage.journal.entries import LAST, Rank
from ilmek.storage.journal.paths import put_off_key


class Ordered:
    """The base class of `Operation` that waits for its turn."""

    attempt: Attempt
    use: KeyUse
    _blocks: Sequence[Block]  # the sagas around it, innermost first
    _runner: "asyncio.Task[Any]"  # the asyncio task that awaits it
    _race: OpenRace | None = None  # the innermost race that it is a branch of
    _put_off: Setback | None = None  # a timeout that fired while the outcome waited for its turn
    _is_cancelled_again = False  # by the clock, before the node had learnt that it was given up
    _turn: Turn | None
    _is_alone: bool  # the node has nothing else under way

    def finish(self, seq: int) -> None:
        """Take this operation's place in the order of outcomes."""
        self._take_turn((seq, LAST))

    def _enter(self) -> None:
        attempt = self.attempt
        task = asyncio.current_task(attempt.loop)
        assert task is not None
        self._runner = task
        if task is not attempt.body:
            attempt.branches.add(task)
            self._race = current_race.get()
        else:
            self._is_alone = attempt.branches.is_alone(if_unknown=self.use.entry is None) and attempt.turns.is_empty
        if self._is_alone:
            attempt.turns.settled_uses = self.use.index + 1
        else:
            attempt.pace.note_begun(self.use.key)
            attempt.turns.stir()
        for block in self._blocks:
            block.active[self.use.index] = self.use

    def _leave(self) -> None:
        attempt = self.attempt
        if self._turn is not None:
            attempt.turns.drop(self._turn)
        for block in self._blocks:
            del block.active[self.use.index]
            block.changed.set()
        if not (self._is_alone or attempt.is_over):
            attempt.turns.stir()
            if self._put_off is not None:
                self._keep_timeout(self._put_off)
            if self._is_cancelled_again:
                self._keep_times()
        if self._runner is attempt.body:
            attempt.branches.mark()

    def _keep_timeout(self, timeout: Setback) -> None:
        attempt, use = self.attempt, self.use
        if use.setback is None and attempt.is_live and not attempt.cancelled_wait:
            timeout.followed_from = len(attempt.keys.uses)  # the node could not act on it before now
            if put_off_key(use.key) in attempt.keys.entries:
                use.setback = timeout
            else:
                attempt.setbacks.add(use, timeout)

    def _note_cancelled_again(self) -> None:
        """An outer timeout may fire while a give-up waits for its turn, or for a sync function to end."""
        if not self._is_cancelled_again and not self.attempt.turns.is_prompted:
            self._is_cancelled_again = True
            self.attempt.pace.note_fired()

    def _keep_times(self) -> None:
        """Record a fresh give-up once more, with the pace that lets the outer timeout fire first on replay too."""
        attempt, setback, entry = self.attempt, self.use.setback, self.use.entry
        if setback is None or setback.is_deliberate or (entry is not None and entry.kind == setback.kind):
            return
        if attempt.is_live and not attempt.cancelled_wait:
            setback.details["times"] = []
            attempt.setbacks.add(self.use, setback)

    def _take_turn(self, rank: Rank) -> None:
        if self._turn is not None:
            self.attempt.turns.drop(self._turn)
        self._turn = self.attempt.turns.take(rank, self.use.key)

    async def _wait_turn(self, *, insist: bool = False) -> None:
        """Wait until this operation's outcome is the next for the node.

        `insist` is for an outcome that the node must see, as it did on an earlier pass. A cancellation that comes
        meanwhile, such as a timeout that fires early on replay, is put off until the node has had that outcome.
        """
        attempt, turn = self.attempt, self._turn
        assert turn is not None
        self._is_alone = False
        put_off = shielded = None
        cancelling = self._runner.cancelling()
        while not (attempt.is_over or (shielded and shielded.done())):
            try:
                await (asyncio.shield(shielded) if shielded else attempt.turns.wait(turn))
                break
            except asyncio.CancelledError as cancellation:
                is_giving_up = self.use.setback is not None
                if is_giving_up:
                    self._note_cancelled_again()
                elif insist and attempt.is_live and not put_off:
                    self._put_off = attempt.wakeups.put_off(self.use.key, turn, cancellation, attempt.took)
                if not (insist and attempt.is_live) or (self._leaving() and not is_giving_up):
                    raise
                put_off = None if is_giving_up else cancellation
                cancelling = min(cancelling, self._runner.cancelling() - 1)
                # AnyIO cancels again on every iteration of the loop. Asking anew each time, the turn would never come.
                shielded = shielded or attempt.turns.wait(turn)
        self._turn = None
        attempt.turns.drop(turn)
        attempt.pace.note_handed(self.use.key)
        if put_off:
            attempt.loop.call_soon(cancel_again, self._runner, cancelling, put_off)

    def _leaving(self) -> Leaving | None:
        """The race being left, if any. Its own count even once closed: a branch's tasks may be cancelled late."""
        own = self._race.with_outer() if self._race and self._race.attempt is self.attempt else ()
        return next((race.leaving for race in (*own, *self.attempt.parking.races) if race.leaving is not None), None)


def cancel_again(task: "asyncio.Task[Any]", before: int, cancellation: asyncio.CancelledError) -> None:
    """Pass on a cancellation that was put off. `before` is what `task.cancelling()` was without it."""
    if not task.done() and task.cancelling() > max(before, 0):  # else the timeout's block has been left
        task.uncancel()
        task.cancel(*cancellation.args[:1])  # AnyIO knows its own cancellations by their message
