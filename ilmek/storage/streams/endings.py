"""Storing the `run_end` that no run can: after a takeover, a cancellation, or giving up on a thread."""

import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ilmek.storage.commits import commit
from ilmek.storage.details import details_of, with_details
from ilmek.storage.extensions import Attachment
from ilmek.storage.hints import events_topic
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow, Transition
from ilmek.storage.streams.batches import dump_event, row_of
from ilmek.storage.streams.cursors import SPAN, UNDER_WAY, mark_of, new_mark, with_mark
from ilmek.storage.streams.port import StoredEvents

if TYPE_CHECKING:
    from ilmek.storage.checkpointer import Checkpointer


def end_for_others(port: Port, row: ThreadRow, now: int) -> tuple[ThreadRow, list[Attachment]]:
    """For a new revision that no publishing run writes: the row with its mark put right, and the events to store."""
    mark, goes_on = mark_of(row), row.status in UNDER_WAY
    if mark is None or (goes_on and mark.run in (None, row.lease)):
        return row, []
    cursor, ending = row.revision * SPAN, {"status": "stalled" if goes_on else row.status}
    if mark.run is None:  # readers await a run that will never come, so they get an empty one
        events = [dump_event("run_start", cursor - 1, 1, (), {}), dump_event("run_end", cursor, 2, (), ending)]
    else:  # its last `seq` is unknown, since it may write until this commits
        events = [dump_event("run_end", cursor, SPAN, (), ending)]
    last, storage = row_of(mark.run or str(uuid.uuid4()), events, cursor, now), port.extension(StoredEvents)
    row = with_mark(row, mark.without_run(now) if goes_on else None)
    return row, [storage.adding(row.uid, [last])] if storage else []


async def commit_cutting_off(
    store: "Checkpointer",
    transition: Transition,
    now: int,
    attachments: Sequence[Attachment] = (),
    *,
    by_run: bool = False,
) -> bool:
    """As `commit`, for a transition that takes a lease away or drops the thread's work."""
    row = transition.thread
    if row.status == "cancelled" and "publishes" in details_of(row):
        row = with_mark(with_details(row, publishes=False), mark_of(row) or new_mark(row.revision, 0))
    row, events = end_for_others(store, row, now)
    ending = transition._replace(thread=row)
    topics = [events_topic(ending.thread.thread_id)] if events else []
    return await commit(store, ending, [*attachments, *events], by_run=by_run, topics=topics)
