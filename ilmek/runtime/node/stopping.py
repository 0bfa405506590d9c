"""What a stop means to a whole attempt. Its operations' part is in `operations/stopping.py`."""

from collections.abc import Container

from ilmek.errors import Stopped
from ilmek.runtime.node.replay.keys import Keys
from ilmek.runtime.scope.scopes import TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.paths import finishing_key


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
