"""What a stop means to a whole attempt. Its operations' part is in `operations/stopping.py`."""

import asyncio
from collections.abc import Container
from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from ilmek.errors import Stopped
from ilmek.runtime.node.failures.summaries import carried_by
from ilmek.runtime.node.replay.keys import Keys, KeyUse
from ilmek.runtime.scope.scopes import TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.paths import finishing_key

_inherited: ContextVar["Told | None"] = ContextVar("ilmek_told_of_stop", default=None)


class Told:
    """The asyncio tasks of one attempt that have had `Stopped`. Only they may take more steps.

    Were it enough for one to have had it, the other branches of a `gather` would work through their whole batch.
    """

    def __init__(self, body: "asyncio.Task[Any]", context: Context, made: int) -> None:
        """The node's own task counts from the first `Stopped`, which may reach it through any of its branches."""
        self._since = WeakKeyDictionary({body: made})  # how many operations the node had made by then
        if asyncio.current_task() is not body:
            context.run(_inherited.set, self)

    def add(self, use: KeyUse, made: int) -> None:
        """Call it in the task that gets the exception. Tasks that it starts from now on count as told."""
        self._since.setdefault(use.creator, made)
        _inherited.set(self)

    def may_answer_stop(self, use: KeyUse) -> bool:
        """Whether the operation may have been made in answer to the stop. Call it in the task that runs it."""
        if (since := self._since.get(use.creator)) is not None and use.index >= since:
            return True
        handled = carried_by(use.handling).values() if use.handling else ()
        if any(isinstance(each, Stopped | asyncio.CancelledError) for each in handled):
            self.add(use, use.index)
            return True
        return since is None and _inherited.get() is self


def note_steps_in_flight(task: TaskScope, keys: Keys, in_flight: Container[int]) -> None:
    """These must finish even through a crash. Without this entry, a replay would take them for steps not yet begun."""
    for use in keys.uses:
        if use.is_performing and use.step and use.result is None and use.index in in_flight:
            task.run.draft.record(task.path, finishing_key(use.key), kinds.FINISHING)
            task.run.writer.flush_soon()


def is_stop(error: BaseException | None) -> bool:
    """A `TaskGroup` wraps what its branches raise."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_stop, error.exceptions))
    return isinstance(error, Stopped)
