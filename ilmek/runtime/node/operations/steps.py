"""Steps: an effect whose result is committed before the node goes on."""

import hashlib
import inspect
import itertools
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ilmek.errors import GraphError, LimitError, SerializationError
from ilmek.graphs.control import Retry
from ilmek.runtime.node.attempt import Attempt, current_step
from ilmek.runtime.node.failures.summaries import carried_by
from ilmek.runtime.node.operations.functions import call_function
from ilmek.runtime.node.operations.operation import Operation, Waiting
from ilmek.runtime.node.operations.retries import with_retries
from ilmek.runtime.node.replay.arguments import Digests, digest_call, name_of
from ilmek.runtime.scope.scopes import Halt, KnownFunction
from ilmek.runtime.scope.tracing import NO_SPAN, span
from ilmek.state import Refusal, Salvaged, result_codec, salvage
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import LAST, Entry

_GUESS = Entry(0, LAST, "", "", kinds.STEP, "null", 0, {})  # stands in for a new step in a dry pass


def idempotency_key() -> str:
    """Inside a step's function, a UUID to give a provider that takes one.

    It is the same on every attempt at this step, and different for any other step, loop visit, fork or thread.
    """
    if (current := current_step.get()) is None:
        raise GraphError("idempotency_key() was called outside a step; call it inside the function given to ctx.step")
    return uuid_of(current[0], current[1].key)


def uuid_of(attempt: Attempt, key: str) -> str:
    draft = attempt.run.draft
    # Part of the stored format: a step in flight across a deploy must keep its key.
    parts = (draft.row.thread_id, draft.row.uid, draft.head.checkpoint.scope, attempt.task.path, key)
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


class Step(Operation):
    what, entry_kinds, has_effect, must_finish = "a step", kinds.STEP_KINDS, True, True
    rolls_back = False  # whether the effect is rolled back if its result cannot be stored, as in a transaction
    written_as = "ctx.step"

    def __init__(
        self,
        attempt: Attempt,
        key: str,
        fn: Callable[..., Any],
        args: Sequence[Any],
        returns: object = None,
        timeout: float | None = None,
        retry: Retry | None = None,
    ) -> None:
        known = attempt.task.superstep.last_function
        if known is None or known.fn is not fn or known.returns is not returns:
            known = attempt.task.superstep.last_function = self._look_into(attempt, key, fn, returns)
        if retry is not None and not isinstance(retry, Retry):
            node = attempt.task.node.name
            raise GraphError(f'{self.what} in node "{node}" has retry={retry!r}; pass Retry(attempts=...)')
        super().__init__(attempt, key)
        self._fn, self._args = fn, args
        self._timeout, self._retry = timeout, retry
        self._codec, self._is_async = known.codec, known.is_async
        self._asker = self.find_asker()
        use = self.use
        use.step = f"{digest_call(fn, args, known.name)}.{self._asker.digest}"
        if use.entry is not None:
            self._leave_handlers_record()
            if use.entry is not None:
                attempt.deploys.note_recorded(use, use.entry)
        if attempt.run.dry is not None:
            attempt.run.dry.codecs[attempt.task.path, use.key] = self._codec

    def _look_into(self, attempt: Attempt, key: str, fn: Callable[..., Any], returns: object) -> KnownFunction:
        if not callable(fn):
            if isinstance(fn, Coroutine):
                fn.close()
            raise GraphError(
                f'{self.what} in node "{attempt.task.node.name}" was given a {type(fn).__name__}, not a function; '
                f"write {self.written_as}(key, fn, arg), not {self.written_as}(key, fn(arg))"
            )
        codec = result_codec(fn, returns, f'the result of step "{key}"')
        return KnownFunction(fn, returns, codec, inspect.iscoroutinefunction(fn), name_of(fn))

    @property
    def _where(self) -> str:
        return f'the result of step "{self.use.key}" in node "{self.attempt.task.node.name}"'

    def _leave_handlers_record(self) -> None:
        """Move to a key such as `notify#0.1` if this key holds another call, which an `except` block made.

        That happens when the handler raised again, and the step that had failed has now succeeded.
        """
        keys, use, path = self.attempt.keys, self.use, self.attempt.task.path
        key, exempt = use.key, self.attempt.run.draft.journal.exempt
        for generation in itertools.count(1):
            marks = exempt.get((path, use.key))
            if use.entry is None or not marks or not marks.get("handles"):
                return
            failed = keys.asked.get(marks["after"])
            in_handler = (
                failed is not None and use.handling is not None and id(failed.raised) in carried_by(use.handling)
            )
            if in_handler or Digests.load(use.entry.details.get("call", use.step)).call == Digests.load(use.step).call:
                return
            keys.rename(use, f"{key}.{generation}")

    def span(self) -> AbstractContextManager[object]:
        tracer, key, entry = self.attempt.run.tracer, self.use.key, self.use.entry
        if tracer is None:
            return NO_SPAN
        return span(
            tracer, f"step {key.rpartition('#')[0]}", key=key, replayed=entry is not None and self.is_finished(entry)
        )

    def is_finished(self, entry: Entry) -> bool:
        return entry.kind != kinds.RETRYING

    def replay(self, entry: Entry) -> Any:
        if entry is _GUESS:
            return None
        if entry.kind == kinds.UNTYPED:
            return Salvaged(entry.value)
        try:
            return self._codec.decode(entry.value, self._where)
        except SerializationError as error:
            raise SerializationError(
                f"{error}. It was recorded earlier: declare a type that reads it, and call recover"
            ) from error.__cause__

    async def check_fresh(self) -> Entry | Waiting | None:
        attempt, use = self.attempt, self.use
        suspect = attempt.deploys.suspect(use, self._asker) if attempt.is_replay and use.entry is None else None
        if attempt.run.dry is not None:
            if suspect is None:
                return _GUESS if attempt.deploys.may_guess() else Waiting(Halt())
            attempt.deploys.suspects[use.key] = suspect
            return suspect.twins[0] if self.is_finished(suspect.twins[0]) else Waiting(Halt())
        if suspect is not None:
            await self.refuse_if_moved(suspect)
        return None

    def perform(self) -> Coroutine[Any, Any, Any]:
        run = self.attempt.run
        once = self._attempt_once if run.emitter is None else self._announce_attempt
        if run.metrics is not None:
            once = partial(run.metrics.time_step, run.draft.row.graph, self.attempt.task.node.name, self._fn, once)
        return once() if self._retry is None else with_retries(self, self._retry, once)

    async def _announce_attempt(self) -> Any:
        task, key = self.attempt.task, self.use.key
        task.emit("step_start", key=key)
        try:
            return await self._attempt_once()
        finally:
            task.emit("step_end", key=key)

    async def _attempt_once(self) -> Any:
        attempt, load = self.attempt, self.attempt.run.load
        if load is not None:
            await load.worker_slot.reclaim()
        calling = call_function(self, self._fn, self._is_async, self._args, self._timeout, self._record_late)
        result = await (calling if load is None else load.counted("steps", calling))
        kind, text, value = self._encode_effect(result)
        entry = attempt.run.draft.record(attempt.task.path, self.use.key, kind, text, {"call": self.use.step})
        self.finish(entry.seq)
        await attempt.run.writer.flush()
        return value

    def accept(self, outcome: Any) -> Any:
        return outcome.read(self._codec, self._where) if type(outcome) is Salvaged else outcome

    def encode(self, result: object) -> tuple[str, str, Any]:
        """The kind of the entry, its JSON, and the value as it reads back."""
        try:
            text, value = self._codec.shape.encode(result)
        except Refusal as refusal:
            error = refusal.error(self._where)
            may_salvage = isinstance(error, SerializationError) and not (self.rolls_back and self._codec.typed)
            if not may_salvage or (salvaged := salvage(self._codec, result, error)) is None:
                raise error from refusal.__cause__
            return kinds.UNTYPED, salvaged.text, salvaged
        return kinds.STEP, text.decode(), value

    def _encode_effect(self, result: object) -> tuple[str, str, Any]:
        try:
            kind, text, value = self.encode(result)
        except (SerializationError, LimitError) as error:
            raise type(error)(
                f"{error}. The step's effect has happened and is not recorded, so trying again repeats it"
            ) from error.__cause__
        self.use.result = kind, text
        return kind, text, value

    def _record_late(self, result: object) -> None:
        kind, text, _ = self._encode_effect(result)
        self.attempt.setbacks.record_late_result(self.use, kind, text)
        self.attempt.run.writer.flush_soon()
