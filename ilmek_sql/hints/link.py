"""What the hints of both databases share: one poll that finds which of the watched topics have changed."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from ilmek.storage.hints import Topic, Watchers, WatchersByLoop
from ilmek.storage.port import TransientStorageError
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.driver import Driver, HintLink
from ilmek_sql.hints.chores import Chore
from ilmek_sql.queries.statements import ONE, Expression, Statements

Marks = Mapping[Topic, object]
"""For each topic, a value that differs once the topic has changed. One that is left out has no row."""

FIRST_GAP = 0.02  # seconds; a watcher that leaves sooner costs nothing
_GAP_FOR_EACH_TOPIC = 0.0001  # so that a poll of many takes a bounded share of the time
_GAP_AFTER_FAILURE = 0.5
_UNREAD = object()


class PollingLink(HintLink):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._by_loop: WatchersByLoop = {}
        self._marks: dict[Topic, object] = {}
        self._polls = Chore(self._poll)

    @property
    def watchers(self) -> Watchers:
        return self._by_loop.get(asyncio.get_running_loop()) or Watchers()

    def listen(self, watchers: WatchersByLoop) -> None:
        self._by_loop = watchers
        if self._polls.is_idle:
            self._polls.within(self._first_gap())

    def _first_gap(self) -> float:
        return FIRST_GAP

    async def settle(self) -> None:
        await self._polls.finish()
        if not self.watchers.callbacks:
            self._polls.cancel_timer()
            await self._polls.cut_short()

    async def close(self) -> None:
        """Watchers that are left then read, which opens the database again."""
        await self._polls.close()
        self.watchers.wake_all()

    @abstractmethod
    async def _look(self, topics: Sequence[Topic]) -> float:
        """Read marks if need be, pass them to `_compare`, and give the seconds until the next look."""

    async def _poll(self) -> float | None:
        if self._driver.closed or not (topics := list(self.watchers.callbacks)):  # closed without `close`, by a fork
            self._marks = {}
            self.watchers.wake_all()
            return None
        try:
            return max(await self._look(topics), len(topics) * _GAP_FOR_EACH_TOPIC)
        except DRIVER_ERRORS as error:
            if not isinstance(storage_error(error, self._driver.database), TransientStorageError):
                self.watchers.wake_all()  # each meets the error in its own read
        except Exception:
            self.watchers.wake_all()
        return _GAP_AFTER_FAILURE

    def _compare(self, topics: Sequence[Topic], marks: Marks) -> bool:
        """Wake the topics that changed, and the new ones, which may have since their watchers read. Say if any."""
        before, self._marks = self._marks, {topic: marks.get(topic) for topic in topics}
        changed = [topic for topic, mark in self._marks.items() if before.get(topic, _UNREAD) != mark]
        watchers = self.watchers
        for topic in changed:
            watchers.wake(topic)
        return bool(changed)


def thread_marks(sql: Statements, kind: str, is_chosen: Expression) -> sa.ClauseElement:
    """The id, the uid, and the revision or the last cursor, of the chosen threads."""
    threads, events = sql.tables.threads, sql.tables.events
    last = sa.select(events.c.cursor).where(events.c.uid == threads.c.uid).order_by(events.c.cursor.desc()).limit(ONE)
    mark = threads.c.revision if kind == "thread" else last.scalar_subquery()
    return sa.select(threads.c.thread_id, threads.c.uid, mark).where(is_chosen)
