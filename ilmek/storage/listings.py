"""What users see of stored rows: pauses, threads and journal entries. None of it needs the application's code."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json, to_json

from ilmek.state import plain_json
from ilmek.storage.details import details_of
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.fold import read_journal
from ilmek.storage.journal.paths import node_of
from ilmek.storage.journal.waits import Wait
from ilmek.storage.rows import EntryRow, ThreadRow
from ilmek.storage.status import Status, status_of

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LISTED_KINDS = kinds.KEYED_KINDS - kinds.OPEN_KINDS


class _Listing(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Pending(_Listing):
    """An open pause. Answer it by `token`, which names this asking and no other."""

    key: str
    id: str
    token: str
    node: str
    thread_id: str
    payload: Any
    answer_schema: dict[str, Any] | None
    created_at: datetime
    deadline: datetime | None = None
    rejected: str | None = None
    assignees: list[str] | None = None
    exclude: list[str] = []

    def __hash__(self) -> int:  # a frozen model would hash the lists too
        return hash(self.token)


class ThreadInfo(_Listing):
    """A thread without its state. `due_at` is when a worker should next look at it."""

    thread_id: str
    graph: str
    version: int
    status: Status
    error: str | None
    crashes: int
    created_at: datetime
    updated_at: datetime
    due_at: datetime | None
    priority: int = 0
    started_by: str | None = None
    labels: dict[str, str] = {}

    def __hash__(self) -> int:  # a frozen model would hash `labels` too, which is a dict
        return hash((self.thread_id, self.updated_at))


class JournalEntry(_Listing):
    """One thing that a task did or was told. `value` is its JSON form.

    `payload` is the question that an answer was for, and `by` who answered, or recorded a step by hand. Any other call
    that was given `by` is listed under no task, with its name as `kind`.
    """

    node: str
    task: str
    key: str
    kind: str
    value: Any
    payload: Any = None
    at: datetime
    by: str | None = None
    token: str | None = None  # of the pause that this entry closed
    retries: int = 0  # the step's failed attempts after which another was due
    is_undo: bool = False


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def to_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def pending_of(wait: Wait, thread_id: str) -> Pending:
    return Pending(
        key=wait.key,
        id=wait.id,
        token=wait.token,
        node=wait.node,
        thread_id=thread_id,
        payload=_own_copy(wait.payload),
        answer_schema=_own_copy(wait.answer_schema),
        created_at=to_datetime(wait.created_at),
        deadline=None if wait.deadline is None else to_datetime(wait.deadline),
        rejected=wait.rejected,
        assignees=list(wait.assignees) or None,
        exclude=list(wait.exclude),
    )


def _own_copy(data: Any) -> Any:
    """The caller may change it, and the `Wait` may be cached."""
    return from_json(to_json(data)) if isinstance(data, dict | list) else data


def info_of(row: ThreadRow, now: int) -> ThreadInfo:
    details = details_of(row)
    # Not validated, so that a status which newer code has added does not break a whole listing.
    return ThreadInfo.model_construct(
        thread_id=row.thread_id,
        graph=row.graph,
        version=row.version,
        status=status_of(row, now),
        error=row.error,
        crashes=row.crashes,
        created_at=to_datetime(row.created_at),
        updated_at=to_datetime(row.updated_at),
        due_at=None if row.due_at is None else to_datetime(row.due_at),
        priority=details.get("priority", 0),
        started_by=details.get("started_by"),
        labels=dict(details.get("labels", ())),
    )


def entries_of(rows: Sequence[EntryRow]) -> Iterator[JournalEntry]:
    listed: set[int] = set()  # a fork copies entries with their `seq`, but each happened once
    for _, scope in groupby(rows, attrgetter("scope")):
        folded = read_journal(stored := list(scope))
        shown = [row for entries in folded.tasks.values() for row in entries.values() if row.kind in _LISTED_KINDS]
        others = (Entry.load(row) for row in stored if row.kind.startswith((kinds.FORGOTTEN, kinds.SIGNED)))
        shown += [row for row in others if row.kind == kinds.SIGNED or row.details.get("by_hand")]
        retries = Counter((row.task, row.key) for row in stored if row.kind.startswith(kinds.RETRYING))
        undos = {(row.task, key) for row in shown for key in row.details.get("undos", ())}
        for row in sorted(shown, key=attrgetter("seq")):
            if row.seq not in listed and (row.task, row.key) not in folded.held:
                listed.add(row.seq)
                wait = folded.asked.get((row.task, row.key))
                yield JournalEntry(
                    node=node_of(row.task),
                    task=row.task,
                    key=row.key,
                    kind={kinds.UNTYPED: kinds.STEP, kinds.SIGNED: row.key}.get(row.kind, row.kind),
                    value=plain_json(row.value),
                    payload=wait.payload if wait else None,
                    at=to_datetime(row.at),
                    by=row.details.get("by"),
                    token=(wait.token or None) if wait else None,
                    retries=retries[row.task, row.key],
                    is_undo=(row.task, row.key) in undos,
                )
