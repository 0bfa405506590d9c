"""Staging who made a call, and the labels that it gave."""

from collections.abc import Mapping

from ilmek.errors import ArgumentError
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.commits import required
from ilmek.storage.details import DetailedRows, details_of, with_details
from ilmek.storage.journal import kinds
from ilmek.storage.people.actors import Actor, checked_labels
from ilmek.storage.people.tags import TagRow, Tags, pause_tags, thread_tags


def sign(draft: Draft, by: str, call: str) -> None:
    """Stage an entry that says who made a call, such as "run", in the superstep that the call began or continued."""
    draft.record("", call, kinds.SIGNED, details={"by": by})


def refuse_new_values(draft: Draft, labels: Mapping[str, str]) -> None:
    """Only a `run` that begins its work may change a label, so that unfinished work never moves to another tenant."""
    stored = details_of(draft.row).get("labels", {})
    for name, value in labels.items():
        if stored.get(name, value) != value:
            raise ArgumentError(
                f'thread "{draft.row.thread_id}" has another value for the label "{name}", which only run may change, '
                "once the earlier work is over; leave the label out, since the thread keeps it. Nothing was stored"
            )


def mark(draft: Draft, by: Actor | None, labels: Mapping[str, str]) -> None:
    """Stage who starts a new thread, and the labels that a thread lacks. Call it once the call's answers are staged."""
    row, store = draft.row, draft.store
    starter = by.id if by is not None and row.revision == 0 else None
    old = details_of(row).get("labels", {})
    new = {name: value for name, value in labels.items() if old.get(name) != value}
    if starter is None and not new:
        return
    draft.row = with_details(
        row, labels=dict(checked_labels(old | new)), started_by=starter or details_of(row).get("started_by", "")
    )
    if store is None:
        return
    required(store, DetailedRows, "labels=" if new else "by= on the call that creates a thread")
    if (tags := store.extension(Tags)) is None:
        return
    replaced = {name: old[name] for name in new if name in old}
    added = [TagRow(row.uid, row.thread_id, tag, row.created_at) for tag in thread_tags(new, starter)]
    draft.attachments.append(tags.untagging(row.uid, row.thread_id, thread_tags(replaced)))
    for wait in draft.journal.pauses().values():
        if wait.token in draft.inbox:  # any other gets its tags when it is listed
            added += [TagRow(row.uid, wait.token, tag, wait.created_at) for tag in pause_tags(new)]
            draft.attachments.append(tags.untagging(row.uid, wait.token, pause_tags(replaced)))
    draft.attachments.append(tags.tagging(added))
