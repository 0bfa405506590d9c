"""Taking signals from the mailbox.

Straight-line code takes a signal with its entry, in one write. Elsewhere the node may move on without it, so the entry
first only holds the signal (see `thread/mail/arrivals.py`), which is taken as the node is given it.
"""

import asyncio
import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.aio import Wrapped
from ilmek.arguments import checked_name
from ilmek.errors import InterruptTimeout, LimitError, SerializationError
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.failures.summaries import message_of
from ilmek.runtime.node.operations.mail.reads import losing_lease_on_error
from ilmek.runtime.node.operations.operation import Operation, Waiting
from ilmek.runtime.node.operations.ordering import cancel_again
from ilmek.runtime.node.operations.waits import new_wait
from ilmek.runtime.node.replay.keys import never_awaited
from ilmek.runtime.scope.scopes import Halt
from ilmek.runtime.thread.mail.arrivals import held_keys, mail_of, sent_by
from ilmek.state import MAX_BYTES, codec_for
from ilmek.storage.commits import required
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.waits import Wait
from ilmek.storage.mail.extensions import Mailboxes, SignalRow
from ilmek.storage.mail.signals import MAX_SIGNALS

_MISFIT = object()
_LONGEST_REASON = 1_000


class Taking(Operation):
    written_as: str
    is_branch = False  # it is a race's branch, so the race calls `acknowledge` when the node takes its outcome

    def __init__(self, attempt: Attempt, name: str, value_type: object) -> None:
        self._name = checked_name(name, "a signal's name")
        assert attempt.run.options.checkpointer is not None
        required(attempt.run.options.checkpointer, Mailboxes, self.written_as)
        self._where = f'signal "{self._name}" in node "{attempt.task.node.name}"'
        is_typed = value_type is not None and value_type is not Any
        self._codec = codec_for(value_type, f"the value_type of {self._where}") if is_typed else None
        super().__init__(attempt, f"signal:{self._name}")
        self._draft = attempt.run.draft
        self._address = (attempt.task.path, self.use.key)

    def acknowledge(self) -> None:
        """Take the signals that the entry holds. Like an answer, that is committed before any step that follows."""
        draft, run = self._draft, self.attempt.run
        if run.dry is None and (keys := draft.journal.held.get(self._address)):
            self._take(keys)
            draft.news[self._address] = draft.record(*self._address, kinds.HEARD).seq
            run.writer.flush_soon()

    def withdraw_answer(self) -> None:
        """The node is leaving its race without having taken this branch's outcome."""
        self.note_give_up(asyncio.CancelledError())

    def _decode(self, text: str) -> Any:
        return self._codec.decode(text, f"the value of {self._where}") if self._codec else from_json(text)

    def _take(self, keys: Sequence[str]) -> None:
        mail = mail_of(self._draft)
        mail.taken += len(keys)
        if keys:
            self._draft.attachments.append(mail.box.taking(self._name, keys))

    def _fits(self, row: SignalRow) -> bool:
        """One that does not is set aside."""
        try:
            self._decode(row.value)
        except Exception as error:  # whatever a validator raises, a bad value must not leave the thread stuck
            self._set_aside(row.key, error)
            return False
        return True

    def _set_aside(self, key: str, error: Exception) -> None:
        """The reason may quote the value, so it is not logged."""
        draft, attempt = self._draft, self.attempt
        reason = message_of(error)[:_LONGEST_REASON]
        draft.attachments.append(mail_of(draft).box.setting_aside(self._name, key, reason))
        draft.record(*self._address, kinds.HEARD)  # a write needs at least one row
        message = 'a signal "%s" does not fit its value_type, and is set aside; `ilmek show` says why'
        attempt.run.log(logging.WARNING, message, self._name, node=attempt.task.node.name)

    async def _read(self, count: int) -> list[SignalRow]:
        """Up to this many of the oldest signals that no other entry holds."""
        draft = self._draft
        self.attempt.setbacks.record()  # a race that the node has left holds nothing any more
        with losing_lease_on_error(self.attempt):
            await mail_of(draft).box.read({self._name: count}, held_keys(draft.journal))
        return list(islice(mail_of(draft).box.free(self._name, held_keys(draft.journal)), count))

    async def _commit(self, kind: str, value: str, rows: Sequence[SignalRow]) -> Entry:
        """Record the outcome. A timeout that comes during the write is put off, or it would lose the signals."""
        attempt, draft, cancelling = self.attempt, self._draft, self._runner.cancelling()
        self._is_alone = self._is_alone and attempt.branches.are_done()
        keys, details = [row.key for row in rows], sent_by(rows)
        if self._is_alone:
            self._take(keys)
        elif keys:
            details["held"] = keys
        entry = draft.record(*self._address, kind, value, details)
        try:
            await attempt.run.writer.flush()
        except asyncio.CancelledError as cancellation:
            if not (attempt.is_live and self._is_alone):
                raise
            draft.news[self._address] = entry.seq
            attempt.loop.call_soon(cancel_again, self._runner, cancelling, cancellation)
        return entry

    def _no_longer_fits(self, error: Exception) -> SerializationError:
        return SerializationError(
            f"{message_of(error)}. It was taken earlier: declare a value_type that reads it, and call recover"
        )


class Receive(Taking):
    what, entry_kinds, written_as = "a receive", kinds.RECEIVE_KINDS, "ctx.receive"

    def __init__(self, attempt: Attempt, name: str, value_type: object, delay: int | None) -> None:
        super().__init__(attempt, name, value_type)
        self._delay = delay

    def is_finished(self, entry: Entry) -> bool:
        return entry.kind != kinds.RECEIVING

    async def perform(self) -> Any:
        attempt = self.attempt
        if self.use.entry is not None:
            return Waiting(Halt(eager=True))
        if attempt.run.dry is not None:
            return None if attempt.deploys.may_guess() else Waiting(Halt())
        wait = new_wait(attempt.task, self.use.key, self.use.index, self._delay)._replace(signal=self._name, eager=True)
        entry = await (self._take_oldest(wait) if self._is_alone else self._open(wait))
        return Waiting(Halt(eager=True)) if entry is None else await self._replay(entry)

    async def _take_oldest(self, wait: Wait) -> Entry | None:
        with self.attempt.turns.held():
            while rows := await self._read(1):
                if self._fits(rows[0]):
                    return await self._commit(kinds.SIGNAL, rows[0].value, rows)
        self._draft.record(*self._address, kinds.RECEIVING, wait.dump())
        return None

    async def _open(self, wait: Wait) -> Entry | None:
        """Store the wait and look for mail. A signal that is there goes ahead of later outcomes that are in line."""
        attempt, draft, new_waits = self.attempt, self._draft, mail_of(self._draft).new_waits
        attempt.setbacks.record()
        opened = draft.record(*self._address, kinds.RECEIVING, wait.dump())
        new_waits[self._address] = attempt.turns.next_rank or opened.seq
        try:
            with attempt.turns.held():
                await attempt.run.writer.exchange()
                if draft.journal.mail_waits.get(self._address):  # else another branch has done this for all
                    attempt.run.listener.end_waits()
        finally:
            del new_waits[self._address]
        return self._recorded()

    async def _replay(self, entry: Entry) -> Any:
        while (outcome := await super()._replay(entry)) is _MISFIT:
            if (following := await self._open(self._draft.journal.asked[self._address])) is None:
                return Waiting(Halt(eager=True))
            entry = following
        return outcome

    def replay(self, entry: Entry) -> Any:
        if entry.kind == kinds.TIMEOUT:
            raise InterruptTimeout(f"no {self._where} came in time; catch InterruptTimeout to go on without")
        try:
            value = self._decode(entry.value)
        except Exception as error:
            if self._address not in self._draft.journal.held:
                raise self._no_longer_fits(error) from error
            if self.attempt.run.dry is not None:
                return Waiting(Halt())
            self._set_aside(self._draft.journal.held[self._address][0], error)
            return _MISFIT
        if not self.is_branch:
            self.acknowledge()
        return value


class Drain(Taking):
    what, entry_kinds, written_as, is_wait = "a drain", kinds.DRAIN_KINDS, "ctx.drain", False

    async def perform(self) -> Any:
        attempt = self.attempt
        if attempt.run.dry is not None:
            return [] if attempt.deploys.may_guess() else Waiting(Halt())
        with attempt.turns.held():
            rows = [row for row in await self._read(2 * MAX_SIGNALS) if self._fits(row)]
            if sum(len(row.value.encode()) + 1 for row in rows) >= MAX_BYTES:
                raise LimitError(
                    f"a drain of {self._where} is past the size limit of 64 MiB ({MAX_BYTES:,} bytes) for one value, "
                    "and took nothing; use ctx.receive for such signals"
                )
            text = f"[{','.join(row.value for row in rows)}]"
            entry = await self._commit(kinds.DRAINED, text, rows)
        return await self._replay(entry)

    def replay(self, entry: Entry) -> list[Any]:
        values: list[Any] = from_json(entry.value)
        try:
            values = [self._decode(to_json(each).decode()) for each in values] if self._codec else values
        except Exception as error:
            raise self._no_longer_fits(error) from error
        if not self.is_branch:
            self.acknowledge()
        return values


class Receipt(Wrapped[Any]):
    """What `ctx.receive` and `ctx.drain` give. A plain coroutine is true, so `if ctx.receive(...)` would go ahead."""

    def __init__(self, operation: Taking) -> None:
        super().__init__(operation.awaitable())
        self.operation = operation

    def __bool__(self) -> bool:
        self.close()
        raise never_awaited(self.operation.attempt.task, self.operation.use)
