"""A stop as part of another call's write. `Checkpointer.stop` does the same with no graph at hand."""

from ilmek.runtime.thread.draft import Draft
from ilmek.storage.commits import required
from ilmek.storage.details import DetailedRows
from ilmek.storage.journal import kinds
from ilmek.storage.status import Work
from ilmek.storage.stopping.marks import with_stop


def stage_stop(draft: Draft) -> Work | None:
    """Mark the unfinished work, if there is any. Commit the draft with the `Work` given, and then `tell_holder`."""
    if draft.store is None or not draft.head.tasks:
        return None
    required(draft.store, DetailedRows, "stop")
    draft.row = with_stop(draft.row, draft.status, draft.head.checkpoint.scope)
    if draft.status == "queued":  # it may have been put off
        draft.row = draft.row._replace(due_at=min(draft.now(), draft.row.due_at or draft.now()))
    if draft.status != "running":
        draft.record("", "", kinds.STOP)
    draft.journal.close_waits()
    return None if draft.status in ("running", "stalled") else Work.HANDED_OFF
