"""Mailboxes, waiting inputs and parents for the backend that keeps threads in this process."""

import heapq
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, Protocol

from ilmek.storage.children.parents import NUDGED, Parents, is_nudged
from ilmek.storage.commits import STAMP_LENGTH, STAMPS_KEPT
from ilmek.storage.details import details_of
from ilmek.storage.extensions import Attachment
from ilmek.storage.mail.extensions import Delivery, InputRow, Mailboxes, SignalRow, WaitingInputs
from ilmek.storage.rows import ThreadRow

Attach = Callable[[Callable[[], object]], Attachment]
"""Makes an attachment of a function, which the backend calls under its lock."""

_at = attrgetter("at")


class _Thread(Protocol):
    row: ThreadRow


@dataclass(slots=True)
class _Mailbox:
    waiting: dict[str, OrderedDict[str, SignalRow]] = field(default_factory=dict)  # by name and key
    set_aside: dict[str, SignalRow] = field(default_factory=dict)
    known: dict[str, tuple[int, str | None]] = field(default_factory=dict)  # each signal's `at` and request id, by key
    requests: set[str | None] = field(default_factory=set)
    watched: frozenset[str] = frozenset()
    count: int = 0
    last_at: int = 0


class MemoryMailboxes(Mailboxes):
    def __init__(
        self,
        lock: threading.Lock,
        now: Callable[[], int],
        threads: Mapping[str, _Thread],
        attach: Attach,
        place: Callable[[ThreadRow], None],
    ) -> None:
        self._place = place  # tells the queue of a changed row
        self._lock, self._now, self._threads, self._attach = lock, now, threads, attach
        self._boxes: dict[str, _Mailbox] = {}
        self._places: dict[str, tuple[_Mailbox, str]] = {}  # each waiting signal's mailbox and name, by key

    async def write_signal(
        self,
        thread_id: str,
        key: str,
        name: str,
        value: str,
        *,
        request_id: str | None,
        limit: int,
        sender: str | None = None,
    ) -> Delivery:
        with self._lock:
            box = self._box(thread_id)
            if key in box.known:
                return Delivery("stored")
            if request_id is not None and request_id in box.requests:
                return Delivery("repeated")
            if box.count >= limit:
                return Delivery("full")
            box.count, box.last_at = box.count + 1, max(self._now(), box.last_at + 1)
            box.waiting.setdefault(name, OrderedDict())[key] = SignalRow(key, name, value, box.last_at, sender=sender)
            box.known[key], self._places[key] = (box.last_at, request_id), (box, name)
            box.requests.add(request_id)
            if name not in box.watched:
                return Delivery("stored")
            box.watched = frozenset()
            thread = self._threads[thread_id]
            thread.row = _made_due(_stamped(thread.row, key), self._now())
            self._place(thread.row)
            return Delivery("stored", thread.row.graph)

    def _box(self, thread_id: str) -> _Mailbox:
        return self._boxes.get(thread_id) or self._boxes.setdefault(thread_id, _Mailbox())

    async def write_watch(self, thread_id: str, lease: str, names: Collection[str]) -> bool:
        with self._lock:
            if (thread := self._threads.get(thread_id)) is None or thread.row.lease != lease:
                return False
            self._box(thread_id).watched = frozenset(names)
            return True

    async def read_signals(self, thread_id: str, after: Mapping[str, int], limit: int) -> Sequence[SignalRow]:
        with self._lock:
            waiting = box.waiting if (box := self._boxes.get(thread_id)) else {}
            found: list[SignalRow] = []
            for name in after.keys() & waiting.keys():
                found += islice((row for row in waiting[name].values() if row.at > after[name]), limit)
            return sorted(found, key=_at)

    async def read_mailbox(self, thread_id: str, *, set_aside: bool, limit: int) -> tuple[int, Sequence[SignalRow]]:
        with self._lock:
            box = self._boxes.get(thread_id) or _Mailbox()
            rows = [row for each in ([box.set_aside] if set_aside else box.waiting.values()) for row in each.values()]
            return len(rows), heapq.nsmallest(limit, rows, key=_at)

    async def read_newest(self, thread_id: str) -> int | None:
        with self._lock:
            waiting = box.waiting if (box := self._boxes.get(thread_id)) else {}
            return max((next(reversed(rows.values())).at for rows in waiting.values()), default=None)

    async def read_mailboxes(self, *, after: str, limit: int) -> tuple[int, Sequence[str]]:
        with self._lock:
            return self._now(), heapq.nsmallest(limit, (each for each in self._boxes if each > after))

    def taking(self, keys: Sequence[str]) -> Attachment:
        def take() -> None:
            for key in keys:
                self._remove(key)

        return self._attach(take)

    def setting_aside(self, key: str, reason: str) -> Attachment:
        return self._attach(lambda: self._remove(key, reason))

    def _remove(self, key: str, reason: str | None = None) -> None:
        if key in self._places:
            box, name = self._places.pop(key)
            row, box.count = box.waiting[name].pop(key), box.count - 1
            if not box.waiting[name]:
                del box.waiting[name]
            if reason is not None:
                box.set_aside[key] = row._replace(reason=reason)

    async def drop_taken(self, thread_id: str, *, until: int) -> None:
        with self._lock:
            box = self._boxes.get(thread_id) or _Mailbox()
            for key, (at, request_id) in list(box.known.items()):
                if at <= until and request_id is None and key not in self._places and key not in box.set_aside:
                    del box.known[key]

    async def drop_unclaimed(self, thread_id: str, *, until: int) -> None:
        with self._lock:
            if thread_id in self._threads or (box := self._boxes.get(thread_id)) is None:
                return
            for key in [key for key, (at, _) in box.known.items() if at <= until]:
                self._remove(key)
                box.requests.discard(box.known.pop(key)[1])
            if not box.known:
                del self._boxes[thread_id]

    def drop_thread(self, row: ThreadRow, *, spares_waiting: bool) -> None:
        """Called under the lock."""
        if (box := self._boxes.get(row.thread_id)) is None:
            return
        if spares_waiting and box.count:
            box.known = {key: known for key, known in box.known.items() if key in self._places}
            box.requests = {request_id for _, request_id in box.known.values()}
            box.set_aside, box.watched = {}, frozenset()
            return
        for key in self._boxes.pop(row.thread_id).known:
            self._places.pop(key, None)


class MemoryInputs(WaitingInputs):
    def __init__(self, lock: threading.Lock, attach: Attach) -> None:
        self._lock, self._attach = lock, attach
        self._inputs: dict[int, dict[int, InputRow]] = {}  # by the thread's uid, and their number

    def adding(self, uid: int, row: InputRow) -> Attachment:
        return self._attach(lambda: self._inputs.setdefault(uid, {}).setdefault(row.number, row))

    def settling(self, uid: int, numbers: Sequence[int], outcome: str, checkpoint: int | None) -> Attachment:
        return self._attach(lambda: self._change(uid, numbers, value=None, outcome=outcome, checkpoint=checkpoint))

    def setting_aside(self, uid: int, number: int, outcome: str, reason: str) -> Attachment:
        return self._attach(lambda: self._change(uid, [number], outcome=outcome, reason=reason))

    def _change(self, uid: int, numbers: Sequence[int], **changes: Any) -> None:
        rows = self._inputs.get(uid, {})
        rows.update({number: rows[number]._replace(**changes) for number in numbers if number in rows})

    async def read_inputs(self, uid: int, *, first: int, limit: int) -> Sequence[InputRow]:
        with self._lock:
            rows = self._inputs.get(uid, {})
            numbers = range(first, next(reversed(rows), 0) + 1)
            return list(islice((rows[number] for number in numbers if number in rows), limit))

    async def find_input(self, uid: int, request_id: str) -> int | None:
        with self._lock:
            return next(
                (row.number for row in self._inputs.get(uid, {}).values() if row.request_id == request_id), None
            )

    async def drop_inputs(self, uid: int, *, last: int) -> None:
        with self._lock:
            if rows := self._inputs.get(uid):
                self._inputs[uid] = {n: row for n, row in rows.items() if n > last or row.value is not None}

    def drop_thread(self, row: ThreadRow) -> None:
        """Called under the lock."""
        self._inputs.pop(row.uid, None)


class MemoryParents(Parents):
    def __init__(
        self, now: Callable[[], int], threads: Mapping[int, _Thread], attach: Attach, place: Callable[[ThreadRow], None]
    ) -> None:
        self._now, self._threads, self._attach, self._place = now, threads, attach, place

    def nudging(self, uid: int, done: str | None = None) -> Attachment:
        def nudge() -> None:
            if (thread := self._threads.get(uid)) is not None:
                row = thread.row if is_nudged(thread.row) else _stamped(thread.row, NUDGED)
                is_awaited = done is None or done in details_of(row).get("awaited", [done])
                thread.row = _made_due(row, self._now()) if is_awaited else row
                self._place(thread.row)

        return self._attach(nudge)


def _stamped(row: ThreadRow, stamp: str) -> ThreadRow:
    stamps = (stamp[:STAMP_LENGTH] + row.stamps)[: STAMP_LENGTH * STAMPS_KEPT]
    return row._replace(revision=row.revision + 1, stamps=stamps)


def _made_due(row: ThreadRow, now: int) -> ThreadRow:
    return row._replace(due_at=min(row.due_at or now, now)) if row.status in ("sleeping", "interrupted") else row
