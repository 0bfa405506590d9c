"""Reading a thread's stored events, and then those that follow."""

import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from ilmek.errors import ArgumentError, LimitError, ThreadStateError
from ilmek.logs import log
from ilmek.storage.commits import required, retrying
from ilmek.storage.damage import reading
from ilmek.storage.hints import Waiter, events_topic
from ilmek.storage.port import TransientStorageError
from ilmek.storage.shown.events import Event, checked_types
from ilmek.storage.streams.batches import events_in
from ilmek.storage.streams.cursors import SPAN
from ilmek.storage.streams.port import EventPage, EventRow, StoredEvents
from ilmek.storage.streams.traffic import ROWS_IN_A_PAGE, Traffic, traffic_of

if TYPE_CHECKING:
    from ilmek.storage.checkpointer import Checkpointer

_FIRST_RETRY, _LONGEST_RETRY = 0.05, 2.0  # seconds


@asynccontextmanager
async def subscribe(
    store: "Checkpointer", thread_id: str, types: Collection[str], after: int
) -> AsyncGenerator[AsyncIterator[Event], None]:
    if not isinstance(after, int) or isinstance(after, bool) or not 0 <= after < 2**63:
        raise ArgumentError(f"after= takes the cursor of an event, a Result or a Thread, or 0; not {after!r}")
    local, storage = store._local, required(store, StoredEvents, "subscribe")
    async with local.hints.waiting(events_topic(thread_id)) as hint:
        with traffic_of(local, storage) as traffic:
            subscription = Subscription(store, thread_id, checked_types(types), after, hint, traffic)
            try:
                await subscription.begin()
                yield subscription
            finally:
                subscription.close()


class Subscription(AsyncIterator[Event]):
    """It reads only when asked, and holds one page. A wait for the next event may be cancelled with no loss."""

    def __init__(
        self, store: "Checkpointer", thread_id: str, types: Collection[str], after: int, hint: Waiter, traffic: Traffic
    ) -> None:
        self._store = store
        self._storage = required(store, StoredEvents, "subscribe")
        self._thread_id = thread_id
        self._types = types
        self._hint = hint
        self._traffic = traffic
        self._uid: int | None = None
        self._position = after  # all up to here is in `_events`, or was given
        self._rows: deque[EventRow] = deque()
        self._events: deque[Event] = deque()
        self._may_be_behind = self._is_closed = self._is_asked = False

    async def begin(self) -> None:
        """A cursor that cannot be served is refused here, while an HTTP handler can still choose its status."""
        page = await retrying(self._store, self._read)
        if self._position >= (1 if page is None else (page.revision + 1) * SPAN):
            raise LimitError(
                f'cursor {self._position} is not one of thread "{self._thread_id}", which may have been deleted '
                "since; read the thread again, and subscribe from its cursor"
            )
        if page is not None and not self._position:
            self._position = page.floor
        self._take(page)

    def close(self) -> None:
        self._is_closed = True
        self._hint.hear()

    async def __anext__(self) -> Event:
        if self._is_asked:
            raise ArgumentError("another task is already waiting on this subscription; give each task its own")
        self._is_asked = True
        try:
            while not self._is_closed:
                if self._events:
                    return self._events.popleft()
                if self._rows:
                    self._open_row()
                elif self._may_be_behind:
                    await self._catch_up()
                else:
                    hints = self._store._local.hints
                    await self._hint.wait(None if hints.are_heard else hints.poll_gap)
                    self._may_be_behind = True
        finally:
            self._is_asked = False
        raise StopAsyncIteration

    def _open_row(self) -> None:
        with reading(self._thread_id):
            events = list(events_in(self._rows[0], self._thread_id, self._position, self._types))
        self._events.extend(events)
        self._position = self._rows.popleft().cursor

    async def _catch_up(self) -> None:
        """A reader holds nothing, so it outwaits a database that is away for any length of time."""
        delay = _FIRST_RETRY
        while not self._is_closed:
            try:
                self._take(await self._read())
                return
            except TransientStorageError as error:
                if delay == _FIRST_RETRY:
                    log(logging.INFO, "a subscriber is waiting for the database: %s", error, thread_id=self._thread_id)
            await self._hint.wait(delay)
            delay = min(delay * 2, _LONGEST_RETRY)

    async def _read(self) -> EventPage | None:
        alone = partial(self._storage.read_events, self._thread_id, after=self._position, limit=ROWS_IN_A_PAGE)
        return await self._traffic.reads.make((self._thread_id, self._position), alone)

    def _take(self, page: EventPage | None) -> None:
        if self._uid is not None and (page is None or page.uid != self._uid):
            raise ThreadStateError(f'thread "{self._thread_id}" was deleted, with its events')
        if page is not None:
            if page.floor > self._position:
                raise LimitError(
                    f'the events of thread "{self._thread_id}" after cursor {self._position} are over a day old, and '
                    "were dropped; read the thread again, and subscribe from its cursor"
                )
            self._uid = page.uid
            self._rows.extend(page.rows)
        self._may_be_behind = len(self._rows) == ROWS_IN_A_PAGE
