"""Calling a step's function once: async or in a thread, and within its timeout."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ilmek.aio import in_thread, start_task
from ilmek.runtime.node.attempt import current_step
from ilmek.runtime.node.operations.operation import Operation

_NEVER_AWAITABLE = frozenset({type(None), bool, int, float, str, list, dict})  # asking `inspect` takes far longer


async def call_function(
    step: Operation,
    fn: Callable[..., Any],
    is_async: bool,
    args: Sequence[Any],
    timeout: float | None,
    late: Callable[[Any], None],
) -> Any:
    """`late` gets the result of a sync function that finished after the step was cancelled."""
    deadline = None if timeout is None else step.attempt.loop.time() + timeout
    token = current_step.set((step.attempt, step.use))
    try:
        if is_async:
            result = fn(*args) if timeout is not None else await fn(*args)
        else:
            result = await _in_thread(step, fn, args, timeout, late)
        if deadline is None:
            while type(result) not in _NEVER_AWAITABLE and inspect.isawaitable(result):
                result = await result
            return result
        try:
            async with asyncio.timeout_at(deadline) as timer:
                while inspect.isawaitable(result):
                    result = await result
        except TimeoutError:
            if timer.expired():
                raise _timed_out(step, timeout) from None
            raise
        return result
    finally:
        current_step.reset(token)


async def _in_thread(
    step: Operation, fn: Callable[..., Any], args: Sequence[Any], timeout: float | None, late: Callable[[Any], None]
) -> Any:
    """A thread cannot be stopped. After a timeout or a lost race the node goes on, and the attempt's end waits."""
    has_timed_out = False

    def on_late(result: object) -> None:
        if not has_timed_out:
            late(result)

    job = start_task(_outcome_of(fn, args, on_late))
    try:
        await asyncio.wait([job], timeout=timeout)
    except asyncio.CancelledError as cancellation:
        job.cancel()
        step.attempt.stragglers += (job,)
        if job.done() and not job.cancelled() and job.result()[1] is None:
            with contextlib.suppress(Exception):  # the node gets the cancellation instead
                _hand_over(job.result()[0], late)
        await step.give_up_after(cancellation, job)
        raise
    if not job.done():
        has_timed_out = True
        job.cancel()
        step.attempt.stragglers += (job,)
        raise _timed_out(step, timeout)
    result, error = job.result()
    if error is not None:
        raise error
    return result


async def _outcome_of(
    fn: Callable[..., Any], args: Sequence[Any], late: Callable[[Any], object]
) -> tuple[Any, BaseException | None]:
    """Returns the exception and does not raise it, since `SystemExit` in a task would end the event loop."""
    try:
        return await in_thread(fn, args, late), None
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:
        return None, error


def _hand_over(result: object, late: Callable[[Any], None]) -> None:
    if inspect.iscoroutine(result):
        result.close()  # the effect has not begun
    elif not inspect.isawaitable(result):
        late(result)


def _timed_out(step: Operation, timeout: float | None) -> TimeoutError:
    return TimeoutError(f'step "{step.use.key}" did not finish within its timeout of {timeout:g} seconds')
