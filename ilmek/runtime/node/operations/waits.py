"""Pauses and timers: operations whose outcome a person or the clock supplies."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic_core import from_json

from ilmek.aio import Wrapped
from ilmek.errors import ArgumentError, InterruptTimeout
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.dry_passes import dry_pass
from ilmek.runtime.node.failures.summaries import message_of
from ilmek.runtime.node.operations.operation import Operation, Waiting
from ilmek.runtime.node.operations.ordering import cancel_again
from ilmek.runtime.node.replay.deploys import Deploys
from ilmek.runtime.node.replay.helpers import helpers_of
from ilmek.runtime.node.replay.keys import never_awaited
from ilmek.runtime.node.signed import Signed
from ilmek.runtime.scope.scopes import Halt, TaskScope
from ilmek.state import Codec
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.waits import Wait
from ilmek.storage.listings import to_datetime
from ilmek.storage.people.actors import checked_names


def new_wait(task: TaskScope, key: str, index: int, delay: int | None) -> Wait:
    """A pause gets its token and its place in the inbox when it is stored."""
    graph, now = task.superstep.graph, task.run.draft.now()
    pause_id = "/".join((*graph.ns, f"{task.name}:{key}"))
    return Wait(
        pause_id, task.node.name, key, [*graph.order, task.index, index], now, None if delay is None else now + delay
    )


class _WaitOperation(Operation):
    opens: ClassVar[str]  # the kind of entry that it has until it ends

    def __init__(self, attempt: Attempt, key: str, delay: int | None) -> None:
        super().__init__(attempt, key)
        self._delay = delay
        self._address = (attempt.task.path, self.use.key)

    def is_finished(self, entry: Entry) -> bool:
        return entry.kind != self.opens

    async def perform(self) -> Waiting | None:
        if self.use.entry is not None:
            return Waiting(Halt(eager=self._stored().eager))
        if self.attempt.run.dry is not None and self.attempt.deploys.may_guess():
            return None
        return self._open(self._new_wait())

    def _stored(self) -> Wait:
        return self.attempt.run.draft.journal.asked[self._address]

    def _new_wait(self) -> Wait:
        return new_wait(self.attempt.task, self.use.key, self.use.index, self._delay)

    def _open(self, wait: Wait) -> Waiting:
        return Waiting(Halt(waits={self._address: (self.opens, wait)}, eager=wait.eager))


class Sleep(_WaitOperation):
    what, entry_kinds, opens = "a sleep", kinds.TIMER_KINDS, kinds.TIMER

    def replay(self, entry: Entry) -> None:
        return None


class Asking(NamedTuple):
    payload: Any  # in its JSON form
    codec: Codec | None
    schema: dict[str, Any] | None
    eager: bool
    assignees: Sequence[str] = ()
    exclude: Sequence[str] = ()
    signed: bool = False

    def applied_to(self, wait: Wait) -> Wait:
        """The wait, with what decides which answers it takes."""
        return wait._replace(
            answer_schema=self.schema, assignees=self.assignees, exclude=self.exclude, signed=self.signed
        )


def checked_people(assignees: object, exclude: object) -> tuple[Sequence[str], Sequence[str]]:
    named = () if assignees is None else checked_names(assignees, "assignees")
    if assignees is not None and not named:
        raise ArgumentError("assignees is empty, so nobody could answer; pass None to let anyone")
    if exclude is None or (isinstance(exclude, list | tuple | set) and None in exclude):
        raise ArgumentError(
            "exclude has None in place of a name, and would keep nobody out; "
            "for ctx.started_by, pass by= to the call that creates the thread"
        )
    return named, checked_names(exclude, "exclude") if exclude != () else ()


class Pause(_WaitOperation):
    what, entry_kinds, opens = "a pause", kinds.PAUSE_KINDS, kinds.PAUSE
    is_branch = False  # it is a race's branch, so the race calls `acknowledge` when the node takes the answer

    def __init__(self, attempt: Attempt, key: str, delay: int | None, asking: Asking) -> None:
        super().__init__(attempt, key, delay)
        self._asking = asking
        is_branch = self.use.creator is not attempt.body
        self._asker = helpers_of(attempt.task.node.fn).complete(self.find_asker(), is_branch=is_branch)
        if attempt.run.dry is not None:
            attempt.deploys.payloads[self.use.key] = asking.payload
            if self.use.entry is not None and self.use.entry.kind == kinds.PAUSE:
                attempt.deploys.changed_question(self.use, asking.payload, self._asker)

    async def check_recorded(self, entry: Entry) -> Waiting | None:
        attempt, use = self.attempt, self.use
        if entry.kind != kinds.ANSWER:
            return None
        if (changed := attempt.deploys.changed_question(use, self._asking.payload, self._asker)) is None:
            return None
        if not changed.followers:
            self._warn('pause "%s" asks another question since it was shown, so its answer is withdrawn')
            return self._open(
                self._new_wait()._replace(rejected="the question changed after the last answer was given")
            )
        if attempt.run.dry is None:
            found = await self._dry_pass()
            if problem := found.judge_question(changed):
                raise attempt.keys.violate(problem, use)
            self._warn('pause "%s" was reworded after its answer was acted on, and keeps that answer')
        return None

    async def _dry_pass(self) -> Deploys:
        """The answer was acted on, so a timeout that fires meanwhile is put off until the node has had it again."""
        attempt, found, put_off, cancelling = self.attempt, None, None, self._runner.cancelling()
        with attempt.turns.held():
            while found is None:
                try:
                    found = await dry_pass(attempt, lambda found: self.use.key in found.changed)
                except asyncio.CancelledError as cancellation:
                    if not attempt.is_live:
                        raise
                    put_off, cancelling = cancellation, min(cancelling, self._runner.cancelling() - 1)
        if put_off:
            attempt.loop.call_soon(cancel_again, self._runner, cancelling, put_off)
        return found

    def replay(self, entry: Entry) -> Any:
        if entry.kind == kinds.TIMEOUT:
            raise InterruptTimeout(
                f'nobody answered "{self._stored().id}" in time; catch InterruptTimeout to go on without'
            )
        asking = self._asking
        if asking.signed and "by" not in entry.details:  # it was asked by code that did not want to know
            return self._reopen(entry, "the answer must say who gives it")
        try:
            answer = asking.codec.decode(entry.value, "the answer") if asking.codec else from_json(entry.value)
        except Exception as error:  # whatever a validator raises, a bad answer must not leave the thread stuck
            return self._reopen(entry, message_of(error))
        if not self.is_branch:
            self.acknowledge()
        return Signed(answer, entry.details["by"], to_datetime(entry.at)) if asking.signed else answer

    def _reopen(self, answer: Entry, why: str) -> Waiting:
        wait = self._asking.applied_to(self._stored())
        return self._open(wait._replace(rejected=why, rejected_request=answer.details.get("request")))

    def acknowledge(self) -> None:
        """Record that the node took an eager answer which came during this run; its sender polls for that."""
        run = self.attempt.run
        if self._address in run.draft.news and self._stored().eager:
            run.draft.record(*self._address, kinds.HEARD)
            run.writer.flush_soon()

    def withdraw_answer(self) -> None:
        """The node is leaving its race without having taken this branch's answer."""
        self.note_give_up(asyncio.CancelledError())

    def _new_wait(self) -> Wait:
        asking, wait = self._asking, super()._new_wait()
        return asking.applied_to(wait._replace(payload=asking.payload, eager=asking.eager, code=self._asker.digest))

    def _warn(self, message: str) -> None:
        self.attempt.run.log(logging.WARNING, message, self.use.key, node=self.attempt.task.node.name)


class Question(Wrapped[Any]):
    """What `ctx.interrupt` gives. A plain coroutine is true, so `if ctx.interrupt(...)` would approve."""

    def __init__(self, pause: Pause) -> None:
        super().__init__(pause.awaitable())
        self.pause = pause

    def __bool__(self) -> bool:
        self.close()
        raise never_awaited(self.pause.attempt.task, self.pause.use)
