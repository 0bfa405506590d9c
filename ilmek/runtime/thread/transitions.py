"""Committing a draft as its thread's next revision."""

from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.mail.arrivals import due_for_mail, with_awaited
from ilmek.runtime.thread.publishing.marking import with_events
from ilmek.runtime.thread.views import finished_as
from ilmek.runtime.thread.waits import inbox_rows, inbox_tags
from ilmek.storage.checkpointer import local_of
from ilmek.storage.commits import commit, new_stamps
from ilmek.storage.details import DetailedRow, details_of, with_details
from ilmek.storage.extensions import Attachment
from ilmek.storage.hints import Topic, events_topic
from ilmek.storage.local import Cached
from ilmek.storage.mail.inputs import ending_turn, next_input_at
from ilmek.storage.queue.lanes import in_lane, priority_of, written_lane
from ilmek.storage.rows import ThreadRow, Transition, new_row
from ilmek.storage.status import Facts, Standing, Work, standing, work_of
from ilmek.storage.stopping.marks import at_rest, handed_off, without_stop


def standing_of(draft: Draft, work: Work, now: int, *, is_held: bool = False) -> Standing:
    journal, has_tasks = draft.journal, bool(draft.head.tasks)
    due_at = draft.row.due_at if draft.row.due_at is not None and work is work_of(draft.status) else None
    deadline = journal.first_deadline() if journal.open else None
    if journal.mail_waits and (for_mail := due_for_mail(draft, due_at)) is not None:
        deadline = min(for_mail, deadline or for_mail)
    has_inputs = not has_tasks and "waiting" in details_of(draft.row) and draft.fork is None
    if has_inputs and work is not Work.CLAIMED and (until := next_input_at(draft.row)):
        due_at = max(until, due_at or now)
    return standing(new_row(Facts, (work, now, due_at, is_held, has_tasks, bool(journal.tokens), deadline, has_inputs)))


async def commit_draft(
    draft: Draft,
    work: Work | None = None,
    *,
    lease: str | None = None,
    error: str | None = None,
    request_id: str | None = None,
    due_at: int | None = None,
) -> bool:
    """Commit all that is staged. Without `work`, the thread keeps its lease, its error and its `Work`.

    `due_at` is for work that is handed off.
    False means that the thread changed since it was read; all is then still staged.
    """
    old, is_held, now = draft.row, lease is not None, draft.now()
    by_run = is_held or (work is not None and old.lease is not None)
    if work is None:
        work, lease, is_held = work_of(draft.status), old.lease, draft.status == "running"
        error = old.error if work is Work.FAILED else None
    status, due_by_status = standing_of(draft, work, now, is_held=is_held)
    is_claimed, graph = work is Work.CLAIMED, draft.head.graph
    # Readers work out "stalled" from the lease. The fields are in `ThreadRow`'s order, since `_replace` is slow.
    place = max(old.version, draft.head.checkpoint.version), "running" if is_claimed else status, old.revision + 1
    hold = lease, due_at or due_by_status, error, old.request_id, old.crashes if is_claimed else 0, old.progress
    row = new_row(ThreadRow, (*old[:3], *place, *hold, new_stamps(old.stamps), old.created_at, now))
    extras: list[Attachment] = []
    topics: list[Topic] = []
    if details_of(old) or draft.mail is not None or graph.publish or graph._limited_by or work is Work.HANDED_OFF:
        row, extras, has_events = await _with_details(draft, row, work, by_run=by_run)
        topics = [events_topic(row.thread_id)] if has_events else []
    inbox = set(draft.journal.tokens)
    opened = inbox_rows(draft, inbox - draft.inbox) if inbox else []
    if opened and any(draft.journal.open[draft.journal.tokens[pause.token]].assignees for pause in opened):
        row = with_details(row, assigns=True)
    # Copies, since a live run may stage more during the write.
    checkpoints, entries, attachments = draft.checkpoints[:], draft.entries[:], draft.attachments[:]
    closed = list(draft.inbox - inbox)
    transition = new_row(Transition, (row, checkpoints, entries, opened, closed, request_id, False))
    draft.changes_inbox = False
    if opened or closed:
        extras = inbox_tags(draft, transition) + extras
    store = draft.store
    if store is not None and not await commit(store, transition, attachments + extras, by_run=by_run, topics=topics):
        draft.changes_inbox = True
        return False
    draft.row, draft.status, draft.inbox = row, status, inbox
    del draft.checkpoints[: len(checkpoints)], draft.entries[: len(entries)], draft.attachments[: len(attachments)]
    # A burst of new threads for the workers would only push out the states that are in use.
    if lease is None and row.revision > 1:
        cache_state(draft)
    return True


async def _with_details(
    draft: Draft, row: ThreadRow, work: Work, *, by_run: bool
) -> tuple[ThreadRow, list[Attachment], bool]:
    """The next row with its details, what must commit with them, and whether that includes events."""
    details, graph = details_of(_with_marks(draft, work)), draft.head.graph
    if details:
        row = DetailedRow.of(row, details)
    turn: list[Attachment] = []
    if "turn" in details and not draft.head.tasks and row.lease is None and draft.store is not None:
        row, turn = ending_turn(draft.store, row, finished_as(draft), draft.head.checkpoint.seq)
    if draft.mail is not None or "awaited" in details:
        row = with_awaited(row, draft, is_release=by_run and work is Work.SETTLED)
    events: list[Attachment] = []
    if graph.publish or "stream" in details:
        row, events = await with_events(draft, row, by_run=by_run)
    if graph._limited_by or priority_of(row) or written_lane(row):
        row = in_lane(row, graph._limited_by)
    return row, turn + events, bool(events)


def _with_marks(draft: Draft, work: Work) -> ThreadRow:
    """The row, with what a stop needs to know of the unfinished work."""
    row = draft.row
    if not draft.head.tasks and work is not Work.CLAIMED:
        return without_stop(row)
    if work is Work.HANDED_OFF and not any(each.seq == each.scope for each in draft.checkpoints):
        return handed_off(row, draft.status, draft.head.checkpoint.scope)
    return at_rest(row) if work in (Work.SETTLED, Work.FAILED) else row


def cache_state(draft: Draft) -> None:
    head, last = draft.head, draft.head.checkpoint
    if draft.store is not None and not head.unsaved and not head.origin:
        fields = head.graph, draft.row.uid, last.seq, last.at, last.tasks, head.values, head.weight, head.checked_tasks
        local_of(draft.store).states.put(draft.row.thread_id, new_row(Cached, fields))
