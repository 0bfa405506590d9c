"""What becomes of a task's journal when its node returns or raises."""

import asyncio
import logging

from ilmek.runtime.node.failures.summaries import carried_by
from ilmek.runtime.node.replay.keys import Keys
from ilmek.runtime.node.replay.setbacks import Setbacks
from ilmek.runtime.node.stopping import is_stop
from ilmek.runtime.scope.scopes import Blame, Halt, TaskScope
from ilmek.runtime.thread.waits import close_waits_under
from ilmek.storage.journal import kinds
from ilmek.storage.journal.paths import call_path


def conclude(
    task: TaskScope,
    keys: Keys,
    setbacks: Setbacks | None,
    error: BaseException | None,
    halt: Halt | None,
    is_replay: bool,
    cancelled_wait: str | None,
) -> Halt | None:
    """Raise what fails the attempt, or give its halt; `None` means that what the node returned stands."""
    if isinstance(error, asyncio.CancelledError):
        if task.run.aborting:
            raise error
        cancelled, error = error, None
        if halt is None and not keys.violation:
            # Raised as it is, it would look like the caller's own cancellation.
            error = RuntimeError(f'node "{task.node.name}" awaited something that was cancelled')
            error.__cause__ = cancelled
    if error is None and halt is not None and not keys.violation:
        assert setbacks is not None
        setbacks.record()
        if cancelled_wait:
            message = 'the node cancelled "%s" by hand, and halts for it all the same; race it with ctx.first'
            task.run.log(logging.WARNING, message, cancelled_wait, node=task.node.name)
        return halt
    if keys.uses or is_replay:
        _settle_journal(task, keys, setbacks if keys.uses else None, error, is_replay=is_replay)
    if error := keys.violation or error:
        _blame(task, keys, error)
        raise error
    return None


def _settle_journal(
    task: TaskScope, keys: Keys, setbacks: Setbacks | None, error: BaseException | None, *, is_replay: bool
) -> None:
    """Apply strict mode, keep or forget each setback, and close the waits that a finished node has left open."""
    draft, path = task.run.draft, task.path
    if error is None:
        keys.check_awaited()
    unasked = keys.unasked() if is_replay else []
    if unasked and error is None and not keys.violation and keys.stopped_at is None:
        keys.check_all_asked(unasked)
    if setbacks is not None and keys.stopped_at is not None and is_stop(error) and not keys.violation:
        setbacks.record()  # nothing will be tried again
    elif setbacks is not None:
        setbacks.conclude(error, unasked)
    if error is None and not keys.violation and (draft.journal.open or draft.journal.held):
        for key, entry in list(keys.entries.items()):
            if (path, key) in draft.journal.open or (path, key) in draft.journal.held:
                draft.record(path, key, kinds.FORGOTTEN)
            elif entry.kind == kinds.CALL:
                close_waits_under(draft, call_path(path, key))


def _blame(task: TaskScope, keys: Keys, error: BaseException) -> None:
    """Note which task and step the error came from, for `Thread.failure`."""
    blamed, carried = task.run.blamed, carried_by(error)
    if task.run.is_final(error):
        return
    raisers = {id(use.raised): use for use in keys.uses if use.raised is not None}
    use = next((raisers[each] for each in carried if each in raisers), None)
    inner = blamed.get(id(use.raised)) if use is not None and not use.step else None  # in a subgraph
    path, key = (inner.task, inner.key) if inner else (task.path, use.key if use else "")
    blamed[id(error)] = Blame(error, path, key)
