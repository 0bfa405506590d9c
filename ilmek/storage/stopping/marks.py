"""A stop is a mark on the thread's row. It stays, through crashes and failures, until the work that it ends is over."""

from ilmek.errors import RecursionLimitError
from ilmek.storage.details import details_of, with_details
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import Status


def is_stopped(row: ThreadRow) -> bool:
    return "stop" in details_of(row)


def with_stop(row: ThreadRow, status: Status, scope: int) -> ThreadRow:
    """`scope` names the unfinished superstep."""
    if is_stopped(row) and status == "queued":
        return row
    may_have_begun = may_have_begun_tasks(row, status) or details_of(row).get("begun") == scope
    return with_details(row, stop=True, begun=scope if may_have_begun else 0)


def without_stop(row: ThreadRow) -> ThreadRow:
    details = details_of(row)
    return with_details(row, stop=False, begun=0) if "stop" in details or "begun" in details else row


def may_have_begun_tasks(row: ThreadRow, status: Status) -> bool:
    """Whether a task with nothing in the journal may have begun. A stop replays it then, so that its saga can undo."""
    if status == "error":
        return not (row.error or "").startswith(RecursionLimitError.__name__)  # that comes between two supersteps
    return status in ("running", "stalled", "aborted")
