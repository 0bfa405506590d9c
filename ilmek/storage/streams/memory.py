"""Stored events in this process."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from ilmek.storage.extensions import Attachment
from ilmek.storage.rows import ThreadRow
from ilmek.storage.streams.port import EventPage, EventRow, StoredEvents


@dataclass(slots=True)
class _Stream:
    floor: int = 0
    rows: list[EventRow] = field(default_factory=list)

    def count_through(self, cursor: int) -> int:
        return bisect_right(self.rows, cursor, key=attrgetter("cursor"))


class MemoryEvents(StoredEvents):
    """`attachment` makes a function run under the backend's `lock`, with a write that is accepted."""

    def __init__(
        self,
        lock: threading.Lock,
        now: Callable[[], int],
        row_of: Callable[[str], ThreadRow | None],
        attachment: Callable[[Callable[[], object]], Attachment],
    ) -> None:
        self._lock = lock
        self._now = now
        self._row_of = row_of
        self._attachment = attachment
        self._streams: dict[int, _Stream] = {}

    def adding(self, uid: int, rows: Sequence[EventRow]) -> Attachment:
        def add() -> None:
            stream = self._streams.setdefault(uid, _Stream())
            for row in rows:
                place = stream.count_through(row.cursor)
                if not place or stream.rows[place - 1].cursor != row.cursor:
                    stream.rows.insert(place, row)

        return self._attachment(add)

    async def read_events(self, thread_id: str, *, after: int, limit: int) -> EventPage | None:
        with self._lock:
            if (thread := self._row_of(thread_id)) is None:
                return None
            stream = self._streams.get(thread.uid) or _Stream()
            first = stream.count_through(max(after, stream.floor))
            return EventPage(thread.uid, thread.revision, stream.floor, stream.rows[first : first + limit])

    async def read_ends(self, *, age: int, uid: int | None, limit: int) -> Sequence[tuple[int, int]]:
        with self._lock:
            latest = self._now() - age
            owners = self._streams.keys() if uid is None else self._streams.keys() & {uid}
            ends = (
                (owner, row.cursor)
                for owner in owners
                for row in self._streams[owner].rows
                if row.ended_at is not None and row.ended_at <= latest
            )
            return list(islice(ends, limit))

    async def drop_events(self, uid: int, *, through: int, limit: int) -> int:
        with self._lock:
            if (stream := self._streams.get(uid)) is None:
                return 0
            stream.floor, count = max(stream.floor, through), min(stream.count_through(through), limit)
            del stream.rows[:count]
            return count

    def drop_thread(self, uid: int) -> None:
        """Under the lock."""
        self._streams.pop(uid, None)
