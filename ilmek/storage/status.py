"""A thread's status, and when a worker should look at it. Every writer asks `standing`; none names a status."""

from enum import Enum, auto
from typing import Literal, NamedTuple, cast, get_args

from ilmek.storage.rows import ThreadRow

Status = Literal["done", "interrupted", "sleeping", "queued", "running", "stalled", "error", "aborted", "cancelled"]

STATUSES: tuple[Status, ...] = get_args(Status)
FINISHED: tuple[Status, ...] = ("done", "cancelled")
FAILED: tuple[Status, ...] = ("error", "aborted", "stalled")


class Work(Enum):
    """What last happened to a thread's work."""

    CLAIMED = auto()  # a run took it
    HANDED_OFF = auto()  # it was left for a worker
    SETTLED = auto()  # it went as far as it can: to its end, or to its waits
    FAILED = auto()
    ABORTED = auto()  # its caller cut it off
    CANCELLED = auto()  # it was dropped


class Facts(NamedTuple):
    work: Work
    now: int
    due_at: int | None = None  # as stored, if the work is unchanged: the end of its lease, or when it was handed off
    is_held: bool = False  # a run has a lease on it that has not lapsed
    has_tasks: bool = False
    has_pauses: bool = False
    first_deadline: int | None = None
    has_inputs: bool = False  # they wait for the work to end


class Standing(NamedTuple):
    status: Status
    due_at: int | None


def standing(facts: Facts) -> Standing:
    work, due_at = facts.work, facts.now if facts.due_at is None else facts.due_at
    if work is Work.CLAIMED:
        return Standing("running" if facts.is_held else "stalled", due_at)
    if facts.has_inputs and not facts.has_tasks and work in (Work.SETTLED, Work.CANCELLED):
        work = Work.HANDED_OFF
    if work is Work.SETTLED:
        if not facts.has_tasks:
            return Standing("done", None)
        return Standing("interrupted" if facts.has_pauses else "sleeping", facts.first_deadline)
    if work is Work.HANDED_OFF:
        return Standing("queued", due_at)
    if work is Work.FAILED:
        return Standing("error", None)
    return Standing("aborted" if work is Work.ABORTED else "cancelled", None)


_WORK: dict[str, Work] = {
    **dict.fromkeys(("running", "stalled"), Work.CLAIMED),
    **dict.fromkeys(("done", "interrupted", "sleeping"), Work.SETTLED),
    "queued": Work.HANDED_OFF,
    "error": Work.FAILED,
    "aborted": Work.ABORTED,
    "cancelled": Work.CANCELLED,
}


def work_of(status: str) -> Work:
    return _WORK[status]


def status_of(row: ThreadRow, now: int) -> Status:
    """The status of a stored row. Time changes only one: a lease may have lapsed since it was written."""
    if row.status != "running":
        return cast(Status, row.status)
    is_held = row.lease is not None and row.due_at is not None and row.due_at > now
    return standing(Facts(Work.CLAIMED, now, row.due_at, is_held)).status
