"""A run's hold on its thread: renewing it, and learning that it is lost or that the thread is stopped."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from ilmek.aio import outlast, start_task
from ilmek.errors import LeaseLostError, StorageError
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.leases.young import YoungLeases
from ilmek.runtime.thread.watching.lookout import Lookout
from ilmek.runtime.thread.watching.stop import Stop
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import retrying
from ilmek.storage.details import DetailedRows
from ilmek.storage.rows import ThreadRow
from ilmek.storage.stopping.marks import is_stopped

_LONGEST_RENEWAL_GAP = 2.0  # without a lookout, also how long a quiet run takes to notice `cancel`
_WATCH_FROM = 0.025  # seconds; a shorter run learns of any change when its release is refused
_DELAY_PER_RUN, _LONGEST_DELAY = 0.005, 0.5


class Lease:
    """After the first failed write or renewal, `error` is set, `on_lost` is called, and nothing more is written."""

    def __init__(self, draft: Draft, token: str, claimed: float, on_lost: Callable[[], None]) -> None:
        """`claimed` is the monotonic time from before the claim was sent, so the lease lasts at least from then."""
        self.token = token
        self.thread_id = draft.row.thread_id
        self.error: Exception | None = None
        self.is_releasing = False  # from when its release is sent, unless that is refused
        self.stop = Stop(draft)
        self.on_nudge: Callable[[], None] = lambda: None
        self._draft = draft
        self._store = draft.store
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._renewed = claimed
        self._timer: asyncio.TimerHandle | None = None
        self._young: YoungLeases | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._lookout: Lookout | None = None
        self._is_closed = False

    def keep(self) -> None:
        """Renew in the background until `close`."""
        if self._store is not None:
            local_of(self._store).holders[self.token] = self
            self._young = YoungLeases.of(self._loop, min(_WATCH_FROM, self._store.lease / 3))
            self._young.add(self._loop, self._age)

    def _age(self) -> None:
        """Short runs that come in a crowd last longer, and watching them all would slow them further."""
        if (store := self._store) is None or self._timer is not None:  # an early renewal has begun the watch
            return
        crowd = len(local_of(store).holders) - Lookout.count(store)
        left = self._renewed + min(crowd * _DELAY_PER_RUN, _LONGEST_DELAY, store.lease / 3) - time.monotonic()
        if left > 0:
            self._timer = self._loop.call_later(left, self._watch, store)
        else:
            self._watch(store)

    def _watch(self, store: Checkpointer) -> None:
        """The run is not a short one."""
        self._schedule_renewal()
        if self._lookout is None and store.extension(DetailedRows) is not None:
            self._lookout = Lookout.of(store)
            self._lookout.add(self)

    def see(self, row: ThreadRow | None) -> None:
        """The lookout has read the thread's row."""
        ours = self._draft.row
        if self._store is None or self.error is not None or self._is_closed or self.is_releasing:
            return
        if row is None or row.lease != self.token:
            self._start_renewal(self._store)  # which fails, and finds out why
        elif row.revision > ours.revision:
            if is_stopped(row):
                self.stop.spread()
            self.on_nudge()

    def tell_of_stop(self, revision: int) -> None:
        """May be called from another thread. It is noted at once, so that no further step begins unaware."""
        if revision > self._draft.row.revision:
            self.stop.is_asked = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.stop.spread)

    def revoke(self, cause: str) -> None:
        """May be called from another thread. The error is set at once, so that no further step begins."""
        self.error = self.error or self._lost(cause)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._on_lost())

    def nudge(self) -> None:
        """Have the run look for answers now. May be called from another thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.on_nudge)

    def _schedule_renewal(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._store is not None:
            gap = min(self._store.lease / 3, _LONGEST_RENEWAL_GAP)
            self._timer = self._loop.call_later(
                self._renewed + gap - time.monotonic(), self._start_renewal, self._store
            )

    async def close(self) -> None:
        self._on_lost = self.on_nudge = lambda: None
        self._is_closed = True
        if self._store is not None and self._young is not None:
            local_of(self._store).holders.pop(self.token, None)
            self._young.remove(self._age)
        if self._renewal is not None and not self._renewal.done():
            self._renewal.cancel()
            await outlast(self._renewal)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._renewal = None
        if self._lookout is not None:
            await self._lookout.remove(self)

    def lose(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._on_lost()

    def _start_renewal(self, store: Checkpointer) -> asyncio.Task[None]:
        if self._renewal is None or self._renewal.done():
            self._renewal = start_task(self._renew(store))
        return self._renewal

    async def _renew(self, store: Checkpointer) -> None:
        started = time.monotonic()
        try:
            if not await retrying(store, store.write_renewal, self._draft.row.uid, self.token):
                await self.raise_lost(store)
        except Exception as error:
            self.lose(error)
        else:
            self._renewed = started
            self._watch(store)

    @property
    def is_sure(self) -> bool:
        """Whether `confirm` has nothing to do."""
        return self.error is None and (self._store is None or time.monotonic() - self._renewed <= self._store.lease)

    async def confirm(self, *, afresh: bool = False) -> None:
        """Call before an effect. Raises `CancelledError` if the lease is lost.

        It asks the database only with `afresh`, or if the lease may have lapsed, as after the process was frozen.
        """
        store, called = self._store, time.monotonic()
        for _ in range(2):  # a renewal already under way may have been answered before the freeze
            if store is None or self.error is not None:
                break
            if self._renewed >= (called if afresh else time.monotonic() - store.lease):
                break
            await asyncio.shield(self._start_renewal(store))
        if self.error is not None:
            raise asyncio.CancelledError

    async def raise_lost(self, store: Checkpointer) -> NoReturn:
        ours = self._draft.row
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
        thread_id = self._draft.row.thread_id
        return LeaseLostError(f'thread "{thread_id}" {cause}; this run has stopped, and wrote nothing since')
