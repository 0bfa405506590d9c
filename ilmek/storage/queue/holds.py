"""A worker's hold on a thread, from its claim until a run takes it on or it is given back."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from ilmek.aio import start_task
from ilmek.errors import StorageError
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import commit, next_revision, retrying
from ilmek.storage.details import with_details
from ilmek.storage.queue.claims import ClaimRow, claimed_row
from ilmek.storage.queue.lanes import ASIDE, LATER
from ilmek.storage.rows import Loaded, Transition

_FRESH_SECONDS = 0.1  # after this, the thread is read again, in case it was cancelled or stopped meanwhile


class Claim:
    """`sent` is the monotonic time from before the claim was sent, so the lease lasts at least from then."""

    def __init__(self, store: Checkpointer, claimed: ClaimRow, prefix: str, sent: float) -> None:
        self.store = store
        self.now, self.before, self._checkpoint = claimed
        self.row = claimed_row(claimed, prefix, store.lease)
        self.token = str(self.row.lease)
        self.renewed = sent
        self.is_spent = False
        self._received = time.monotonic()

    def take_state(self, now: float) -> Loaded | None:
        """What the claim itself read of the thread, if that was all of it. It serves once."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None or now - self._received > _FRESH_SECONDS:
            return None
        return Loaded(self.now + round((now - self._received) * 1e6), self.row, [checkpoint])

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Renew the lease during a wait, since there is no run yet to do so."""
        keeper = start_task(self._keep())
        try:
            yield
        finally:
            keeper.cancel()

    async def _keep(self) -> None:
        with contextlib.suppress(StorageError):  # the run finds out whether it still has the thread
            while True:
                await asyncio.sleep(self.store.lease / 3)
                sent = time.monotonic()
                if await retrying(self.store, self.store.write_renewal, self.row.uid, self.token):
                    self.renewed = sent

    async def give_back(self, *, aside: bool) -> None:
        """Leave the thread as the claim found it, or `queued` if another call has written to it since."""
        store, before = self.store, self.before
        while True:
            now, row, *_ = await retrying(store, store.read_thread, before.thread_id)
            if row is None or row.lease != self.token:
                return
            if row.revision == self.row.revision:
                row = row._replace(status=before.status, due_at=before.due_at, updated_at=before.updated_at)
            else:
                row = row._replace(status="queued", due_at=before.due_at, updated_at=now)
            freed = next_revision(with_details(row, lane=ASIDE if aside else LATER), lease=None)
            if await commit(store, Transition(freed), by_run=True):
                return
