"""Telling a late or mistaken answer why it was not taken."""

import asyncio
import time
from collections.abc import Collection

from ilmek.errors import ResumeError, ResumeReason
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import retrying
from ilmek.storage.damage import reading
from ilmek.storage.journal.fates import Fate, fate_of, scope_of
from ilmek.storage.status import FINISHED

_LONGEST_WAIT = 3.0  # seconds; a run that has not reached the answer by then is busy with something else
_IN_WORDS: dict[ResumeReason, str] = {
    "unknown": "it is unknown",
    "answered": "it was already answered",
    "expired": "it has expired, since its deadline has passed",
    "withdrawn": "it was withdrawn, since the thread went on without it or asks something else now",
}


class NotOpen(Exception):
    """An answer names no open pause. A request does no I/O, so admission catches this and calls `explain`."""

    def __init__(self, name: object, advice: str) -> None:
        self.name = name  # `None` for a bare answer
        self.advice = advice


def no_such_pause(name: object, thread_id: str) -> str:
    if name is None:
        return "the last pause takes no answer"
    return f'"{str(name)[:300]}" names no open pause of thread "{thread_id}"'


async def explain(refusal: NotOpen, draft: Draft, store: Checkpointer) -> ResumeError:
    name, thread_id = refusal.name, draft.row.thread_id
    reason: ResumeReason
    if any(name in (None, wait.id, wait.token) for wait in draft.journal.pauses().values()):
        reason = "expired"
    elif (fate := await _read_fate(draft, store, name)) is None:
        reason = "unknown"
    else:
        reason = fate.reason or "withdrawn"  # no entry closed it, so its superstep was dropped, as by `cancel`
    if name is not None and reason != "unknown" and draft.status in FINISHED:
        refusal.advice = f'The thread has status "{draft.status}" and no open pause'
    if name is None and reason == "unknown":
        return ResumeError(f"there is nothing to answer. {refusal.advice}")
    return ResumeError(
        f"{no_such_pause(name, thread_id)}: {_IN_WORDS[reason]}. No answer was stored. {refusal.advice}", reason=reason
    )


def lost_race(thread_id: str, reason: ResumeReason) -> ResumeError:
    return ResumeError(
        f'the answer came too late for its pause on thread "{thread_id}": {_IN_WORDS[reason]}', reason=reason
    )


async def wait_for_fate(draft: Draft, store: Checkpointer, tokens: Collection[str]) -> None:
    """Wait until the live run takes one of these stored answers. Raise if it has closed all of their pauses."""
    if holder := local_of(store).holders.get(draft.row.lease):
        holder.nudge()
    give_up, gap = time.monotonic() + _LONGEST_WAIT, 0.002
    while time.monotonic() < give_up:
        await asyncio.sleep(gap)
        gap = min(gap * 2, 0.1)
        row = (await retrying(store, store.read_thread, draft.row.thread_id)).thread
        rows = await retrying(store, store.read_entries, draft.row.uid, scope=draft.head.checkpoint.scope)
        with reading(draft.row.thread_id):
            fates = [fate_of(rows, token) or Fate(None) for token in tokens]
        if any(fate.was_heard for fate in fates):
            return
        if all(fate.is_cut_off or fate.reason in ("withdrawn", "expired") for fate in fates):
            raise lost_race(draft.row.thread_id, "expired" if fates[0].reason == "expired" else "withdrawn")
        if row is None or row.lease != draft.row.lease:
            return


async def _read_fate(draft: Draft, store: Checkpointer, name: object) -> Fate | None:
    rows = await retrying(store, store.read_entries, draft.row.uid, scope=scope_of(name))
    with reading(draft.row.thread_id):
        return fate_of(rows, name)
