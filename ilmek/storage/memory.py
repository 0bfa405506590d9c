"""The backend that keeps threads in this process."""

import asyncio
import heapq
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from ilmek.aio import Courtesy
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.details import DetailedRows
from ilmek.storage.extensions import Attachment, CarriedAttachments, Extension, JournalTails, carried, overrides_reading
from ilmek.storage.hints import HintRelay
from ilmek.storage.mail.memory import MemoryInputs, MemoryMailboxes, MemoryParents
from ilmek.storage.people.memory import MemoryPauseRecords, MemoryTags
from ilmek.storage.queue.memory import MemoryQueue
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, PauseRow, ThreadRow, Transition, new_row
from ilmek.storage.status import status_of
from ilmek.storage.streams.memory import MemoryEvents
from ilmek.storage.upkeep.backlog import ListedBacklogs

Row = TypeVar("Row")
_seq = attrgetter("seq")


@dataclass(slots=True)
class _Thread:
    row: ThreadRow
    checkpoints: list[CheckpointRow] = field(default_factory=list)
    journals: dict[int, dict[int, EntryRow]] = field(default_factory=dict)
    requests: set[str] = field(default_factory=set)
    courtesy: Courtesy = field(default_factory=Courtesy)

    def count_before(self, seq: int | None) -> int:
        return len(self.checkpoints) if seq is None else bisect_left(self.checkpoints, seq, key=_seq)

    def chain(self, start: int, stop: int) -> list[CheckpointRow]:
        while 0 < start < stop and not self.checkpoints[start].is_snapshot:
            start -= 1
        return self.checkpoints[start:stop]

    def journal(self, scope: int, first: int = 0) -> list[EntryRow]:
        if (entries := self.journals.get(scope)) is None:
            return []
        seqs = sorted(entries)
        return [entries[seq] for seq in seqs[bisect_left(seqs, first) if first else 0 :]]

    def add(self, entries: Sequence[EntryRow], checkpoints: Sequence[CheckpointRow]) -> None:
        for entry in entries:
            if (journal := self.journals.get(entry.scope)) is None:
                journal = self.journals[entry.scope] = {}
            journal.setdefault(entry.seq, entry)
        for checkpoint in checkpoints:
            if not self.checkpoints or self.checkpoints[-1].seq < checkpoint.seq:
                self.checkpoints.append(checkpoint)
            elif self.checkpoints[self.count_before(checkpoint.seq)].seq != checkpoint.seq:
                insort(self.checkpoints, checkpoint)


class InMemoryCheckpointer(Checkpointer):
    """Keeps threads until the process ends, as the same JSON and under the same rules as a database."""

    def __init__(self, *, lease: float = 30.0) -> None:
        super().__init__(lease=lease)
        self._lock = threading.Lock()  # event loops in several threads may share one checkpointer
        self._by_id: dict[str, _Thread] = {}
        self._by_uid: dict[int, _Thread] = {}
        self._pauses: dict[str, PauseRow] = {}
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._tags = MemoryTags(self._lock, self._now, self._by_id, self._pauses, MemoryAttachment)
        self._records = MemoryPauseRecords(self._lock, self._by_uid, self._pauses)
        self._events = MemoryEvents(self._lock, self._now, self._row_of, MemoryAttachment)
        self._queue = MemoryQueue(self)
        self._mailboxes = MemoryMailboxes(self._lock, self._now, self._by_id, MemoryAttachment, self._queue.place)
        self._inputs = MemoryInputs(self._lock, MemoryAttachment)
        self._parents = MemoryParents(self._now, self._by_uid, MemoryAttachment, self._queue.place)

    def extensions(self) -> Iterable[Extension]:
        tails = () if overrides_reading(self, InMemoryCheckpointer) else (_JournalTails(self),)
        mail = self._mailboxes, self._inputs, self._parents
        return (
            CarriedAttachments(self),
            DetailedRows(),
            HintRelay(),
            self._events,
            self._tags,
            self._records,
            ListedBacklogs(self),
            self._queue,
            *mail,
            *tails,
        )

    def _now(self) -> int:
        return (self._epoch + time.monotonic_ns()) // 1000

    def _row_of(self, thread_id: str) -> ThreadRow | None:
        thread = self._by_id.get(thread_id)
        return thread.row if thread else None

    def _lease_end(self) -> int:
        return self._now() + round(self.lease * 1e6)

    async def read_thread(self, thread_id: str) -> Loaded:
        return Loaded(self._now(), self._row_of(thread_id))

    async def read_state(
        self, thread_id: str, *, at: int | None = None, known: int | None = None, request_id: str | None = None
    ) -> Loaded:
        return self._read_state(thread_id, at, known, request_id)

    def _read_state(
        self, thread_id: str, at: int | None, known: int | None, request_id: str | None, since: tuple[int, int] = (0, 0)
    ) -> Loaded:
        with self._lock:
            thread = self._by_id.get(thread_id)
            if thread is None:
                return Loaded(self._now(), None)
            seen = request_id in thread.requests
            stop = thread.count_before(None if at is None else at + 1)
            if not stop or at not in (None, thread.checkpoints[stop - 1].seq):
                return Loaded(self._now(), thread.row, request_seen=seen)
            last = thread.checkpoints[stop - 1]
            chain = [last] if last.seq == known else thread.chain(stop - 1, stop)
            entries = thread.journal(last.scope, since[1] if last.scope == since[0] else 0)
            return new_row(Loaded, (self._now(), thread.row, chain, entries, seen))

    async def read_checkpoints(self, uid: int, *, before: int | None, limit: int) -> Sequence[CheckpointRow]:
        with self._lock:
            if (thread := self._by_uid.get(uid)) is None:
                return []
            stop = thread.count_before(before)
            return thread.chain(max(stop - limit, 0), stop)

    async def read_entries(self, uid: int, *, scope: int | None = None) -> Sequence[EntryRow]:
        with self._lock:
            if (thread := self._by_uid.get(uid)) is None:
                return []
            scopes = sorted(thread.journals) if scope is None else [scope]
            return [entry for each in scopes for entry in thread.journal(each)]

    async def read_threads(
        self, *, graph: str | None, status: str | None, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        with self._lock:
            now = self._now()
            rows = (thread.row for thread in self._by_id.values())
            found = (row for row in rows if graph in (None, row.graph) and status in (None, status_of(row, now)))
            return now, _page(found, attrgetter("created_at", "thread_id"), limit, after)

    async def read_due(
        self, graph: str, *, version: int, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        with self._lock:
            now = self._now()
            rows = (thread.row for thread in self._by_id.values() if thread.row.graph == graph)
            found = (row for row in rows if row.version <= version and row.due_at is not None and row.due_at <= now)
            return now, _page(found, attrgetter("due_at", "thread_id"), limit, after)

    async def read_pauses(
        self, *, graph: str | None, node: str | None, thread_id: str | None, limit: int, after: tuple[int, str] | None
    ) -> Sequence[PauseRow]:
        with self._lock:
            now = self._now()
            found = (
                row
                for row in self._pauses.values()
                if graph in (None, row.graph) and node in (None, row.node) and thread_id in (None, row.thread_id)
                if row.deadline is None or row.deadline > now
            )
            return _page(found, attrgetter("created_at", "token"), limit, after)

    async def count_checkpoints(self, uid: int, *, before: int) -> int:
        with self._lock:
            thread = self._by_uid.get(uid)
            return thread.count_before(before) if thread else 0

    async def write_transition(self, transition: Transition) -> bool:
        return self._transition(transition, carried(self, transition.thread.uid, transition.thread.revision))

    def _transition(self, transition: Transition, attachments: Sequence[Attachment]) -> bool:
        row = transition.thread
        with self._lock:
            thread = self._by_uid.get(row.uid)
            if thread is None and row.revision == 1 and row.thread_id not in self._by_id:
                thread = self._by_id[row.thread_id] = self._by_uid[row.uid] = _Thread(row._replace(lease=None))
            elif thread is None or not self._follows(transition, thread.row):
                return False
            if row.lease is not None:
                row = row._replace(due_at=thread.row.due_at if row.lease == thread.row.lease else self._lease_end())
            if row.due_at is not None or thread.row.due_at is not None:
                self._queue.place(row)
            thread.row = row
            thread.add(transition.entries, transition.checkpoints)
            for token in transition.closed:
                self._pauses.pop(token, None)
            for pause in transition.opened:
                self._pauses[pause.token] = pause
            if transition.request_id is not None:
                thread.requests.add(transition.request_id)
            if attachments:
                _apply(attachments)
            return True

    def _follows(self, transition: Transition, stored: ThreadRow) -> bool:
        if transition.if_lapsed and (stored.due_at is None or stored.due_at > self._now()):
            return False
        return stored.revision == transition.thread.revision - 1

    async def write_append(
        self, uid: int, lease: str, entries: Sequence[EntryRow], checkpoint: CheckpointRow | None = None
    ) -> bool:
        if (thread := self._by_uid.get(uid)) is None or thread.courtesy.is_due():
            await asyncio.sleep(0)  # let other tasks run, as they would with a database
        with self._lock:
            thread = self._by_uid.get(uid)
            if thread is None or thread.row.lease != lease:
                return False
            thread.add(entries, (checkpoint,) if checkpoint else ())
            if attachments := carried(self, uid, lease):
                _apply(attachments)
            return True

    async def write_renewal(self, uid: int, lease: str) -> bool:
        with self._lock:
            thread = self._by_uid.get(uid)
            if thread is None or thread.row.lease != lease:
                return False
            thread.row = thread.row._replace(due_at=self._lease_end())
            return True

    async def write_snapshot(self, uid: int, seq: int, state: str, tasks: str) -> None:
        with self._lock:
            if (thread := self._by_uid.get(uid)) and (index := thread.count_before(seq)) < thread.count_before(seq + 1):
                thread.checkpoints[index] = thread.checkpoints[index]._replace(
                    is_snapshot=True, state=state, tasks=tasks, parent=None
                )

    async def drop_checkpoints(self, uid: int, *, before: int, limit: int) -> int:
        with self._lock:
            if (thread := self._by_uid.get(uid)) is None:
                return 0
            stop = thread.count_before(before)
            del thread.checkpoints[max(stop - limit, 0) : stop]
            return min(stop, limit)

    async def drop_entries(self, uid: int, *, before: int, limit: int) -> int:
        with self._lock:
            if (thread := self._by_uid.get(uid)) is None:
                return 0
            dropped = 0
            for scope in [scope for scope in thread.journals if scope < before]:
                journal = thread.journals[scope]
                while journal and dropped < limit:
                    journal.popitem()
                    dropped += 1
                if not journal:
                    del thread.journals[scope]
            return dropped

    async def drop_thread(self, uid: int, *, revision: int | None = None) -> bool:
        with self._lock:
            thread = self._by_uid.get(uid)
            if thread is None or revision not in (None, thread.row.revision):
                return False
            del self._by_uid[uid], self._by_id[thread.row.thread_id]
            self._events.drop_thread(uid)
            self._queue.remove(thread.row)
            self._tags.drop_thread(uid)
            self._mailboxes.drop_thread(thread.row, spares_waiting=revision is not None)
            self._inputs.drop_thread(thread.row)
            for token in [token for token, row in self._pauses.items() if row.thread_id == thread.row.thread_id]:
                del self._pauses[token]
            return True


@dataclass(frozen=True, slots=True)
class MemoryAttachment(Attachment):
    """`apply` is called under the backend's lock once the write is accepted, and must not fail."""

    apply: Callable[[], object]


class _JournalTails(JournalTails):
    def __init__(self, backend: InMemoryCheckpointer) -> None:
        self._backend = backend

    async def read_state(
        self, thread_id: str, scope: int, first: int, *, known: int | None, request_id: str | None
    ) -> Loaded:
        return self._backend._read_state(thread_id, None, known, request_id, (scope, first))


def _apply(attachments: Sequence[Attachment]) -> None:
    for attachment in attachments:
        assert isinstance(attachment, MemoryAttachment)
        attachment.apply()


def _page(
    rows: Iterable[Row], order: Callable[[Row], tuple[int, str]], limit: int, after: tuple[int, str] | None
) -> list[Row]:
    return heapq.nsmallest(limit, (row for row in rows if after is None or order(row) > after), key=order)
