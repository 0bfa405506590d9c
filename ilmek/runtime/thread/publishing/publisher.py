"""Numbers a run's events and writes them in batches, beside its steps."""

import asyncio
import contextvars
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from ilmek.aio import outlast, start_task
from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import append, required
from ilmek.storage.extensions import Attachment
from ilmek.storage.hints import events_topic
from ilmek.storage.rows import ThreadRow
from ilmek.storage.streams.batches import dump_event, row_of
from ilmek.storage.streams.cursors import SPAN, mark_of
from ilmek.storage.streams.port import EventBatch, EventRow, StoredEvents
from ilmek.storage.streams.traffic import traffic_of

# In seconds. A run that ends before its first batch stores all with its release.
_FIRST_WAIT, _SPACING, _GAP_AFTER_FAILURE = 0.005, 0.02, 1.0
# In characters. A row or a write may exceed its size by one event.
_ROW_SIZE, _WRITE_SIZE = 2**15, 2**22


class Publisher:
    """One write at a time, each of whole rows that never change. So a reader sees no gap, and a repeat is harmless."""

    def __init__(self, store: Checkpointer, row: ThreadRow) -> None:
        """`row` is as the run claimed it."""
        mark = mark_of(row)
        assert mark is not None and mark.run is not None
        self.mark = mark
        self._store = store
        self._storage = required(store, StoredEvents, "publish=True")
        self._thread_id, self._uid, self._run_id = row.thread_id, row.uid, mark.run
        self._loop = asyncio.get_running_loop()
        self._cursor, self._seq = mark.revision * SPAN, 0  # of the latest event
        self._token: tuple[tuple[str, ...], dict[str, Any]] | None = None  # that event, while more text may join it
        self._texts: list[str] = []
        self._events: list[str] = []  # of the row that is being filled
        self._size = 0
        self._rows: list[EventRow] = []  # not known to be stored
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._next_write = 0.0
        self._is_sending = self._is_over = False

    def add(self, type: str, scope: int, seq: int, ns: tuple[str, ...], fields: dict[str, Any]) -> None:
        if self._is_over or type == "state":
            return
        if type == "token":
            source = ns, fields | {"text": ""}
            if source != self._token:
                self._begin_event(scope)
                self._token = source
            self._texts.append(fields["text"])
            self._size += len(fields["text"])
        else:
            self._begin_event(scope)
            self._add_event(dump_event(type, self._cursor, seq, ns, fields))
        self._seq = seq
        if self._size >= _ROW_SIZE:
            self._end_row()
        if self._timer is None and self._task is None:
            self._write_later(_FIRST_WAIT)

    async def last_rows(self, row: ThreadRow, events: Sequence[tuple[str, dict[str, Any]]]) -> Attachment:
        """For the release that makes `row`: all that may not be stored yet, and then these. It may be asked again."""
        self._end_row()
        while sum(len(each.events) for each in self._rows) > _WRITE_SIZE and not self._is_over:
            if self._task is None:
                await self._write()
            else:
                await outlast(self._task)
        self._end_row()
        last = row.revision * SPAN
        texts = [
            dump_event(type, last - len(events) + number, self._seq + number, (), fields)
            for number, (type, fields) in enumerate(events, 1)
        ]
        return self._storage.adding(self._uid, [*self._rows, row_of(self._run_id, texts, last, row.updated_at)])

    async def close(self, *, is_released: bool) -> None:
        """A statement that is cut short costs its connection, so one is awaited unless the database may be away."""
        self._is_over = True
        if self._timer is not None:
            self._timer.cancel()
        if (task := self._task) is not None:
            if not (is_released and self._is_sending):
                task.cancel()
            await outlast(task)

    def _begin_event(self, scope: int) -> None:
        self._end_token()
        self._cursor = max(self._cursor, self.mark.state_cursor(scope)) + 1

    def _end_token(self) -> None:
        if self._token is not None:
            (ns, fields), text = self._token, "".join(self._texts)
            self._token, self._texts, self._size = None, [], self._size - len(text)
            self._add_event(dump_event("token", self._cursor, self._seq, ns, fields | {"text": text}))

    def _add_event(self, text: str) -> None:
        self._events.append(text)
        self._size += len(text)

    def _end_row(self) -> None:
        self._end_token()
        if self._events:
            self._rows.append(row_of(self._run_id, self._events, self._cursor))
            self._events, self._size = [], 0

    def _write_later(self, seconds: float) -> None:
        when = max(self._loop.time() + seconds, self._next_write)
        # Not in the context of the code that emitted, which may be inside a `transaction`.
        self._timer = self._loop.call_at(when, self._begin_write, context=contextvars.Context())

    def _begin_write(self) -> None:
        self._timer, self._task = None, start_task(self._write_in_background())

    async def _write_in_background(self) -> None:
        try:
            await self._write()
        except StorageError as error:  # the rows are kept, and the release fails if it cannot store them either
            log(logging.WARNING, "could not store events: %s", error, thread_id=self._thread_id, run_id=self._run_id)
            self._next_write = self._loop.time() + _GAP_AFTER_FAILURE
        finally:
            self._task = None
        if not self._is_over and (self._rows or self._events or self._token):
            self._write_later(0)

    async def _write(self) -> None:
        self._end_row()
        if not (rows := _first_write(self._rows)):
            return
        self._next_write = self._loop.time() + (_SPACING if len(rows) == len(self._rows) else 0)
        local, is_small = local_of(self._store), sum(len(row.events) for row in rows) <= _ROW_SIZE
        batch = EventBatch(self._uid, self._run_id, rows) if is_small else None
        with traffic_of(local, self._storage) as traffic:
            is_held = await traffic.writes.make(batch, partial(self._append, rows))
        if is_held:
            self._rows = [row for row in self._rows if row.cursor > rows[-1].cursor]
            local.hints.send(events_topic(self._thread_id))
        else:  # released, with these rows; or lost, which the run finds out for itself
            self._is_over = True

    async def _append(self, rows: Sequence[EventRow]) -> bool:
        self._is_sending = True
        try:
            return await append(self._store, self._uid, self._run_id, (), None, [self._storage.adding(self._uid, rows)])
        finally:
            self._is_sending = False


def _first_write(rows: Sequence[EventRow]) -> list[EventRow]:
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        if (size := size + len(row.events)) >= _WRITE_SIZE:
            break
    return taken
