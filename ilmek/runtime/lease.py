"""A run's hold on its thread: renewing the lease, and the fenced writes made under it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ilmek.errors import LeaseLostError, StorageError
from ilmek.runtime.ledger import Ledger
from ilmek.runtime.tasks import outlast
from ilmek.storage import journal as kinds
from ilmek.storage.chain import reading
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import read_state, retrying
from ilmek.storage.listings import Status
from ilmek.storage.rows import CheckpointRow, EntryRow

_LONGEST_RENEWAL_GAP = 2.0  # also how long a quiet run takes to notice `cancel`
_BATCH_CHARACTERS = 2**24


class Lease:
    """After the first failed write, `error` is set, `on_lost` is called, and nothing more is written."""

    def __init__(self, ledger: Ledger, token: str, claimed: float, on_lost: Callable[[], None]) -> None:
        """`claimed` is the monotonic time from before the claim was sent, so the lease lasts at least from then."""
        self.token = token
        self.error: Exception | None = None
        self._ledger = ledger
        self._store = ledger.store
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._renewed = claimed
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._is_writing = False
        self._flusher: asyncio.Task[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def keep(self) -> None:
        """Renew in the background until `close`."""
        if self._store is not None:
            self._store._holders[self.token] = self._revoke
        self._schedule_renewal()

    def _revoke(self, cause: str) -> None:
        """May be called from another thread. The error is set at once, so that no further step begins."""
        self.error = self.error or self._lost(cause)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._on_lost())

    def _schedule_renewal(self) -> None:
        if self._store is not None:
            gap = min(self._store.lease / 3, _LONGEST_RENEWAL_GAP)
            self._timer = self._loop.call_later(
                self._renewed + gap - time.monotonic(), self._start_renewal, self._store
            )

    async def close(self) -> None:
        self._on_lost = lambda: None
        if self._store is not None:
            self._store._holders.pop(self.token, None)
        if self._renewal is not None and not self._renewal.done():
            self._renewal.cancel()
            await outlast(self._renewal)
        if self._timer is not None:
            self._timer.cancel()
        if self._flusher is not None:
            await outlast(self._flusher)

    def lose(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._on_lost()

    def _start_renewal(self, store: Checkpointer) -> asyncio.Task[None]:
        if self._renewal is None or self._renewal.done():
            if self._timer is not None:
                self._timer.cancel()
            self._renewal = self._loop.create_task(self._renew(store))
        return self._renewal

    async def _renew(self, store: Checkpointer) -> None:
        started = time.monotonic()
        try:
            if not await retrying(store, store.write_renewal, self._ledger.row.uid, self.token):
                await self.raise_lost(store)
        except Exception as error:
            self.lose(error)
        else:
            self._renewed = started
            self._schedule_renewal()

    async def confirm(self) -> None:
        """Before an effect. A process that was frozen past its lease asks first whether the thread is still its own."""
        store = self._store
        for _ in range(2):  # a renewal already under way may have been answered before the freeze
            if store is None or self.error is not None or time.monotonic() - self._renewed <= store.lease:
                break
            await asyncio.shield(self._start_renewal(store))
        if self.error is not None:
            raise asyncio.CancelledError

    async def flush(self) -> None:
        """Commit the staged entries. A lone step writes at once; those that come meanwhile share the next write.

        The write goes on if its caller is cancelled. If it fails the caller is cancelled, like the rest of the run:
        no node can catch a lost lease and carry on.
        """
        if self._is_writing:
            self._waiters.append(waiter := self._loop.create_future())
            await waiter
        elif self.error is None:
            self._is_writing = True
            try:
                await self._append(None)
            except Exception as error:
                self.lose(error)
            finally:
                self._is_writing = False
                if self._waiters or self._ledger.entries:
                    self.flush_soon()
        if self.error is not None:
            raise asyncio.CancelledError

    def flush_soon(self) -> None:
        if not self._is_writing:
            self._is_writing = True
            self._flusher = self._loop.create_task(self._flush_for_others())

    async def _flush_for_others(self) -> None:
        waiters: list[asyncio.Future[None]] = []
        try:
            while self.error is None and (self._waiters or self._ledger.entries):
                waiters, self._waiters = self._waiters, []
                await self._append(None)
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(None)
        except Exception as error:
            self.lose(error)
        finally:
            for waiter in (*waiters, *self._waiters):
                waiter.cancel()
            self._is_writing, self._flusher, self._waiters = False, None, []

    async def _append(self, checkpoint: CheckpointRow | None) -> None:
        ledger, store = self._ledger, self._store
        entries, ledger.entries = ledger.entries, []
        try:
            if store is None:
                return await asyncio.sleep(0)  # other tasks get their turn, as they would with a database
            for batch in (entries,) if checkpoint or len(entries) == 1 else _batches(entries):
                if not await retrying(store, store.write_append, ledger.row.uid, self.token, batch, checkpoint):
                    await self.raise_lost(store)
        except asyncio.CancelledError:  # the next write carries them, harmlessly if this one went through
            ledger.entries[:0] = entries
            ledger.checkpoints += [checkpoint] if checkpoint else []
            raise

    async def settle(self) -> None:
        """Wait for the entries under way. The staged ones then belong to the caller's next write."""
        if self._flusher is not None:
            await outlast(self._flusher)
        if self.error is not None:
            raise self.error

    async def commit_superstep(self) -> None:
        if self._ledger.inbox:  # pauses that a replay no longer asked for must leave the inbox with it
            while not await self.transition("running"):
                pass
        else:
            await self._append(self._ledger.checkpoints.pop())

    async def transition(self, status: Status, error: str | None = None) -> bool:
        """False means that answers came meanwhile. They are in the journal now, and the caller decides again."""
        ledger, store = self._ledger, self._store
        if await ledger.transition(status, lease=self.token if status == "running" else None, error=error):
            return True
        assert store is not None
        loaded = await read_state(store, ledger.row.thread_id, known=ledger.timeline.head.seq)
        if loaded.thread is None or loaded.thread.lease != self.token:
            await self.raise_lost(store)
        ledger.row = loaded.thread
        with reading(ledger.row.thread_id):
            for entry in loaded.entries:
                is_news = entry.scope == ledger.timeline.head.scope and entry.seq > ledger.journal.last
                if is_news and entry.kind == kinds.ANSWER:
                    ledger.journal.apply(entry)
        return False

    async def raise_lost(self, store: Checkpointer) -> NoReturn:
        ours = self._ledger.row
        try:
            row = (await store.read_thread(ours.thread_id)).thread
        except StorageError:
            row = ours
        if row is None or row.uid != ours.uid:
            cause = "was deleted"
        elif row.status == "cancelled":
            cause = "was cancelled"
        else:
            cause = f"was taken over when its {store.lease:g} second lease lapsed (was the event loop blocked?)"
        raise self._lost(cause)

    def _lost(self, cause: str) -> LeaseLostError:
        thread_id = self._ledger.row.thread_id
        return LeaseLostError(f'thread "{thread_id}" {cause}; this run has stopped, and wrote nothing since')


def _batches(entries: list[EntryRow]) -> Iterator[list[EntryRow]]:
    start = size = 0
    for index, entry in enumerate(entries):
        size += len(entry.value)
        if size >= _BATCH_CHARACTERS or index == len(entries) - 1:
            yield entries[start : index + 1]
            start, size = index + 1, 0
