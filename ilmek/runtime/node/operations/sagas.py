"""Undoing a block's steps when it fails.

The failure is committed as final before the first undo. A replay runs the block again only to learn its undos: it
gets what was recorded, and the first operation with no record raises that failure.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine
from contextvars import Token
from typing import Any, NoReturn, Self, TypeVarTuple, cast

from ilmek.aio import start_task
from ilmek.errors import (
    ArgumentError,
    GraphError,
    IncompatibleThreadError,
    LimitError,
    NondeterminismError,
    SerializationError,
    StepError,
)
from ilmek.graphs.control import Retry
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.blocks import Block, current_block
from ilmek.runtime.node.failures.records import dump_failure, load_failure
from ilmek.runtime.node.operations.giving_up import expect_cancellation, wait_on
from ilmek.runtime.node.operations.ordering import cancel_again
from ilmek.runtime.node.operations.steps import Step
from ilmek.runtime.node.replay.keys import KeyUse
from ilmek.runtime.scope.scopes import Blame
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry

# These undo nothing, since the block can go on once the code is fixed.
_MENDABLE = (ArgumentError, SerializationError, NondeterminismError, GraphError, IncompatibleThreadError)
Args = TypeVarTuple("Args")
_KEY = "(saga)"


def is_mendable(error: Exception) -> bool:
    return isinstance(error, _MENDABLE) or (isinstance(error, ExceptionGroup) and bool(error.subgroup(_MENDABLE)))


class Undo(Step):
    what, written_as, is_undo = "an undo", "saga.undo", True

    def encode(self, result: object) -> tuple[str, str, Any]:
        """Nobody reads its result, so one that cannot be stored must not make it run again."""
        try:
            return super().encode(result)
        except (SerializationError, LimitError):
            return kinds.STEP, "null", None

    def replay(self, entry: Entry) -> None:
        return None

    def accept(self, outcome: Any) -> None:
        return None


class _Registered:
    """What `undo` returns. Awaiting `None` by mistake would raise a `TypeError`, which runs the undos."""

    def __await__(self) -> NoReturn:
        raise GraphError("saga.undo only registers a step; write it with no await before it")


class Saga:
    """Use it as `async with ctx.saga() as saga`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._undos: list[Undo] = []
        self._entered: tuple[KeyUse, Block, Token[Block | None]] | None = None
        self._is_left = False

    def undo(self, key: str, fn: Callable[[*Args], object], *args: *Args, retry: Retry | None = None) -> None:
        """Register the step `fn(*args)`, to run if the block fails. Undos run newest first. Do not await this."""
        if self._entered is None or self._is_left:
            if isinstance(fn, Coroutine):
                fn.close()
            raise GraphError(f'undo "{key}" is outside its saga; register it inside `async with ctx.saga() as saga`')
        undo = Undo(self._attempt, key, fn, args, returns=Any, retry=retry)
        undo.use.is_dormant = True
        self._undos.append(undo)
        return cast(None, _Registered())

    def __enter__(self) -> NoReturn:
        raise GraphError("a saga may have to await its undos; write `async with ctx.saga() as saga`")

    def __exit__(self, *error: object) -> None:
        """Python asks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        if self._entered is not None:
            raise GraphError("this saga was already entered; make another with ctx.saga()")
        attempt, outer = self._attempt, current_block.get()
        use = attempt.use(_KEY, kinds.SAGA_KINDS, "a saga", shareable=True)
        use.is_dormant = True
        block = Block(attempt, outer if outer and outer.attempt is attempt else None, use.entry)
        self._entered = use, block, current_block.set(block)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._entered is not None
        use, block, token = self._entered
        if isinstance(error, GeneratorExit):
            return
        current_block.reset(token)
        try:
            if error is None and block.failed is not None:
                error = await self._meet_failure(use, block.failed)
            if isinstance(error, Exception) and not self._attempt.is_live:
                # No undo can run any more, and a handler would take the error to mean that they have.
                failure: BaseException | None = asyncio.CancelledError()
            elif error is None or not self._undoes(error, block):
                failure = error if kind is None else None
            else:
                unwinding = start_task(self._unwind(use, block, error))
                await self._outlast(unwinding, use.key, block, is_cancelled=isinstance(error, asyncio.CancelledError))
                failure = self._failure(block, error, is_new=kind is None)
        finally:
            self._is_left = True
        if failure is not None:
            raise failure

    async def _meet_failure(self, use: KeyUse, failed: Entry) -> BaseException:
        """What to raise when a replay reaches the end of a block that failed on an earlier pass."""
        try:
            if "took" in failed.details:
                await expect_cancellation(self._attempt, use, failed.details["took"])
        except asyncio.CancelledError as cancellation:
            return cancellation
        return load_failure(failed.value)

    def _undoes(self, error: BaseException, block: Block) -> bool:
        attempt, task = self._attempt, asyncio.current_task()
        if not attempt.is_live or attempt.keys.violation or attempt.cancelled_wait:
            return False
        if isinstance(error, asyncio.CancelledError):
            is_refused = attempt.has_ended and not (task and task.cancelling())
            return not is_refused or any(outer.is_closing for outer in block.with_outer())
        return isinstance(error, Exception) and not is_mendable(error)

    def _failure(self, block: Block, error: BaseException, *, is_new: bool) -> BaseException | None:
        """What to raise in place of `error`, so that each pass raises the same."""
        if self._attempt.keys.violation is not None:
            return self._attempt.keys.violation
        if block.failed is not None and "took" not in block.failed.details and isinstance(error, Exception):
            recorded = load_failure(block.failed.value)
            if not isinstance(recorded, (type(error), StepError)):
                return recorded
        return error if is_new else None

    async def _outlast(self, unwinding: "asyncio.Task[None]", key: str, block: Block, *, is_cancelled: bool) -> None:
        """Wait for the undos, which only the end of the attempt stops.

        The node's own cancellation is put off until the block's failure has gone on.
        """
        attempt, cancelled, task = self._attempt, None, asyncio.current_task()
        assert task is not None
        cancelling, numbers = task.cancelling(), itertools.count(1)
        outer = list(block.with_outer())[1:]
        attempt.unwinding += 1
        for each in outer:
            each.unwinding += 1
        try:
            while not unwinding.done():
                try:
                    await asyncio.wait([unwinding])
                except asyncio.CancelledError as cancellation:
                    if not attempt.is_live:
                        unwinding.cancel()
                    else:
                        attempt.keep_cancellation(key, next(numbers))
                    cancelled, cancelling = cancellation, min(cancelling, task.cancelling() - 1)
        finally:
            attempt.unwinding -= 1
            attempt.wake()
            for each in outer:
                each.unwinding -= 1
                each.changed.set()
        if cancelled and not attempt.is_live:
            raise cancelled
        if cancelled and not is_cancelled:
            attempt.loop.call_soon(cancel_again, task, cancelling, cancelled)
        if not attempt.keys.violation:
            unwinding.result()

    async def _unwind(self, use: KeyUse, block: Block, error: BaseException) -> None:
        attempt = self._attempt
        await self._drain(use.key, block)
        self._is_left = True
        if attempt.cancelled_wait and block.failed is None:  # what failed the block may be void
            await wait_on(attempt, use, None)
        if attempt.keys.violation:
            return
        keys = block.failed.details["undos"] if block.failed else await self._commit_failure(use, block, error)
        attempt.pace.note_handed(use.key)
        registered = {undo.use.key: undo for undo in self._undos}
        for key in reversed(keys):
            if (undo := registered.get(key)) is not None:
                await self._run(undo)
            elif (entry := attempt.keys.entries.get(key)) is None or entry.kind not in kinds.RESULT_KINDS:
                attempt.keys.violate(
                    f'no longer registers undo "{key}", which its failed saga has yet to run; put it back'
                )
            if attempt.keys.violation:
                return

    async def _drain(self, key: str, block: Block) -> None:
        """Let the steps in flight end, and their branches register what undoes them."""
        block.is_closing = True
        for use in block.active.values():
            # What the node gave up by its own code on an earlier pass is left for that code to give up again.
            if use.waiter is not None and not (use.entry and use.entry.kind in kinds.GIVEN_UP_KINDS):
                use.is_dropped |= use.waiter.cancel()
        turns = self._attempt.turns
        while True:
            while block.active or block.unwinding:
                block.changed.clear()
                await block.changed.wait()
            await (turns.settle() if block.failed is None else turns.wait(turns.take(block.failed.rank, key)))
            if not block.active and not block.unwinding:
                return

    async def _commit_failure(self, use: KeyUse, block: Block, error: BaseException) -> list[str]:
        attempt = self._attempt
        details = Details(undos=[undo.use.key for undo in self._undos], first=block.first)
        if isinstance(error, asyncio.CancelledError):
            details["took"] = attempt.took
            error = TimeoutError("the node cancelled this saga on an earlier pass, so it cannot go on")
        attempt.setbacks.record()
        for each in attempt.keys.uses[use.index :]:
            if each.step and each.setback is not None and each.setback.kind == kinds.ABANDONED:
                message = 'step "%s" was cancelled in a failing saga, so only an undo registered before it covers it'
                attempt.run.log(logging.WARNING, message, each.key, node=attempt.task.node.name)
        entry = attempt.run.draft.record(attempt.task.path, use.key, kinds.UNDOING, dump_failure(error), details)
        turn = attempt.turns.take(entry.rank)
        attempt.in_flight[use.index] = asyncio.current_task()
        try:
            await attempt.run.writer.flush()
        finally:
            attempt.end_effect(use)
        await attempt.turns.wait(turn)
        return details["undos"]

    async def _run(self, undo: Undo) -> None:
        attempt = self._attempt
        attempt.in_flight[undo.use.index] = asyncio.current_task()  # the task must not halt during this wait
        try:
            await attempt.wait_for_stragglers()
        finally:
            attempt.end_effect(undo.use)
        try:
            await undo.awaitable()
        except Exception as error:
            attempt.keys.violation = attempt.keys.violation or error
            attempt.run.blamed[id(error)] = Blame(error, attempt.task.path, undo.use.key, is_final=True)
