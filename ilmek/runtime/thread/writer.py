"""The writes that a run makes under its lease, one at a time."""

import asyncio
from collections.abc import Callable, Iterator

from ilmek.aio import outlast, start_task
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.leases.lease import Lease
from ilmek.runtime.thread.mail.arrivals import look_for_mail
from ilmek.runtime.thread.transitions import commit_draft
from ilmek.storage.commits import append, read_state, retrying
from ilmek.storage.damage import reading
from ilmek.storage.journal.entries import Entry
from ilmek.storage.rows import CheckpointRow, EntryRow
from ilmek.storage.status import Work
from ilmek.storage.stopping.marks import is_stopped

_BATCH_CHARACTERS = 2**24


class Writer:
    def __init__(self, draft: Draft, lease: Lease) -> None:
        self._draft = draft
        self._lease = lease
        self._loop = asyncio.get_running_loop()
        self.on_news: Callable[[list[Entry]], None] = lambda entries: None
        self._is_writing = self._wants_news = False
        self._flusher: asyncio.Task[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    async def flush(self) -> None:
        """Commit what is staged. A lone step writes at once; those that come meanwhile share the next write.

        The write goes on if its caller is cancelled. If it fails the caller is cancelled, like the rest of the run:
        no node can catch a lost lease and carry on.
        """
        lease = self._lease
        if self._draft.changes_inbox or self._wants_news:  # a transition must not be cut short with its caller
            self.flush_soon()
        if self._is_writing:
            self._waiters.append(waiter := self._loop.create_future())
            await waiter
        elif lease.error is None:
            self._is_writing = True
            try:
                await self._append()
            except Exception as error:
                lease.lose(error)
            finally:
                self._is_writing = False
                if self._waiters or self._draft.entries:
                    self.flush_soon()
        if lease.error is not None:
            raise asyncio.CancelledError

    async def exchange(self) -> None:
        """Commit what is staged, and read the answers and mail that were stored beside this run."""
        self._wants_news = True
        await self.flush()

    def flush_soon(self) -> None:
        if not self._is_writing:
            self._is_writing = True
            self._flusher = start_task(self._flush_for_others(), loop=self._loop)

    async def settle(self) -> None:
        """Wait for the write under way. What is staged then belongs to the caller's next write."""
        if self._flusher is not None:
            await outlast(self._flusher)
        if self._lease.error is not None:
            raise self._lease.error

    async def close(self) -> None:
        if self._flusher is not None:
            await outlast(self._flusher)

    async def commit_superstep(self) -> None:
        if self._draft.inbox:  # pauses that a replay no longer asked for must leave the inbox with this checkpoint
            while not await self.transition(Work.CLAIMED):
                pass
        else:
            await self._append(self._draft.checkpoints.pop())

    async def transition(self, work: Work, error: str | None = None) -> bool:
        """False means that answers came meanwhile. They are in the journal now, and the caller decides again."""
        if self._lease.error is not None:  # the run is aborting for that, and must not store it as an abort
            raise self._lease.error
        lease = self._lease.token if work is Work.CLAIMED else None
        self._lease.is_releasing = lease is None
        if await commit_draft(self._draft, work, lease=lease, error=error):
            return True
        self._lease.is_releasing = False
        await self._read_answers()
        return False

    async def _read_answers(self) -> None:
        draft, store = self._draft, self._draft.store
        assert store is not None
        head = draft.head.checkpoint
        loaded = await read_state(store, draft.row.thread_id, known=head.seq, since=(head.scope, draft.journal.last))
        if loaded.thread is None or loaded.thread.lease != self._lease.token:
            await self._lease.raise_lost(store)
        draft.row = loaded.thread
        with reading(draft.row.thread_id):
            scope, last = draft.head.checkpoint.scope, draft.journal.last
            news = [Entry.load(row) for row in loaded.entries if row.scope == scope and row.seq > last]
        if news:
            await self.look_for_mail()  # a signal that was stored before these must reach the node first
        with reading(draft.row.thread_id):
            for entry in news:
                if wait := draft.journal.open.get((entry.task, entry.key)):
                    draft.inbox.discard(wait.token)
                draft.journal.apply(entry)
        if news:
            self.on_news(news)
        if is_stopped(draft.row):
            self._lease.stop.spread()

    async def look_for_mail(self) -> None:
        if (self._draft.mail or self._draft.journal.mail_waits) and self._draft.store is not None:
            await look_for_mail(self._draft, self._lease.token)

    async def _flush_for_others(self) -> None:
        waiters: list[asyncio.Future[None]] = []
        try:
            while self._lease.error is None and (self._waiters or self._draft.entries):
                waiters, self._waiters = self._waiters, []
                await self._write()
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(None)
        except Exception as error:
            self._lease.lose(error)
        finally:
            for waiter in (*waiters, *self._waiters):
                waiter.cancel()
            self._is_writing, self._flusher, self._waiters = False, None, []

    async def _write(self) -> None:
        draft, store = self._draft, self._draft.store
        wants_news, self._wants_news = self._wants_news, False
        if draft.changes_inbox:
            while not await self.transition(Work.CLAIMED):
                pass
        else:
            if draft.entries or draft.attachments:
                await self._append()
            if wants_news and store is not None:
                row = (await retrying(store, store.read_thread, draft.row.thread_id)).thread
                if row is None or row.revision != draft.row.revision:
                    await self._read_answers()
        if wants_news:
            await self.look_for_mail()

    async def _append(self, checkpoint: CheckpointRow | None = None) -> None:
        draft, store = self._draft, self._draft.store
        entries, draft.entries = draft.entries, []
        attachments, draft.attachments = draft.attachments, []
        try:
            if store is None:
                return await asyncio.sleep(0)  # let other tasks run, as they would with a database
            for batch in (entries,) if checkpoint or attachments or len(entries) == 1 else _batches(entries):
                if not await append(store, draft.row.uid, self._lease.token, batch, checkpoint, attachments):
                    await self._lease.raise_lost(store)
        except asyncio.CancelledError:  # stage them again; if this write went through, the repeat is ignored
            draft.entries[:0] = entries
            draft.attachments[:0] = attachments
            draft.checkpoints += [checkpoint] if checkpoint else []
            raise


def _batches(entries: list[EntryRow]) -> Iterator[list[EntryRow]]:
    start = size = 0
    for index, entry in enumerate(entries):
        size += len(entry.value)
        if size >= _BATCH_CHARACTERS or index == len(entries) - 1:
            yield entries[start : index + 1]
            start, size = index + 1, 0
