"""The storage that `publish=True` needs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ilmek.storage.extensions import Attachment, Extension


class EventRow(NamedTuple):
    """A batch of one run's events."""

    cursor: int  # of its last event
    ended_at: int | None  # the time, if the run ends with it
    events: str


class EventBatch(NamedTuple):
    """What a run writes under its lease."""

    uid: int
    lease: str
    rows: Sequence[EventRow]


class EventPage(NamedTuple):
    """Some of a thread's events, with what its row said at the same instant."""

    uid: int
    revision: int
    floor: int  # the events up to this cursor have been dropped
    rows: Sequence[EventRow]


class StoredEvents(Extension):
    """Keeps the events of each thread in order. It needs `Attachments` and `DetailedRows`; `drop_thread` drops them."""

    description = "stored events"

    @abstractmethod
    def adding(self, uid: int, rows: Sequence[EventRow]) -> Attachment:
        """Stores these rows. One whose cursor the thread already has is left out."""

    @abstractmethod
    async def read_events(self, thread_id: str, *, after: int, limit: int) -> EventPage | None:
        """The first rows above both `after` and the floor, by cursor; `None` if there is no such thread."""

    async def read_pages(self, wanted: Sequence[tuple[str, int]], *, limit: int) -> Sequence[EventPage | None]:
        """As `read_events`, for each thread id and cursor. Override it if that can take one round trip."""
        return [await self.read_events(thread_id, after=after, limit=limit) for thread_id, after in wanted]

    async def write_batches(self, batches: Sequence[EventBatch]) -> Sequence[bool]:
        """Store many threads' rows at once, each only if its lease is held, and say which. Any may be left out."""
        return [False] * len(batches)

    @abstractmethod
    async def read_ends(self, *, age: int, uid: int | None, limit: int) -> Sequence[tuple[int, int]]:
        """The `uid` and `cursor` of some rows whose `ended_at` is `age` ago or more, in one thread or in any."""

    @abstractmethod
    async def drop_events(self, uid: int, *, through: int, limit: int) -> int:
        """Raise the floor to `through`, and then delete the oldest `limit` rows up to there; say how many."""
