"""Tags and records of pauses, for the backend that keeps threads in this process."""

import heapq
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Protocol, TypeVar

from ilmek.storage.extensions import Attachment
from ilmek.storage.people.records import PauseRecords
from ilmek.storage.people.tags import TagQuery, TagRow, Tags
from ilmek.storage.rows import EntryRow, PauseRow, ThreadRow
from ilmek.storage.status import status_of

Row = TypeVar("Row")


class StoredThread(Protocol):
    row: ThreadRow
    journals: dict[int, dict[int, EntryRow]]  # by scope and `seq`


class MemoryTags(Tags):
    """It reads the backend's own dicts, under the backend's lock."""

    def __init__(
        self,
        lock: threading.Lock,
        now: Callable[[], int],
        threads: Mapping[str, StoredThread],
        pauses: Mapping[str, PauseRow],
        attachment: Callable[[Callable[[], object]], Attachment],
    ) -> None:
        self._lock, self._now, self._threads, self._pauses, self._attachment = lock, now, threads, pauses, attachment
        self._names: dict[str, set[str]] = {}  # by tag
        self._tags: dict[int, dict[str, set[str]]] = {}  # by uid and name

    def tagging(self, rows: Sequence[TagRow]) -> Attachment:
        return self._attachment(partial(self._add, rows))

    def untagging(self, uid: int, name: str, tags: Sequence[str] | None = None) -> Attachment:
        return self._attachment(partial(self._remove, uid, name, tags))

    def drop_thread(self, uid: int) -> None:
        for name in list(self._tags.get(uid, ())):
            self._remove(uid, name, None)
        self._tags.pop(uid, None)

    async def read_threads(
        self, query: TagQuery, *, graph: str | None, status: str | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        with self._lock:
            now = self._now()
            rows = (thread.row for thread in self._matching(query, self._threads))
            found = (row for row in rows if graph in (None, row.graph) and status in (None, status_of(row, now)))
            return now, _page(found, attrgetter("created_at", "thread_id"), query)

    async def read_pauses(
        self, query: TagQuery, *, graph: str | None, node: str | None, thread_id: str | None
    ) -> Sequence[PauseRow]:
        with self._lock:
            now = self._now()
            found = (
                row
                for row in self._matching(query, self._pauses)
                if graph in (None, row.graph) and node in (None, row.node) and thread_id in (None, row.thread_id)
                if row.deadline is None or row.deadline > now
            )
            return _page(found, attrgetter("created_at", "token"), query)

    def _add(self, rows: Sequence[TagRow]) -> None:
        for uid, name, tag, _ in rows:
            self._names.setdefault(tag, set()).add(name)
            self._tags.setdefault(uid, {}).setdefault(name, set()).add(tag)

    def _remove(self, uid: int, name: str, tags: Sequence[str] | None) -> None:
        if (own := self._tags.get(uid, {}).get(name)) is None:
            return
        for tag in own.intersection(own if tags is None else tags):
            own.remove(tag)
            self._names[tag].remove(name)
            if not self._names[tag]:
                del self._names[tag]
        if not own:
            del self._tags[uid][name]

    def _matching(self, query: TagQuery, rows: Mapping[str, Row]) -> Iterator[Row]:
        unwanted, *wanted = (
            [self._names[tag] for tag in tags if tag in self._names] for tags in (query.unwanted, *query.wanted)
        )
        wanted.sort(key=lambda sets: sum(map(len, sets)))
        for name in set().union(*wanted[0]) if wanted else rows:
            has_all = all(any(name in each for each in sets) for sets in wanted[1:])
            if has_all and name in rows and not any(name in each for each in unwanted):
                yield rows[name]


class MemoryPauseRecords(PauseRecords):
    def __init__(
        self, lock: threading.Lock, threads: Mapping[int, StoredThread], pauses: Mapping[str, PauseRow]
    ) -> None:
        self._lock, self._threads, self._pauses = lock, threads, pauses

    async def read_pause(self, token: str) -> PauseRow | None:
        return self._pauses.get(token)

    async def read_thread_id(self, uid: int) -> str | None:
        thread = self._threads.get(uid)
        return thread.row.thread_id if thread else None

    async def drop_entries(self, uid: int, *, before: int, limit: int, spared: Sequence[str]) -> int:
        with self._lock:
            journals = self._threads[uid].journals if uid in self._threads else {}
            old = (row for scope, rows in journals.items() if scope < before for row in rows.values())
            dropped = list(islice((row for row in old if row.kind not in spared), limit))
            for row in dropped:
                del journals[row.scope][row.seq]
                if not journals[row.scope]:
                    del journals[row.scope]
            return len(dropped)


def _page(rows: Iterable[Row], order: Callable[[Row], tuple[int, str]], query: TagQuery) -> list[Row]:
    after = query.after
    if query.newest_first:
        return heapq.nlargest(query.limit, (row for row in rows if after is None or order(row) < after), key=order)
    return heapq.nsmallest(query.limit, (row for row in rows if after is None or order(row) > after), key=order)
