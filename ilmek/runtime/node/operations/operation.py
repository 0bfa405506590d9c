"""The life cycle that every durable operation shares. A kind of operation fills in how it replays and performs.

An operation gets its numbered key when it is made. Once it is awaited, its recorded outcome is replayed, or it is
performed, or it is parked until its outcome comes from outside. The node then gets the outcome in its turn (see
`replay/turns.py`). At any point the node may give it up by cancelling it, and that is recorded as an outcome too.
"""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, NoReturn

from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.blocks import current_block
from ilmek.runtime.node.dry_passes import judge_by_dry_pass
from ilmek.runtime.node.failures.records import load_failure
from ilmek.runtime.node.operations.giving_up import expect_cancellation, wait_on
from ilmek.runtime.node.operations.stopping import Stoppable
from ilmek.runtime.node.replay.code import Asker, find_asker
from ilmek.runtime.node.replay.deploys import Deploys, Suspect
from ilmek.runtime.node.replay.keys import Setback
from ilmek.runtime.scope.scopes import Halt
from ilmek.runtime.scope.tracing import NO_SPAN
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import LAST, Entry

_ENDS_ANY = kinds.GIVEN_UP_KINDS | {kinds.FAILURE, kinds.STOPPED}


class Waiting(NamedTuple):
    """An outcome that has yet to come from outside the run."""

    halt: Halt


CUT_SHORT = Waiting(Halt())
"""What `perform` gives when a stop has ended the operation, which then raises `Stopped`."""


class Operation(Stoppable, ABC):
    what: ClassVar[str]  # for messages, as in "a step"
    entry_kinds: ClassVar[frozenset[str]]

    def __init__(self, attempt: Attempt, key: str) -> None:
        self.attempt = attempt
        self.use = attempt.use(key, self.entry_kinds, self.what, self.is_undo)
        self._blocks, self._turn, self._is_alone = (), None, False
        if (block := current_block.get()) and block.attempt is attempt and not self.is_undo:
            self._blocks = list(block.with_outer())
            for each in self._blocks:
                each.first = each.first or self.use.key
        if attempt.failed_sagas:
            self._check_still_in_saga()

    def awaitable(self) -> Coroutine[Any, Any, Any]:
        coroutine = self.use.unawaited = self._live() if self.attempt.run.tracer is None else self._traced()
        return coroutine

    def find_asker(self) -> Asker:
        """The code that is making this operation. Call it from the constructor of a kind that needs it."""
        attempt, creator = self.attempt, self.use.creator
        frame = sys._getframe(3)  # past this method, the constructor, and the method of `ctx`
        root = getattr(creator.get_coro(), "cr_frame", None)
        return find_asker(frame, root, None if creator is attempt.body else attempt.task.node.fn)

    def is_finished(self, entry: Entry) -> bool:
        """Whether the entry holds the outcome, so that nothing is left to perform."""
        return True

    async def check_recorded(self, entry: Entry) -> Waiting | None:
        """Called before `replay`. Return `Waiting` to ignore the recorded outcome and wait anew."""
        return None

    @abstractmethod
    def replay(self, entry: Entry) -> Any:
        """The recorded outcome, or `Waiting`."""

    async def check_fresh(self) -> Entry | Waiting | None:
        """Called before an effect; `None` lets it happen. A dry pass returns an entry to replay, or `Waiting`."""
        return None

    @abstractmethod
    async def perform(self) -> Any:
        """Bring the outcome about and commit it, or give `Waiting`. Call `finish` as the outcome is staged."""

    def accept(self, outcome: Any) -> Any:
        """What the node gets for an outcome, fresh or replayed."""
        return outcome

    def span(self) -> AbstractContextManager[object]:
        return NO_SPAN

    def last_entry(self, entry: Entry) -> Entry:
        """The one that says when this operation finished."""
        return entry

    async def refuse_if_moved(self, suspect: Suspect) -> None:
        attempt, deploys = self.attempt, self.attempt.deploys
        refusal = None

        def judge(found: Deploys) -> None:
            nonlocal refusal
            narrowed = suspect if found is deploys else deploys.without_chance_twins(suspect, found)
            if problem := found.judge_step(narrowed):
                refusal = attempt.keys.violate(problem, self.use)

        if deploys.needs_dry_pass(suspect):
            await judge_by_dry_pass(attempt, lambda found: suspect.key in found.suspects, judge)
        else:
            judge(deploys)
        if refusal is not None:
            raise refusal

    async def _traced(self) -> Any:
        with self.span() if self._may_begin() and not self.attempt.cancelled_wait else NO_SPAN:
            return await self._live()

    def _may_begin(self) -> bool:
        attempt = self.attempt
        return attempt.is_live and not attempt.keys.violation and (not attempt.has_ended or self.is_undo)

    async def _live(self) -> Any:
        attempt, use = self.attempt, self.use
        use.unawaited = None
        if use.timeout_in is not None:
            await expect_cancellation(attempt, use, use.timeout_in)
            attempt.sleeps.go_on(attempt, use)
        use.is_dormant = False
        if not self._may_begin():
            await attempt.refuse()
        if attempt.cancelled_wait:
            await self._stand_still()
        self._enter()
        try:
            try:
                # Only an effect itself writes its entry, so one that had none when it was made still has none.
                recorded = None if self.has_effect and use.entry is None else self._recorded()
                if self._blocks and recorded is None:
                    await self._check_sagas()
                while True:
                    if recorded is not None:
                        outcome = await self._replay(recorded)
                    elif self.has_effect:
                        outcome = await self._perform_effect()
                    else:
                        outcome = CUT_SHORT if self.meets_stop() else await self.perform()
                    if type(outcome) is not Waiting:
                        return self.accept(outcome)
                    await (self._wait_despite_stop(outcome) if attempt.run.stop.is_asked else self._park(outcome.halt))
                    recorded = self._recorded()
            except asyncio.CancelledError as cancellation:
                if use.setback is None and self._give_up(cancellation):
                    await self._wait_turn(insist=True)
                raise
        except BaseException as error:
            use.raised = None if attempt.is_over else error
            raise
        finally:
            self._leave()
            if attempt.retracing is not None and attempt.retracing.is_repeat:
                entry = attempt.keys.entries.get(use.key)
                attempt.retracing.hand_over(self.last_entry(entry).rank[0] if entry and self._ends(entry) else LAST)

    def _recorded(self) -> Entry | None:
        """The entry that holds the outcome. It is looked up again, since an answer may have come meanwhile."""
        entry = self.attempt.keys.entries.get(self.use.key)
        if entry is not None and (entry.kind not in self.entry_kinds or entry.details.get("dropped")):
            entry = entry if entry.kind == kinds.STOPPED else None
        self.use.entry = entry
        return entry if entry is not None and self._ends(entry) else None

    def _ends(self, entry: Entry) -> bool:
        return entry.kind in _ENDS_ANY or self.is_finished(entry)

    # Replaying

    async def _replay(self, entry: Entry) -> Any:
        attempt, use = self.attempt, self.use
        if entry.kind in kinds.GIVEN_UP_KINDS:
            await self._replay_give_up(entry)
        if not self._is_alone or attempt.turns.is_early is not None:
            self._take_turn(self.last_entry(entry).rank)
            await self._wait_turn(insist=True)
        if entry.kind == kinds.STOPPED:
            raise self._stopped(entry)
        if waiting := await self.check_recorded(entry):
            return waiting
        if entry.kind == kinds.FAILURE:
            error = load_failure(entry.value)
            use.setback = Setback(kinds.FAILURE, error, entry.rank[0], len(attempt.keys.uses))
            raise error
        return self.replay(entry)

    # Performing

    async def _perform_effect(self) -> Any:
        attempt, use, run = self.attempt, self.use, self.attempt.run
        attempt.in_flight[use.index] = self._runner
        failure = None
        try:
            if not self._is_alone:
                await attempt.turns.settle()
            stand_in = await self.check_fresh() if attempt.is_replay or run.dry else None
            if stand_in is None:
                if attempt.keys.violation:
                    await attempt.refuse()
                # Committed first: after a crash in a fallback, what it stood in for must not be tried again.
                if attempt.setbacks.added > attempt.setbacks.stored or run.draft.news:
                    await attempt.setbacks.commit()
                if run.draft.journal.exempt:
                    attempt.setbacks.warn_of_handler(use.key)
                if not run.lease.is_sure:
                    await run.lease.confirm()
                use.is_performing = not run.stop.is_asked or await self.may_begin_despite_stop()
                if not use.is_performing:
                    outcome: Any = CUT_SHORT
                else:
                    outcome = await (self.perform() if self._is_alone else self.watched(self.perform()))
        except Exception as error:
            if error is attempt.keys.violation:
                raise
            self.note_failed_attempt()
            failure, rank = error, run.draft.next_seq()
            self.finish(rank)
        finally:
            attempt.end_effect(use)
            if run.stop.cut_off is not None and (use.is_performing or failure is not None):
                run.stop.cut_off.note_fresh_result(attempt.task.path)
        if failure is not None:
            await self._wait_turn()
            attempt.setbacks.add(use, Setback(kinds.FAILURE, failure, rank, len(attempt.keys.uses)))
            raise failure
        if stand_in is not None:
            return await self._replay(stand_in) if isinstance(stand_in, Entry) else stand_in
        if self._turn is not None:
            if self._is_alone and attempt.branches.are_done() and attempt.turns.skip_if_alone(self._turn):
                self._turn = None
            else:
                await self._wait_turn()
        return outcome

    # Waiting

    async def _park(self, halt: Halt) -> None:
        """Returns if the wait ends while the attempt lives."""
        attempt, use = self.attempt, self.use
        if not attempt.is_live:
            await attempt.refuse()
        if halt.is_outdated(attempt.run.draft.news):
            return
        use.halt = halt
        attempt.parking.add(use)
        if self._is_alone and attempt.branches.are_done():
            attempt.wake()
        else:
            attempt.turns.stir()
        self._is_alone = False
        try:
            await self.rest(None)
        except asyncio.CancelledError:
            is_by_hand = use.key in attempt.parking.parked and not (use.step or self._blocks or self._leaving())
            if attempt.is_live and is_by_hand:
                attempt.halt_for(use)
            elif attempt.is_live and not attempt.cancelled_wait:
                attempt.parking.remove(use)
            raise

    async def _wait_despite_stop(self, outcome: Waiting) -> None:
        """Only a backoff may, such as an undo's. An effect begun before the stop is performed again, to meet it."""
        if outcome is CUT_SHORT or not self.has_effect:
            await self._record_stop()
        elif self._has_met_stop:
            await self._park(outcome.halt)

    async def _stand_still(self) -> NoReturn:
        """Wait to be cancelled, since the attempt is about to halt."""
        self.attempt.turns.stir()
        await wait_on(self.attempt, self.use, None)
        raise asyncio.CancelledError
