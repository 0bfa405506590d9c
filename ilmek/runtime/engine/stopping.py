"""Which exceptions end a task as stopped, and so are no failure."""

from pydantic_core import from_json

from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.operations.sagas import is_mendable
from ilmek.runtime.node.stopping import is_stop
from ilmek.storage.journal.paths import with_callers


def ends_as_stopped(attempt: Attempt, error: Exception) -> bool:
    if attempt.keys.violation:
        return False
    if attempt.keys.stopped_at is not None and is_stop(error):
        return True
    return attempt.run.stop.is_asked and _is_old_failure(attempt, error)


def _is_old_failure(attempt: Attempt, error: Exception) -> bool:
    """A task that fails before it can get `Stopped` could never be stopped. Not if its saga may have yet to undo."""
    journal, task = attempt.run.draft.journal, attempt.task
    if (report := journal.report) is None or task.path not in with_callers(report.task):
        return False
    if from_json(report.value)["error"].partition(":")[0].partition(" ")[0] != type(error).__name__:
        return False
    if is_mendable(error) or (task.node.timeout is not None and isinstance(error, TimeoutError)):
        return False
    # A subgraph's own tasks have been asked the same, and one of them has failed all the same.
    blame = attempt.run.blamed.get(id(error))
    is_own = blame is None or blame.task == task.path
    return is_own and attempt.keys.stopped_at is None and not attempt.keys.unasked()
