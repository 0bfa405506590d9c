"""Pauses and timers: steps whose value a person or the clock supplies."""

from collections.abc import Coroutine
from typing import Any

from pydantic_core import from_json

from ilmek.errors import InterruptTimeout
from ilmek.runtime.attempt import Attempt
from ilmek.runtime.failures import message_of
from ilmek.runtime.frames import Halt
from ilmek.runtime.replay import Use, never_awaited
from ilmek.runtime.tasks import Wrapped
from ilmek.state import Codec
from ilmek.storage import journal as kinds
from ilmek.storage.journal import Wait


class Question(Wrapped[Any]):
    """What `ctx.interrupt` gives. A plain coroutine is true, so `if ctx.interrupt(...)` would approve."""

    def __init__(self, attempt: Attempt, use: Use, coroutine: Coroutine[Any, Any, Any]) -> None:
        super().__init__(coroutine)
        self._site, self._use = attempt.site, use

    def __bool__(self) -> bool:
        self.close()
        raise never_awaited(self._site, self._use)


async def pause(
    attempt: Attempt, use: Use, payload: Any, codec: Codec | None, schema: dict[str, Any] | None, delay: int | None
) -> Any:
    await attempt.admit(use)
    slot, entry = (attempt.site.path, use.key), use.entry
    halt = Halt()
    if entry is None:
        halt.waits[slot] = (kinds.PAUSE, _new_wait(attempt, use, delay)._replace(payload=payload, answer_schema=schema))
    elif entry.kind == kinds.TIMEOUT:
        raise InterruptTimeout(
            f'nobody answered "{_id(attempt, use)}" in time; catch InterruptTimeout to go on without'
        )
    elif entry.kind == kinds.ANSWER:
        try:
            return codec.decode(entry.value, "the answer") if codec else from_json(entry.value)
        except Exception as error:  # whatever a validator raises, a bad answer must not wedge the thread
            asked = attempt.shared.ledger.journal.asked[slot]
            halt.waits[slot] = (
                kinds.PAUSE,
                asked._replace(answer_schema=schema, rejected=message_of(error), rejected_request=None),
            )
    return await attempt.park(halt)


async def sleep(attempt: Attempt, use: Use, delay: int) -> None:
    await attempt.admit(use)
    if use.entry is None:
        await attempt.park(Halt(waits={(attempt.site.path, use.key): (kinds.TIMER, _new_wait(attempt, use, delay))}))
    elif use.entry.kind == kinds.TIMER:
        await attempt.park(Halt())


def _id(attempt: Attempt, use: Use) -> str:
    return "/".join((*attempt.site.frame.ns, f"{attempt.site.name}:{use.key}"))


def _new_wait(attempt: Attempt, use: Use, delay: int | None) -> Wait:
    """A pause gets its token and its place in the inbox when it is stored."""
    site, now = attempt.site, attempt.shared.ledger.now()
    order = [*site.frame.order, site.index, use.index]
    return Wait(_id(attempt, use), site.node.name, use.key, order, now, None if delay is None else now + delay)
