"""Steps: an effect whose result is committed before the node goes on."""

import asyncio
import hashlib
import inspect
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ilmek.errors import GraphError, LeaseLostError, LimitError, SerializationError, StorageError
from ilmek.runtime.attempt import Attempt, current_step
from ilmek.runtime.replay import Use
from ilmek.runtime.tasks import in_thread
from ilmek.runtime.tracing import NO_SPAN, span
from ilmek.state import Codec, encode_by_own_type
from ilmek.storage import journal as kinds
from ilmek.storage.commits import retrying
from ilmek.storage.rows import EntryRow


def idempotency_key() -> str:
    """Inside a step's function, a UUID to give a provider that takes one.

    It is the same on every attempt at this step, and different for any other step, loop visit, fork or thread.
    """
    if (current := current_step.get()) is None:
        raise GraphError("idempotency_key() was called outside a step; call it inside the function given to ctx.step")
    attempt, use = current
    ledger = attempt.shared.ledger
    # Part of the stored format: a step in flight across a deploy must keep its key.
    parts = (ledger.row.thread_id, ledger.row.uid, ledger.timeline.head.scope, attempt.site.path, use.key)
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


class StepSlot:
    """A step's place in the journal, for a backend that commits the entry together with the effect."""

    def __init__(self, step: "Step") -> None:
        shared = step.attempt.shared
        self._step = step
        self.thread_id = shared.ledger.row.thread_id
        self.uid = shared.ledger.row.uid
        self.lease = shared.lease.token
        self.scope = shared.ledger.timeline.head.scope
        self.seq = shared.ledger.next_seq()

    def entry(self, result: object) -> EntryRow:
        step = self._step
        kind, text, _ = step.encode(result)
        now = step.attempt.shared.ledger.now()
        return EntryRow(self.scope, self.seq, step.attempt.site.path, step.use.key, kind, text, now)


Perform = Callable[[StepSlot], Awaitable[EntryRow]]


class Step:
    __slots__ = ("_codec", "_where", "attempt", "use")

    def __init__(self, attempt: Attempt, use: Use, codec: Codec) -> None:
        self.attempt = attempt
        self.use = use
        self._codec = codec
        self._where = f'the result of step "{use.key}" in node "{attempt.site.node.name}"'

    async def run(self, effect: Callable[..., Awaitable[tuple[str, Any]]], *args: Any) -> Any:
        attempt, use, tracer = self.attempt, self.use, self.attempt.shared.tracer
        await attempt.admit(use)
        name = use.key.rpartition("#")[0]
        with span(tracer, f"step {name}", key=use.key, replayed=use.entry is not None) if tracer else NO_SPAN:
            if use.entry is None:
                attempt.begin_effect(use)
                try:
                    await attempt.prepare_effect()
                    kind, value = await effect(*args)
                except Exception as error:
                    attempt.replay.fail(use, error)
                    raise
                finally:
                    attempt.end_effect(use)
            elif use.entry.kind == kinds.FAILURE:
                raise attempt.replay.fail_again(use, use.entry)
            else:
                kind, value = self._decode(use.entry)
            if kind == kinds.UNTYPED:
                raise SerializationError(
                    f"{self._where} is not plain JSON, and nothing says its type. It is recorded: "
                    "add returns=<its type> to the step and call recover, which does not repeat the effect"
                )
            return value

    async def call(self, fn: Callable[..., Any], args: Sequence[Any]) -> tuple[str, Any]:
        token = current_step.set((self.attempt, self.use))
        try:
            result = fn(*args) if inspect.iscoroutinefunction(fn) else await in_thread(fn, args, self._record_late)
            while inspect.isawaitable(result):
                result = await result
        finally:
            current_step.reset(token)
        outcome = self._record(result)
        await self.attempt.shared.lease.flush()
        return outcome

    def _record(self, result: object) -> tuple[str, Any]:
        try:
            kind, text, value = self.encode(result)
        except (SerializationError, LimitError) as error:
            raise type(error)(
                f"{error}. The step's effect has happened and is not recorded, so trying again repeats it"
            ) from error.__cause__
        self.attempt.shared.ledger.record(self.attempt.site.path, self.use.key, kind, text)
        return kind, value

    def _record_late(self, result: object) -> None:
        self._record(result)
        self.attempt.shared.lease.flush_soon()

    async def call_through(self, perform: Perform) -> tuple[str, Any]:
        shared = self.attempt.shared
        store = shared.ledger.store
        assert store is not None
        token = current_step.set((self.attempt, self.use))
        try:
            entry = await retrying(store, perform, StepSlot(self))
        except (LeaseLostError, StorageError) as error:  # it may have committed, so the node must not decide on this
            shared.lease.lose(error)
            raise asyncio.CancelledError from error
        finally:
            current_step.reset(token)
        shared.ledger.journal.apply(entry)
        return self._decode(entry)

    def encode(self, result: object) -> tuple[str, str, Any]:
        try:
            return kinds.STEP, *self._codec.encode(result, self._where)
        except SerializationError:
            if self._codec.typed or (text := encode_by_own_type(result)) is None:
                raise
            return kinds.UNTYPED, text, None

    def _decode(self, entry: EntryRow) -> tuple[str, Any]:
        if entry.kind == kinds.UNTYPED and not self._codec.typed:
            return kinds.UNTYPED, None
        try:
            return kinds.STEP, self._codec.decode(entry.value, self._where)
        except SerializationError as error:
            raise SerializationError(
                f"{error}. It was recorded earlier: declare a type that reads it, and call recover"
            ) from error.__cause__
