"""What callers are shown of a draft."""

from collections.abc import Sequence
from typing import Any

from ilmek.graphs.routing import Task, task_names
from ilmek.results import Result, Thread, later
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.reports import failure_of
from ilmek.storage.listings import pending_of
from ilmek.storage.status import Status
from ilmek.storage.stopping.marks import is_stopped
from ilmek.storage.streams.cursors import standing_mark


def result_of(draft: Draft, run_id: str, status: Status | None = None, *, now: int | None = None) -> Result[Any]:
    """Given `now`, pauses that are past their deadline are left out."""
    pauses, thread_id = draft.journal.pauses(now) if draft.journal.tokens else {}, draft.row.thread_id
    return Result(
        status=status or draft.status,
        state=draft.head.values.view(),
        pending=later(lambda: [pending_of(wait, thread_id) for wait in pauses.values()]) if pauses else [],
        thread_id=thread_id,
        run_id=run_id,
        checkpoint_id=head_id(draft),
        cursor=_cursors(draft)[0] if draft.head.graph.publish else 0,
    )


def thread_of(draft: Draft) -> Thread[Any]:
    row = draft.row
    cursor, start_cursor = _cursors(draft) if draft.head.graph.publish else (0, 0)
    return Thread(
        status=draft.status,
        state=draft.head.values.view(),
        pending=[pending_of(wait, row.thread_id) for wait in draft.journal.pauses(draft.now()).values()],
        next=unfinished_nodes(draft.head.tasks, draft.journal),
        error=row.error,
        failure=failure_of(row, draft.journal),
        thread_id=row.thread_id,
        checkpoint_id=head_id(draft),
        cursor=cursor,
        start_cursor=start_cursor,
    )


def _cursors(draft: Draft) -> tuple[int, int]:
    if draft.store is None:
        return 0, 0
    scope = draft.head.checkpoint.scope
    mark = standing_mark(draft.row, scope, draft.now())
    return mark.state_cursor(scope), mark.start_cursor


def finished_as(draft: Draft) -> Status:
    """How work with no task left ends, before its release. The thread itself is `queued` if an input waits."""
    return "cancelled" if is_stopped(draft.row) else "done"


def unfinished_nodes(tasks: Sequence[Task], journal: Journal) -> list[str]:
    outcomes = [journal.outcome(name) for name in task_names(tasks)]
    return [task.node for task, end in zip(tasks, outcomes, strict=True) if not end or end.kind != kinds.RESULT]


def head_id(draft: Draft) -> str:
    return checkpoint_id(draft.row.uid, draft.head.checkpoint.seq)


def checkpoint_id(uid: int, seq: int) -> str:
    return f"{uid:016x}-{seq}"
