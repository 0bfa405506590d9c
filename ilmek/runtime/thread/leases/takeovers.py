"""Ending a lease without its run's release, so that another run may take the thread."""

import logging
from contextlib import suppress

from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.metrics.instruments import current_metrics
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import next_revision, retrying
from ilmek.storage.details import with_details
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.queue.lanes import ASIDE
from ilmek.storage.rows import Loaded, Transition
from ilmek.storage.stopping.marks import handed_off
from ilmek.storage.streams.endings import commit_cutting_off

_PROGRESS_KINDS = frozenset({kinds.STEP, kinds.RETRYING, kinds.ANSWER, kinds.SIGNAL, kinds.JOINED, kinds.CHECKPOINT})


async def leave_to_others(draft: Draft, lease: str) -> None:
    """Queue a thread whose run has met a row that it has no key for. Left to stall, it would count as crashed."""
    store, thread_id = draft.store, draft.row.thread_id
    assert store is not None
    with suppress(StorageError):  # the lease lapses instead
        while True:
            now, row, *_ = await retrying(store, store.read_thread, thread_id)
            if row is None or row.lease != lease:
                return
            row = with_details(handed_off(row, "running", draft.head.checkpoint.scope), lane=ASIDE)
            queued = next_revision(row, status="queued", lease=None, due_at=now, updated_at=now)
            if await commit_cutting_off(store, Transition(queued), now, by_run=True):
                return


async def fence_out(store: Checkpointer, loaded: Loaded) -> None:
    """Take a lapsed lease away. Its holder may write until this commits, so the thread must be read again after."""
    row = loaded.thread
    assert row is not None
    done = sum(Entry.load(entry).kind in _PROGRESS_KINDS for entry in loaded.entries)
    progress = f"{loaded.checkpoints[-1].scope}:{done}"
    crashes = row.crashes + 1 if progress == row.progress else 1
    freed = next_revision(row, lease=None, crashes=crashes, progress=progress)
    if await commit_cutting_off(store, Transition(freed, if_lapsed=True), loaded.now, by_run=True):
        log(logging.WARNING, "taking over a thread whose lease has lapsed", thread_id=row.thread_id, run_id=row.lease)
        if metrics := current_metrics():
            metrics.count_takeover(row.graph)
