"""What a transition of a publishing thread adds: the mark on its row, and the events that end a run."""

from typing import Any

from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.views import finished_as, head_id
from ilmek.storage.commits import required
from ilmek.storage.details import with_details
from ilmek.storage.extensions import Attachment
from ilmek.storage.listings import pending_of
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import FINISHED
from ilmek.storage.streams.cursors import UNDER_WAY, mark_of, new_mark, standing_mark, with_mark
from ilmek.storage.streams.endings import end_for_others
from ilmek.storage.streams.port import StoredEvents


async def with_events(draft: Draft, row: ThreadRow, *, by_run: bool) -> tuple[ThreadRow, list[Attachment]]:
    """`row` is the draft's next revision. The attachments are for this one try at committing it."""
    store, publisher, now = draft.store, draft.publisher, row.updated_at
    row = with_details(row, publishes=draft.head.graph.publish and row.status not in FINISHED)
    if store is None or (publisher is not None and row.lease is not None):
        return row, []
    if publisher is not None:
        ending = await publisher.last_rows(row, _last_events(draft, row))
        if row.status not in UNDER_WAY:
            return with_mark(row, None), [ending]
        if draft.head.tasks:
            return with_mark(row, publisher.mark.without_run(now)), [ending]
        return with_mark(row, new_mark(row.revision, draft.head.checkpoint.scope)), [ending]
    row, endings = end_for_others(store, row, now)
    if draft.head.graph.publish and (row.status == "queued" or (by_run and row.lease is not None)):
        required(store, StoredEvents, "publish=True")
        row = _marked(draft, row)
    return row, endings


def _marked(draft: Draft, row: ThreadRow) -> ThreadRow:
    """For a claim or a submit. Work that was cut off or handed on keeps the places where its events began."""
    scope, now = draft.head.checkpoint.scope, row.updated_at
    if (
        draft.row.status not in UNDER_WAY
        or mark_of(row) is None
        or any(each.seq == scope for each in draft.checkpoints)
    ):
        before = new_mark(row.revision if row.lease is None else draft.row.revision, scope)
    else:
        before = standing_mark(row, scope, now)
    if row.lease is None:
        return with_mark(row, before)
    cursor = before.state_cursor(scope)
    return with_mark(row, before._replace(run=row.lease, revision=row.revision, scope=scope, scope_cursor=cursor))


def _last_events(draft: Draft, row: ThreadRow) -> list[tuple[str, dict[str, Any]]]:
    """A stream in this process gets these once the release has committed. Stored ones must commit with it."""
    events: list[tuple[str, dict[str, Any]]] = []
    if draft.checkpoints:
        events.append(("checkpoint", {"checkpoint_id": head_id(draft)}))
    if pauses := draft.journal.pauses():
        events.append(("interrupt", {"pending": [pending_of(wait, row.thread_id) for wait in pauses.values()]}))
    status = finished_as(draft) if row.status == "queued" and not draft.head.tasks else row.status
    return [*events, ("run_end", {"status": status})]
