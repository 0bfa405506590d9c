"""Continuing a thread from an earlier checkpoint, on a new branch."""

import logging
import re

from ilmek.errors import ThreadStateError
from ilmek.logs import log
from ilmek.runtime.thread.draft import Draft, Fork
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.transitions import standing_of
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import read_state
from ilmek.storage.damage import reading
from ilmek.storage.journal import kinds
from ilmek.storage.journal.dropping import name_undos
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.fates import new_tokens
from ilmek.storage.journal.fold import read_journal
from ilmek.storage.journal.waits import Wait
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import Work


async def open_fork(latest: Draft, store: Checkpointer, checkpoint_id: str) -> Draft:
    """The thread as it was at a checkpoint. Its first write starts a branch, unless the thread has changed."""
    row = latest.row
    loaded = await read_state(store, row.thread_id, at=checkpoint_seq(row, checkpoint_id))
    if not loaded.checkpoints:
        raise _no_checkpoint(row, checkpoint_id)
    head = Head.load(latest.head.graph, row.thread_id, loaded.checkpoints)
    entries = [entry for entry in loaded.entries if entry.seq <= (head.checkpoint.last_entry or 0)]
    with reading(row.thread_id):
        journal = read_journal(entries)
        later = [Entry.load(entry) for entry in loaded.entries[len(entries) :]]
    undone = [(each.task, key) for each in later if each.kind == kinds.UNDOING for key in each.details["undos"]]
    if undone and entries:
        message = "a fork keeps the steps of a saga that the old branch went on to undo, with %s"
        log(logging.WARNING, message, name_undos(undone), thread_id=row.thread_id)
    draft = Draft(store, row, loaded.now, head, journal)
    draft.inbox, draft.fork = latest.inbox, Fork(latest.head.checkpoint.seq + 1, entries)
    was_mid_run = bool(head.tasks) and not journal.open
    draft.status = standing_of(draft, Work.ABORTED if was_mid_run else Work.SETTLED, draft.now()).status
    return draft


def stage_branch(draft: Draft, fork: Fork) -> None:
    """Stage the branch's first checkpoint and its copy of the journal, in which each pause has a new token."""
    head, last_entry = draft.head, draft.head.checkpoint.last_entry
    draft.begin_superstep(head.values, None, head.tasks)
    draft.checkpoints[-1] = head.checkpoint = head.checkpoint._replace(last_entry=last_entry)
    now, entries = draft.now(), [Entry.load(row) for row in fork.entries]
    tokens = iter(new_tokens(sum(entry.kind == kinds.PAUSE for entry in entries), draft.row.uid, head.checkpoint.scope))
    for entry in entries:
        if entry.kind == kinds.PAUSE:
            entry = entry._replace(value=Wait.load(entry.value).opened(next(tokens), now).dump())
        draft.stage(entry._replace(scope=head.checkpoint.scope))
    if draft.journal.mail_waits:  # only a run can watch for mail
        draft.row = draft.row._replace(due_at=now)


def checkpoint_seq(row: ThreadRow, checkpoint_id: object) -> int:
    match = isinstance(checkpoint_id, str) and re.fullmatch(f"{row.uid:016x}-([0-9]{{1,18}})", checkpoint_id)
    if not match:
        raise _no_checkpoint(row, checkpoint_id)
    return int(match[1])


def _no_checkpoint(row: ThreadRow, checkpoint_id: object) -> ThreadStateError:
    return ThreadStateError(
        f'thread "{row.thread_id}" has no checkpoint "{str(checkpoint_id)[:60]}"; '
        "take a checkpoint_id from its history (prune removes old ones)"
    )
