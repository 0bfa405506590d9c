"""Trying one step again. Each failed attempt is committed, so a crash neither resets the count nor the wait."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from ilmek.aio import resolve_future
from ilmek.arguments import checked_seconds
from ilmek.graphs.control import Retry, retry_delay
from ilmek.runtime.node.failures.summaries import summary_of
from ilmek.runtime.node.operations.operation import CUT_SHORT, Operation, Waiting
from ilmek.runtime.node.operations.waits import new_wait
from ilmek.runtime.scope.scopes import Halt
from ilmek.runtime.scope.tracing import NO_SPAN
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import backoff_key

_DEFAULT_CAP = checked_seconds(Retry().max_delay, "max_delay")
_TIMER_FROM = 60.0  # seconds of delay from which the run ends, as for `ctx.sleep`


async def with_retries(step: Operation, retry: Retry, attempt_once: Callable[[], Awaitable[Any]]) -> Any:
    attempt, use, run = step.attempt, step.use, step.attempt.run
    if retry.max_delay == _DEFAULT_CAP and checked_seconds(retry.delay, "delay") > _DEFAULT_CAP:
        retry = replace(retry, max_delay=retry.delay)  # the default cap must not shorten a longer `delay`
    last = use.entry
    while True:
        if last is not None:
            use.is_performing = False
            if waiting := await _back_off(step, last):
                return waiting
            await attempt.wait_for_stragglers()
            await run.lease.confirm()
            if step.meets_stop():
                return CUT_SHORT
            use.is_performing = True
        try:
            return await attempt_once()
        except Exception as error:
            step.note_failed_attempt()
            failed = 1 if last is None else last.details["attempts"] + 1
            if step.is_dropped or not attempt.is_live or (delay := retry_delay(retry, failed, error)) is None:
                raise
            run.log(
                logging.INFO,
                'attempt %d at step "%s" failed with %s',
                failed,
                use.key,
                type(error).__name__,
                node=attempt.task.node.name,
            )
            details = Details(call=use.step, attempts=failed, delay=delay, due=run.draft.now() + round(delay * 1e6))
            last = run.draft.record(
                attempt.task.path, use.key, kinds.RETRYING, to_json(summary_of(error)).decode(), details
            )
        await run.writer.flush()


async def _back_off(step: Operation, last: Entry) -> Waiting | None:
    if step.meets_stop():
        return CUT_SHORT
    attempt, run, due = step.attempt, step.attempt.run, last.details["due"]
    left = max(due - run.draft.now(), 0) / 1e6
    if last.details["delay"] >= _TIMER_FROM and run.draft.store is not None:
        key = backoff_key(last.key, last.details["attempts"])
        if (timer := attempt.keys.entries.get(key)) is not None:
            return Waiting(Halt()) if timer.kind == kinds.TIMER else None
        if left:
            wait = new_wait(attempt.task, key, step.use.index, None)._replace(deadline=due)
            return Waiting(Halt(waits={(last.task, key): (kinds.TIMER, wait)}))

    def hear_stop() -> None:
        if step.meets_stop():
            resolve_future(step.use.waiter)

    with NO_SPAN if run.load is None else run.load.counting("backoffs"), run.stop.calling(hear_stop):
        await step.rest(left)
    return None
