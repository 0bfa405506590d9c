"""What the public calls give back. Each `state` is read-only."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, cast

from typing_extensions import TypeVar

from ilmek.storage.journal.reports import Failure
from ilmek.storage.listings import Pending
from ilmek.storage.status import Status

S = TypeVar("S", default=Any)
T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Generic[S]):
    """How a run left its thread. `state` is as last committed, and `pending` is in task order."""

    status: Status
    state: S
    pending: list[Pending]
    thread_id: str
    run_id: str
    checkpoint_id: str
    cursor: int = 0  # subscribe after it for the events that `state` does not yet hold


@dataclass(frozen=True, slots=True, kw_only=True)
class Thread(Generic[S]):
    """A thread as it is now. `next` has the node of each unfinished task, and `error` the cause of a failure."""

    status: Status
    state: S
    pending: list[Pending]
    next: list[str]
    error: str | None
    thread_id: str
    checkpoint_id: str
    failure: Failure | None = None
    cursor: int = 0  # subscribe after it for the events that `state` does not yet hold
    start_cursor: int = 0  # or after this, for all those of the work that is queued or running


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot(Generic[S]):
    """A thread as it was at one checkpoint. `pending` has the pauses that were open then."""

    checkpoint_id: str
    parent_id: str | None
    state: S
    next: list[str]
    pending: list[Pending]
    at: datetime


class _Later(NamedTuple):
    make: Callable[[], object]


def later(make: Callable[[], T]) -> T:
    """A lazy value for `Snapshot.state` or `Result.pending`: `make` is called when the field is first read."""
    return cast(T, _Later(make))


class _MadeWhenRead:
    """Wraps a slot that may hold a `_Later`."""

    def __init__(self, slot: Any) -> None:
        self._slot = slot

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if type(value := self._slot.__get__(instance, owner)) is _Later:
            self._slot.__set__(instance, value := value.make())
        return value

    def __set__(self, instance: object, value: object) -> None:
        self._slot.__set__(instance, value)


# These are lazy because they are costly: a view copies the state's dataclasses, and there may be thousands of pauses.
Snapshot.state = _MadeWhenRead(vars(Snapshot)["state"])  # type: ignore[misc]
Result.pending = _MadeWhenRead(vars(Result)["pending"])  # type: ignore[misc,assignment]
