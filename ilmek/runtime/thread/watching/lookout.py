"""Reading the rows of a process's live runs: after a hint, and now and then for a backend that gives none.

On a busy process every run lasts long enough to be watched, so they share their reads.
"""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from ilmek.aio import outlast, resolve_future, start_chore
from ilmek.errors import StorageError
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.hints import thread_topic
from ilmek.storage.rows import ThreadRow
from ilmek.storage.stopping.batches import RowBatches

_GAP_PER_RUN = 0.002  # seconds; so that polling for very many runs stays a small share of the process's time
_GAP_AFTER_FAILURE = 0.25
_LAST_READ = 0.25
_GATHERING = 0.015  # runs that come within this many seconds share their first read


class Watched(Protocol):
    thread_id: str
    is_releasing: bool

    def see(self, row: ThreadRow | None) -> None:
        """The thread's row, as just read."""

    def nudge(self) -> None: ...


class Lookout:
    """One for each checkpointer and event loop, for as long as it has a run to watch."""

    def __init__(self, store: Checkpointer) -> None:
        self._store = store
        self._batches = store.extension(RowBatches)
        self._loop = asyncio.get_running_loop()
        self._watches: dict[Watched, contextlib.ExitStack] = {}
        self._unread: set[Watched] = set()
        self._read_by = math.inf  # the loop's time
        self._alarm: asyncio.Future[None] | None = None
        self._is_reading = False
        self._task = start_chore(self._look())

    @classmethod
    def of(cls, store: Checkpointer) -> "Lookout":
        loop = asyncio.get_running_loop()
        if (store, loop) not in _lookouts:
            _lookouts[store, loop] = cls(store)
        return _lookouts[store, loop]

    @staticmethod
    def count(store: Checkpointer) -> int:
        """How many runs are watched on this loop."""
        lookout = _lookouts.get((store, asyncio.get_running_loop()))
        return 0 if lookout is None else len(lookout._watches)

    def add(self, run: Watched) -> None:
        stack = self._watches[run] = contextlib.ExitStack()
        stack.enter_context(local_of(self._store).hints.watch(thread_topic(run.thread_id), partial(self._hint, run)))
        self._read_within(_GATHERING, run)  # for what changed before it was watched

    async def remove(self, run: Watched) -> None:
        self._watches.pop(run).close()
        self._unread.discard(run)
        if not self._watches:
            del _lookouts[self._store, self._loop]
            try:
                if self._is_reading:  # cancelling it would cost a connection
                    await asyncio.wait([self._task], timeout=_LAST_READ)
            finally:
                self._task.cancel()
                await outlast(self._task)
                del self._task  # its cancellation holds a frame with the runs, and this would close a cycle
            await local_of(self._store).hints.settle()

    def _hint(self, run: Watched) -> None:
        # A release sends a hint of its own, and one that is refused reads the thread anyway.
        if run in self._watches and not run.is_releasing:
            run.nudge()
            self._read_within(0, run)

    def _read_within(self, seconds: float, run: Watched) -> None:
        self._unread.add(run)
        if (time := self._loop.time() + seconds) < self._read_by:
            self._read_by = time
            resolve_future(self._alarm)

    def _gap(self) -> float:
        return max(local_of(self._store).hints.poll_gap, len(self._watches) * _GAP_PER_RUN)

    async def _look(self) -> None:
        loop = self._loop
        poll_at = loop.time() + self._gap()
        while self._watches:
            self._is_reading = False
            while (left := min(poll_at, self._read_by) - loop.time()) > 0:
                self._alarm = loop.create_future()
                if not (await asyncio.wait([self._alarm], timeout=left))[0]:
                    break
            polls = poll_at <= max(loop.time(), min(poll_at, self._read_by))
            runs = list(self._watches if polls else self._unread)
            self._unread, self._read_by, self._is_reading = set(), math.inf, True
            try:
                rows = {row.thread_id: row for row in await self._read(list({run.thread_id for run in runs}))}
            except StorageError:  # the runs' own writes and renewals deal with an outage
                for run in self._watches.keys() & runs:
                    self._read_within(_GAP_AFTER_FAILURE, run)
            else:
                for run in runs:
                    if run in self._watches:
                        run.see(rows.get(run.thread_id))
            if polls:
                poll_at = loop.time() + self._gap()

    async def _read(self, thread_ids: list[str]) -> Sequence[ThreadRow]:
        if self._batches is not None and thread_ids:
            return await self._batches.read_rows(thread_ids)
        return [row for each in thread_ids if (row := (await self._store.read_thread(each)).thread) is not None]


_lookouts: dict[tuple[Checkpointer, asyncio.AbstractEventLoop], Lookout] = {}
