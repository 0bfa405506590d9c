"""What users see of stored rows: pauses, threads and journal entries. None of it needs the application's code."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from ilmek.storage import journal
from ilmek.storage.chain import read_journal
from ilmek.storage.rows import EntryRow, ThreadRow

Status = Literal["done", "interrupted", "sleeping", "queued", "running", "stalled", "error", "aborted", "cancelled"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LISTED_KINDS = journal.KEYED_KINDS - {journal.PAUSE, journal.TIMER}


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


class JournalEntry(_Listing):
    """One thing that a task did or was told. `value` is its JSON form; `payload` is what an answer was an answer to."""

    node: str
    task: str
    key: str
    kind: str
    value: Any
    payload: Any = None
    at: datetime


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def to_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def status_of(row: ThreadRow, now: int) -> Status:
    if row.status == "running" and (row.lease is None or row.due_at is None or row.due_at <= now):
        return "stalled"
    return cast(Status, row.status)


def pending_of(wait: journal.Wait, thread_id: str) -> Pending:
    return Pending(
        key=wait.key,
        id=wait.id,
        token=wait.token,
        node=wait.node,
        thread_id=thread_id,
        payload=wait.payload,
        answer_schema=wait.answer_schema,
        created_at=to_datetime(wait.created_at),
        deadline=None if wait.deadline is None else to_datetime(wait.deadline),
        rejected=wait.rejected,
    )


def info_of(row: ThreadRow, now: int) -> ThreadInfo:
    return ThreadInfo(
        thread_id=row.thread_id,
        graph=row.graph,
        version=row.version,
        status=status_of(row, now),
        error=row.error,
        crashes=row.crashes,
        created_at=to_datetime(row.created_at),
        updated_at=to_datetime(row.updated_at),
        due_at=None if row.due_at is None else to_datetime(row.due_at),
    )


def entries_of(rows: Sequence[EntryRow]) -> Iterator[JournalEntry]:
    listed: set[int] = set()  # a fork copies entries with their `seq`, but each happened once
    for _, scope in groupby(rows, attrgetter("scope")):
        folded = read_journal(list(scope))
        for row in sorted(row for entries in folded.tasks.values() for row in entries.values()):
            if row.kind in _LISTED_KINDS and row.seq not in listed:
                listed.add(row.seq)
                wait = folded.asked.get((row.task, row.key))
                yield JournalEntry(
                    node=journal.node_of(row.task),
                    task=row.task,
                    key=row.key,
                    kind=journal.STEP if row.kind == journal.UNTYPED else row.kind,
                    value=from_json(row.value),
                    payload=wait.payload if wait else None,
                    at=to_datetime(row.at),
                )
