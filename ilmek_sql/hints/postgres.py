"""Hearing hints on one `LISTEN` connection, and polling often for as long as that is not known to work."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from ilmek.aio import resolve_future
from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.storage.hints import Topic
from ilmek_sql.connect.failures import DRIVER_ERRORS
from ilmek_sql.hints.chores import Chore
from ilmek_sql.hints.link import FIRST_GAP, PollingLink, thread_marks
from ilmek_sql.hints.notifier import Notifier
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.queries.statements import Statements

# All in seconds.
_GAP_HEARD = 2.0
_LONGEST_GAP, _LONGEST_GAP_FOR_THREADS = 0.25, 0.05  # without LISTEN; a stop must soon reach even a quiet run
_PROBE_GAP, _PROBE_PATIENCE = 15.0, 5.0
_FIRST_RETRY, _LONGEST_RETRY, _RETRY_BEHIND_POOLER = 0.1, 10.0, 300.0
# Every run watches its thread, and most are too short to be worth a connection.
_LOOKS_BEFORE_LISTENING = 12


class PostgresLink(PollingLink):
    def __init__(self, driver: PostgresDriver) -> None:
        super().__init__(driver)
        self._connect = driver.connect_apart
        self._notifier = Notifier(driver)
        self.is_heard = False
        self._raw: Any = None  # the asyncpg connection that listens
        self._echo: asyncio.Future[None] | None = None
        self._probes = Chore(self._keep_listening)
        self._looks = 0
        self._gap, self._retry = FIRST_GAP, _FIRST_RETRY

    def send(self, topic: Topic) -> None:
        self._notifier.send(topic)

    async def flush(self) -> None:
        await self._notifier.flush()

    async def settle(self) -> None:
        await self._probes.finish()
        if not self.watchers.callbacks:
            await self._probes.cut_short()
        await super().settle()

    async def close(self) -> None:
        try:
            await self._notifier.close()
        finally:
            await self._probes.close()
            self._hang_up()
            await super().close()

    def _first_gap(self) -> float:
        return _GAP_HEARD if self.is_heard else FIRST_GAP

    async def _look(self, topics: Sequence[Topic]) -> float:
        """Even where hints are heard, one is lost when its sender dies first. Workers have a poll of their own."""
        self._looks += 1
        is_brief = self._looks <= _LOOKS_BEFORE_LISTENING and all(topic.kind == "thread" for topic in topics)
        if self._probes.is_idle and not is_brief:
            self._probes.begin()
        marks: dict[Topic, object] = {}
        for kind in ("thread", "events"):
            if names := [topic.name for topic in topics if topic.kind == kind]:
                rows = await self._driver.read(self._driver.sql.get(_marks, kind), {"names": names})
                marks |= {Topic(kind, name): (uid, mark) for name, uid, mark in rows}
        has_news = self._compare([topic for topic in topics if topic.kind != "due"], marks)
        longest = _LONGEST_GAP_FOR_THREADS if any(topic.kind == "thread" for topic in topics) else _LONGEST_GAP
        self._gap = FIRST_GAP if has_news or is_brief else min(self._gap * 1.2, longest)
        return _GAP_HEARD if self.is_heard else self._gap

    async def _keep_listening(self) -> float | None:
        if self._driver.closed:  # by a fork: the socket is the parent's
            return None
        if not self.watchers.callbacks:
            self._hang_up()
            return None
        try:
            if self._raw is None and not await self._open():
                return _RETRY_BEHIND_POOLER
            await self._probe()
        except asyncio.CancelledError:
            self._hang_up()
            raise
        except (StorageError, *DRIVER_ERRORS) as error:
            if self._retry == _FIRST_RETRY:
                log(logging.INFO, "polling for changes, since LISTEN failed with %s", type(error).__name__)
            self._hang_up()
            self._retry = min(self._retry * 2, _LONGEST_RETRY)
            return self._retry
        if not self.is_heard:
            self.is_heard, self._retry = True, _FIRST_RETRY
            self.watchers.wake_all()  # for what was sent while nobody listened
        return _PROBE_GAP

    async def _open(self) -> bool:
        """Behind a pooler `LISTEN` would stick to a server connection that other clients then get, so none is sent."""
        connection = await self._connect()
        if not connection.is_direct:
            connection.raw.terminate()
            log(logging.INFO, "polling for changes, since a pooler cannot pass on notifications")
            return False
        self._raw = raw = connection.raw
        raw.add_termination_listener(self._on_lost)
        async with asyncio.timeout(_PROBE_PATIENCE):
            await raw.add_listener(self._notifier.channel, self._on_hints)
            await raw.add_listener(self._own_channel, self._on_echo)
        return True

    @property
    def _own_channel(self) -> str:
        return f"ilmek_probe_{self._notifier.name}"

    async def _probe(self) -> None:
        """Sent on another connection, so it is not heard if this one is silent, or on a primary that was replaced."""
        self._echo = asyncio.get_running_loop().create_future()
        await self._notifier.notify(self._own_channel, "")
        await asyncio.wait([self._echo], timeout=_PROBE_PATIENCE)
        if not self._echo.done() or self._raw is None:
            raise TimeoutError

    def _hang_up(self) -> None:
        raw, self._raw, self.is_heard = self._raw, None, False
        if raw is not None:
            raw.terminate()
            self._polls.within(FIRST_GAP)

    def _on_lost(self, raw: object) -> None:
        if raw is self._raw:
            self._hang_up()
            resolve_future(self._echo)
            self._probes.within(self._retry)

    def _on_echo(self, *notification: object) -> None:
        resolve_future(self._echo)

    def _on_hints(self, raw: object, pid: int, channel: str, payload: str) -> None:
        sender, *digests = payload.split(" ")
        if sender != self._notifier.name:  # this process has already woken its own
            watchers = self.watchers
            for digest in digests:
                if topic := watchers.by_digest.get(digest):
                    watchers.wake(topic)


def _marks(sql: Statements, kind: str) -> sa.ClauseElement:
    names = sa.bindparam("names", None, ARRAY(sa.Text))
    return thread_marks(sql, kind, sql.tables.threads.c.thread_id == sa.any_(names))
