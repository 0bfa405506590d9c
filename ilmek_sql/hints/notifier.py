"""Sending hints by `NOTIFY`. It takes a lock on the whole server, so it is a statement of its own, shared by many."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable
from hashlib import blake2b

import sqlalchemy as sa

from ilmek.errors import StorageError
from ilmek.storage.hints import Topic
from ilmek_sql.connect.failures import DRIVER_ERRORS
from ilmek_sql.driver import Driver
from ilmek_sql.hints.chores import Chore
from ilmek_sql.queries.statements import Statements, text

_SPACING = 0.02  # seconds between statements, unless a caller flushes
# After this many statements in a period nobody waits for one, so that a busy process pays next to nothing.
_MOST_FLUSHES, _FLUSH_PERIOD = 5, 0.15
_LONGEST_FLUSH = 1.0
_DIGESTS_IN_A_PAYLOAD = 400  # which must be under 8,000 bytes
_MOST_UNSENT = 10_000


class Notifier:
    """A payload is this sender's name and the topics' digests, with spaces between. One that fails is not repeated."""

    def __init__(self, driver: Driver) -> None:
        self.channel = _channel_of(driver.database.schema)
        self.name = os.urandom(8).hex()
        self._driver = driver
        self._unsent: dict[Topic, None] = {}
        self._sent_at = deque([-_FLUSH_PERIOD], maxlen=_MOST_FLUSHES)
        self._sends = Chore(self._send)
        self._sent_by: object = None  # the task that last took what was unsent

    def send(self, topic: Topic) -> None:
        if len(self._unsent) < _MOST_UNSENT:
            self._unsent[topic] = None
        if self._sends.is_idle:
            self._sends.within(self._sent_at[-1] + _SPACING - time.monotonic())

    async def flush(self) -> None:
        if time.monotonic() - self._sent_at[0] >= _FLUSH_PERIOD:
            await self._send_now()

    async def _send_now(self) -> None:
        for _ in range(2):  # a statement that is under way may lack the newest
            if self._unsent:
                self._sends.begin()
            if (task := self._sends.task) is None:
                return
            is_in_it = not self._unsent or self._sent_by is not task
            if (await asyncio.wait([task], timeout=_LONGEST_FLUSH))[1] or is_in_it:
                return

    async def close(self) -> None:
        try:
            await self._send_now()
        finally:
            await self._sends.close()

    async def notify(self, channel: str, payload: str) -> None:
        await self._driver.read(self._driver.sql.get(_notification), {"channel": channel, "payload": payload})

    async def _send(self) -> float | None:
        topics, self._unsent = self._unsent, {}
        self._sent_at.append(time.monotonic())
        self._sent_by = self._sends.task
        digests = [] if self._driver.closed else [topic.digest() for topic in topics]
        try:
            with contextlib.suppress(StorageError, *DRIVER_ERRORS):
                for start in range(0, len(digests), _DIGESTS_IN_A_PAYLOAD):
                    payload = " ".join([self.name, *digests[start : start + _DIGESTS_IN_A_PAYLOAD]])
                    await self.notify(self.channel, payload)
        except asyncio.CancelledError:  # the loop is ending, and `close` comes next
            self._unsent |= topics
            raise
        return self._sent_at[-1] + _SPACING - time.monotonic() if self._unsent else None


def notification_of(schema: str | None, topics: Iterable[Topic]) -> sa.Select[tuple[object]]:
    """For a transaction that is not the checkpointer's. Its commit sends these few hints, to this process too."""
    payload = " ".join(["-", *(topic.digest() for topic in topics)])
    return sa.select(sa.func.pg_catalog.pg_notify(_channel_of(schema), payload))


def _channel_of(schema: str | None) -> str:
    return f"ilmek_{blake2b((schema or 'public').encode(), digest_size=8).hexdigest()}"


def _notification(sql: Statements) -> sa.ClauseElement:
    return sa.select(sa.func.pg_catalog.pg_notify(text("channel"), text("payload")))
