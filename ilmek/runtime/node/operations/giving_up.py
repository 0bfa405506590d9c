"""An operation that its node cancels, or that a failing saga drops: noting that, and awaiting it again on replay."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from contextvars import Context
from typing import Any, ClassVar, NoReturn

from ilmek.aio import resolve_future
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.failures.records import load_failure
from ilmek.runtime.node.operations.ordering import Ordered
from ilmek.runtime.node.replay.keys import KeyUse, Setback
from ilmek.runtime.node.replay.turns import GRACE
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import LAST, Entry, Rank

AFTER_ALL: Rank = (LAST, LAST)


class Abandonable(Ordered):
    """The base class of `Operation` that deals with its cancellation."""

    has_effect: ClassVar[bool] = False  # the task does not halt while one of these is being performed
    _cancelled_at = 0  # the `seq` at which the node cancelled work that it then had to wait for
    _is_timed: bool | None = None  # it was given up by the clock, and not in answer to an outcome
    _struck: tuple[bool, float] | None = None  # that, and the time, as of when a cancellation reached its work

    @property
    def is_dropped(self) -> bool:
        """Whether a saga around it is failing."""
        return any(block.is_closing for block in self._blocks)

    async def rest(self, seconds: float | None) -> None:
        """Wait in a way that a failing saga can cut short."""
        if self.is_dropped:
            self.use.is_dropped = True
            raise asyncio.CancelledError
        await wait_on(self.attempt, self.use, seconds)

    @types.coroutine
    def watched(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Await the work, and note why it is cancelled. That can no longer be told once it has cleaned up."""
        cancelling, thrown = self._runner.cancelling(), None
        while True:
            try:
                future = work.send(None) if thrown is None else work.throw(thrown)
            except StopIteration as end:
                self._struck = None
                return end.value
            except Exception:
                self._struck = None
                raise
            try:
                thrown = None
                yield future
            except BaseException as error:
                thrown = error
            if isinstance(thrown, asyncio.CancelledError) and self._runner.cancelling() > cancelling + 1:
                self._note_cancelled_again()
            elif isinstance(thrown, asyncio.CancelledError):  # if by a timeout within the work, a later one replaces it
                self._struck = not self.attempt.turns.is_prompted, self.attempt.pace.now()

    def _give_up(self, cancellation: asyncio.CancelledError) -> bool:
        """Note a cancellation as this operation's outcome, if it is the node's own doing."""
        attempt, use = self.attempt, self.use
        if not attempt.is_live or attempt.cancelled_wait or not (use.is_dropped or self._runner.cancelling()):
            return False
        entry = attempt.keys.entries.get(use.key)
        if entry is not None and entry.details.get("dropped") and self._failed_saga():
            use.setback = self._give_up_setback(cancellation, entry.rank[0])
        else:
            use.setback = self.note_give_up(cancellation)
        if use.is_dropped:
            use.setback.details["dropped"] = True
        if self._cancelled_at:
            use.setback.details["cancelled"] = self._cancelled_at
        self._is_alone = False
        self.finish(use.setback.rank)
        return True

    def note_give_up(self, cancellation: asyncio.CancelledError) -> Setback:
        attempt = self.attempt
        setback = self._give_up_setback(cancellation, attempt.run.draft.next_seq())
        setback.details["took"] = attempt.took
        if self._is_timed is None:
            self._is_timed, at = self._struck or (not attempt.turns.is_prompted, None)
            if self._is_timed:
                attempt.pace.note_fired(self.use.key, at)
        if self._is_timed:
            setback.details["timed"] = True
        attempt.setbacks.add(self.use, setback)
        return setback

    async def give_up_after(self, cancellation: asyncio.CancelledError, job: "asyncio.Task[Any]") -> None:
        """Wait for a cancelled sync function, unless it lost a race. Other branches go on, so note it first."""
        if self._leaving() and self.attempt.is_live:
            return
        if self._give_up(cancellation) and self._turn is not None:
            assert self.use.setback is not None
            self._cancelled_at = self.use.setback.details["cancelled"] = self.use.setback.rank
            self.attempt.turns.drop(self._turn)
        while not job.done():
            try:
                await asyncio.wait([job])
            except asyncio.CancelledError:
                self._note_cancelled_again()
        self.use.setback = None  # so that `_live` notes the give-up again, ranked at the function's end

    def _give_up_setback(self, cancellation: asyncio.CancelledError, rank: int) -> Setback:
        kind = kinds.ABANDONED if self.has_effect else kinds.WITHDRAWN
        setback = Setback(kind, cancellation, rank, max(self.attempt.turns.settled_uses, self.use.index + 1))
        if leaving := self._leaving():
            setback.is_deliberate, setback.error = True, leaving.error or cancellation
        return setback

    async def _replay_give_up(self, entry: Entry) -> NoReturn:
        attempt, use, took = self.attempt, self.use, entry.details.get("took", 0.0)
        if attempt.keys.keeps_its_place(use.key):  # else it may never be cancelled, and must not hold up others
            self._take_turn((entry.details.get("cancelled", entry.rank[0]), LAST))
        try:
            await expect_cancellation(attempt, use, took)
        except asyncio.CancelledError as cancellation:
            if attempt.is_live:
                if entry.details.get("timed"):
                    attempt.pace.note_fired(use.key)
                use.setback = self._give_up_setback(cancellation, entry.rank[0])
                use.setback.details = entry.details
                # A failure before it was forgotten, so it has come at another place among the outcomes.
                has_moved = not attempt.keys.keeps_its_place(use.key)
                if has_moved:
                    use.setback.details = {**entry.details, "took": attempt.took}
                    use.setback.details.pop("cancelled", None)
                if has_moved or entry.details.get("cancelled") == use.setback.rank:  # or its function ran on
                    use.setback.rank = attempt.run.draft.next_seq()
                    attempt.setbacks.add(use, use.setback)
                self.finish(use.setback.rank)
                await self._wait_turn(insist=True)
            raise
        raise attempt.keys.violate(
            f'gave up "{use.key}" within {took:g} seconds on an earlier pass, and its replay did not within '
            f"{took + GRACE:g}. Keep the timeout or the race until such threads finish"
            + ("; or settle it with set_step or forget_step" if use.step else ""),
            use,
        )

    def _failed_saga(self) -> Entry | None:
        return next((block.failed for block in self._blocks if block.failed is not None), None)

    def _check_still_in_saga(self) -> None:
        """A saga is known by its number, so one that was removed or renumbered would go forward after its undos."""
        for failed in self.attempt.failed_sagas:
            if failed.details.get("first") == self.use.key and all(each.failed != failed for each in self._blocks):
                raise self.attempt.keys.violate(
                    f'made "{self.use.key}" in a saga that failed, and now makes it outside that saga, where it could '
                    "go forward after the undos. Keep the node's sagas, and their order, until such threads finish"
                )

    async def _check_sagas(self) -> None:
        """Nothing goes forward in a saga that is failing, or that failed on an earlier pass."""
        failed = self._failed_saga()
        if failed is not None and not self.is_dropped:
            if "took" in failed.details:  # the node cancelled the block, and should do so again
                await expect_cancellation(self.attempt, self.use, failed.details["took"])
            else:
                self._take_turn(AFTER_ALL)
                assert self._turn is not None
                self.use.waiter = self.attempt.turns.wait(self._turn)
                try:
                    await self.use.waiter
                finally:
                    self.use.waiter = None
        if self.is_dropped:
            self.use.is_dropped = True
            await asyncio.sleep(0)
            raise asyncio.CancelledError
        if failed is not None:
            raise load_failure(failed.value)


async def wait_on(attempt: Attempt, use: KeyUse, seconds: float | None) -> None:
    """Wait until `use.waiter` is resolved or cancelled, or the time has passed."""
    waiter = use.waiter = attempt.loop.create_future()
    timer = None if seconds is None else attempt.loop.call_later(seconds, resolve_future, waiter, context=Context())
    try:
        await waiter
    finally:
        use.waiter = None
        if timer is not None:
            timer.cancel()


async def expect_cancellation(attempt: Attempt, use: KeyUse, took: float) -> None:
    """Wait for the node to cancel this task, as it did `took` seconds into an earlier pass. Returns if it does not."""
    attempt.expecting += 1
    try:
        await wait_on(attempt, use, took + GRACE)
    finally:
        attempt.expecting -= 1
        attempt.turns.stir()
