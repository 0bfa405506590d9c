"""A stop is a mark on the thread's row. It stays, through crashes and failures, until the work that it ends is over.

Two more marks keep what the status said of that work, since the status is `queued` by the time that it is wound down.
"""

from ilmek.errors import RecursionLimitError
from ilmek.storage.details import details_of, with_details
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import Status

_MID_RUN: tuple[Status, ...] = ("running", "stalled", "aborted")
_AN_EARLIER_RUN = "earlier"  # in place of a lease


def is_stopped(row: ThreadRow) -> bool:
    return "stop" in details_of(row)


def with_stop(row: ThreadRow, status: Status, scope: int) -> ThreadRow:
    """`scope` names the unfinished superstep."""
    if is_stopped(row) and status == "queued":
        return row
    begun = _may_have_begun(row, status) or details_of(row).get("begun") == scope
    if not is_stopped(row) and status in _MID_RUN and "cut_off" not in details_of(row):
        row = with_details(row, cut_off=row.lease if status == "running" and row.lease else _AN_EARLIER_RUN)
    return with_details(row, stop=True, begun=scope if begun else 0)


def handed_off(row: ThreadRow, status: Status, scope: int) -> ThreadRow:
    """Unfinished work is left for a worker, and a stop may come before one does."""
    if is_stopped(row) or not _may_have_begun(row, status):
        return row
    return with_details(row, begun=scope, cut_off=_AN_EARLIER_RUN if status in _MID_RUN else "")


def at_rest(row: ThreadRow) -> ThreadRow:
    """The work has halted or failed, so no step of it is in flight."""
    return with_details(row, cut_off="") if "cut_off" in details_of(row) else row


def without_stop(row: ThreadRow) -> ThreadRow:
    details = details_of(row)
    return with_details(row, stop=False, begun=0, cut_off="") if "stop" in details or "begun" in details else row


def was_cut_off(row: ThreadRow) -> bool:
    """For the holder of a stopped thread: whether another run may have left steps in flight."""
    return details_of(row).get("cut_off", row.lease) != row.lease


def _may_have_begun(row: ThreadRow, status: Status) -> bool:
    """Whether a task with nothing in the journal may have begun. A stop replays it then, so that its saga can undo."""
    if status == "error":
        return not (row.error or "").startswith(RecursionLimitError.__name__)  # that comes between two supersteps
    return status in _MID_RUN
