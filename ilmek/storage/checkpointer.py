"""What every checkpointer offers its users, written once over the port."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from datetime import timedelta
from typing import Any, Self
from uuid import UUID

from ilmek.arguments import checked_count, checked_id, checked_name, checked_seconds
from ilmek.errors import ArgumentError, IlmekError, ThreadStateError
from ilmek.state import without_remarks
from ilmek.storage.children.parents import ENDED, parent_of
from ilmek.storage.commits import next_revision, read_state, retrying
from ilmek.storage.damage import check_status, reading
from ilmek.storage.deltas import last_document
from ilmek.storage.journal.dropping import warn_of_dropped_work
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.waits import Wait
from ilmek.storage.listings import JournalEntry, Pending, ThreadInfo, entries_of, info_of, pending_of, to_microseconds
from ilmek.storage.local import Local
from ilmek.storage.mail import signals
from ilmek.storage.mail.inputs import dropping_inputs, prune_inputs
from ilmek.storage.mail.summary import stored_mail
from ilmek.storage.people.actors import Actor, checked_actor
from ilmek.storage.people.filters import Page, read_pauses, read_threads
from ilmek.storage.people.records import find_pause
from ilmek.storage.people.tags import untag_pauses
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow, Transition
from ilmek.storage.shown.events import Event
from ilmek.storage.status import FINISHED, STATUSES, Facts, Status, Work, standing
from ilmek.storage.stopping.asking import ask_to_stop
from ilmek.storage.stopping.entries import entries_of_call
from ilmek.storage.stopping.marks import without_stop
from ilmek.storage.streams.endings import commit_cutting_off
from ilmek.storage.streams.retention import drop_old_events
from ilmek.storage.streams.subscription import subscribe
from ilmek.storage.upkeep.retention import entry_dropper, every_thread, expired_threads, expiry_time, prune_thread
from ilmek.storage.upkeep.stats import ThreadCount, count_threads


class Checkpointer(Port):
    """Where threads are kept.

    Applications use the methods defined here. A backend implements the abstract `read_*`, `write_*`, `count_*` and
    `drop_*` methods, and proves them with `ilmek.testing.CheckpointerSuite`.
    """

    def __init__(self, *, lease: float | timedelta = 30.0) -> None:
        self.lease = checked_seconds(lease, "lease", least=0.001)
        self._local = Local(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close what this checkpointer opened. Threads stay as they are."""
        self._local.measured.clear()

    async def describe(self, thread_id: str | UUID) -> ThreadInfo | None:
        """A thread's graph, status and times, or `None` if there is no such thread. Loads no state."""
        loaded = await retrying(self, self.read_thread, checked_id(thread_id))
        with reading(str(thread_id)):
            return info_of(loaded.thread, loaded.now) if loaded.thread else None

    async def stored_state(self, thread_id: str | UUID) -> dict[str, Any] | None:
        """A thread's state as plain JSON, for tools that lack its graph; `None` if there is no such thread."""
        thread_id = checked_id(thread_id)
        loaded = await read_state(self, thread_id)
        with reading(thread_id):
            return without_remarks(last_document(loaded.checkpoints)) if loaded.thread else None

    async def stored_mail(self, thread_id: str | UUID) -> dict[str, list[dict[str, Any]]]:
        """The signals and children that a thread waits for, and what waits for it: the oldest 100 of each kind."""
        return {name: oldest for name, (_, oldest) in (await stored_mail(self, checked_id(thread_id))).items()}

    async def journal(self, thread_id: str | UUID) -> list[JournalEntry]:
        """What the thread's tasks did and were answered, oldest first. Open pauses are in `pending`."""
        if (row := await self._row(thread_id)) is None:
            return []
        rows = await retrying(self, self.read_entries, row.uid)
        with reading(row.thread_id):
            return list(entries_of(rows))

    async def pending(
        self,
        *,
        graph: str | None = None,
        node: str | None = None,
        thread_id: str | UUID | None = None,
        limit: int = 100,
        after: Pending | None = None,
        actor: str | Actor | None = None,
        labels: Mapping[str, str] | None = None,
        newest_first: bool = False,
    ) -> list[Pending]:
        """Open pauses across threads, oldest first. `after` is the last item of the page before.

        `actor` gives those that name that actor or their groups as assignees, and do not exclude them.
        """
        _check_cursor(after, Pending)
        rows = await read_pauses(
            self,
            Page(limit, (to_microseconds(after.created_at), after.token) if after else None, newest_first),
            graph=None if graph is None else checked_name(graph, "graph name"),
            node=None if node is None else checked_name(node, "node name"),
            thread_id=None if thread_id is None else checked_id(thread_id),
            actor=actor,
            labels=labels,
        )
        page = []
        for row in rows:
            with reading(row.thread_id):
                page.append(pending_of(Wait.load_from_inbox(row.document), row.thread_id))
        return page

    async def find_pause(self, token: str) -> Pending | None:
        """The pause that has this token, open or closed, as it was last asked; `None` once it has been pruned."""
        return await find_pause(self, token)

    async def threads(
        self,
        *,
        graph: str | None = None,
        status: Status | None = None,
        limit: int = 100,
        after: ThreadInfo | None = None,
        started_by: str | Actor | None = None,
        labels: Mapping[str, str] | None = None,
        newest_first: bool = False,
    ) -> list[ThreadInfo]:
        """Threads, oldest first. `after` is the last item of the page before."""
        _check_cursor(after, ThreadInfo)
        if status is not None and status not in STATUSES:
            raise ArgumentError(f"unknown status {status!r}; the statuses are {', '.join(STATUSES)}")
        now, rows = await read_threads(
            self,
            Page(limit, (to_microseconds(after.created_at), after.thread_id) if after else None, newest_first),
            graph=None if graph is None else checked_name(graph, "graph name"),
            status=status,
            started_by=started_by,
            labels=labels,
        )
        return [info_of(row, now) for row in rows]

    async def due(
        self, graph: str, *, version: int = 1, limit: int = 100, after: ThreadInfo | None = None
    ) -> list[ThreadInfo]:
        """A graph's threads, up to `version`, that are queued, stalled or have a timer due; longest due first."""
        _check_cursor(after, ThreadInfo)
        now, rows = await retrying(
            self,
            self.read_due,
            checked_name(graph, "graph name"),
            version=checked_count(version, "version"),
            limit=checked_count(limit, "limit"),
            after=(to_microseconds(after.due_at), after.thread_id) if after and after.due_at else None,
        )
        return [info_of(row, now) for row in rows]

    async def stats(self) -> list[ThreadCount]:
        """How many threads each graph has in each status, with the longest wait; by graph and then status."""
        return await count_threads(self)

    async def stop(self, thread_id: str | UUID, *, by: str | Actor | None = None) -> None:
        """Ask a thread to wind down: its tasks get `Stopped`, and it ends as `cancelled`. This does not wait for that.

        A waiting or failed thread becomes `queued`, for `recover` or a worker. A finished one is left as it is.
        """
        await ask_to_stop(self, self._local, checked_id(thread_id), checked_actor(by))

    def subscribe(
        self, thread_id: str | UUID, *types: str, after: int = 0
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """The thread's stored events after a cursor, and then the live ones: all, or those of `types`.

        Its graph needs `publish=True`, and it need not exist yet. The events go on until the block is left.
        """
        return subscribe(self, checked_id(thread_id), types, after)

    async def deliver(
        self,
        thread_id: str | UUID,
        name: str,
        value: object,
        *,
        request_id: str | UUID | None = None,
        by: str | Actor | None = None,
    ) -> bool:
        """Put a signal in a thread's mailbox, even before the thread exists. `False` if `request_id` is a repeat.

        It runs nothing. A thread that waits for it becomes due. `by` goes into the journal when it is taken.
        """
        return await signals.deliver(self, self._local.hints, thread_id, name, value, request_id, by)

    async def cancel(self, thread_id: str | UUID, *, by: str | Actor | None = None) -> None:
        """Cut the thread's run off, wherever it is, and drop its unfinished superstep and its waiting inputs.

        A finished one stays `done`.
        """
        thread_id, actor = checked_id(thread_id), checked_actor(by)
        while True:
            now, row, checkpoints, entries, _ = await read_state(self, thread_id)
            if row is None:
                raise ThreadStateError(f'there is no thread "{thread_id}" to cancel; check the id and the database')
            if row.status in FINISHED:
                return
            check_status(row)
            with reading(thread_id):
                journal = Journal(entries)
            status, due_at = standing(Facts(Work.CANCELLED, now))
            row, inputs = dropping_inputs(self, row, checkpoints[-1].seq)
            cancelled = next_revision(
                without_stop(row), status=status, due_at=due_at, lease=None, error=None, crashes=0, updated_at=now
            )
            closed = list(journal.listed)
            signed = entries_of_call("cancel", cancelled, checkpoints[-1].scope, actor) if actor else []
            transition = Transition(cancelled, entries=signed, closed=closed)
            if await commit_cutting_off(self, transition, now, untag_pauses(self, row, closed) + inputs):
                warn_of_dropped_work(journal, thread_id, "cancel")
                self._tell_holder(row, "was cancelled")
                return

    async def delete_thread(self, thread_id: str | UUID) -> None:
        """Remove all of a thread, if it exists. A run that holds it raises `LeaseLostError`."""
        if (row := await self._row(thread_id)) is not None:
            if parent_of(row) is not None and row.status not in ENDED:
                with suppress(IlmekError):  # only a transition wakes its parent; a damaged thread must go all the same
                    await self.cancel(row.thread_id)
            await retrying(self, self.drop_thread, row.uid)
            self._local.states.put(row.thread_id, None)
            self._tell_holder(row, "was deleted")
            self._local.hints.announce_deletion(row.thread_id)
            await self._local.hints.flush()
        else:
            await signals.drop_unclaimed_signals(self, checked_id(thread_id))

    async def prune(
        self,
        thread_id: str | UUID | None = None,
        keep: int = 1,
        *,
        keep_answers: bool = False,
        dry_run: bool = False,
        on_progress: Callable[[], object] | None = None,
    ) -> int:
        """Drop all but the newest `keep` checkpoints of one thread or of all, with their journals; say how many.

        `keep_answers` leaves who answered what in the journal. `dry_run` only counts. `on_progress` is called after
        each thread. Stored events go too, a day after their run.
        """
        checked_count(keep, "keep")
        drop_entries = entry_dropper(self, keep_answers)
        dropped = 0

        async def prune(row: ThreadRow) -> None:
            nonlocal dropped
            dropped += await prune_thread(self, row, keep, dry_run, drop_entries)
            if not dry_run:
                await prune_inputs(self, row)
            if on_progress:
                on_progress()

        if thread_id is None:
            async for _, row in every_thread(self):
                await prune(row)
            if not dry_run:
                await drop_old_events(self)
        elif only := await self._row(thread_id):
            await prune(only)
            if not dry_run:
                await drop_old_events(self, only.uid)
        if not dry_run:
            await signals.prune_signals(self, None if thread_id is None else checked_id(thread_id))
        return dropped

    async def expire(
        self, older_than: float | timedelta, *, dry_run: bool = False, on_progress: Callable[[], object] | None = None
    ) -> int:
        """Delete the threads that have been `done` or `cancelled` for this long; say how many.

        `dry_run` only counts. `on_progress` is called after each thread.
        """
        deleted, until = 0, await expiry_time(self, round(checked_seconds(older_than, "older_than") * 1e6))
        async for row in expired_threads(self, until):
            # The revision spares a thread that was run again since it was listed.
            if dry_run or await retrying(self, self.drop_thread, row.uid, revision=row.revision):
                deleted += 1
                if not dry_run:
                    self._local.hints.announce_deletion(row.thread_id)
            if on_progress:
                on_progress()
        if not dry_run:
            await signals.expire_signals(self, until)
        return deleted

    def _tell_holder(self, row: ThreadRow, cause: str) -> None:
        if holder := self._local.holders.get(row.lease):
            holder.revoke(cause)

    async def _row(self, thread_id: str | UUID) -> ThreadRow | None:
        return (await retrying(self, self.read_thread, checked_id(thread_id))).thread


def local_of(checkpointer: Checkpointer) -> Local:
    """For the runtime. A function, so that it is no public attribute of a checkpointer."""
    return checkpointer._local


def _check_cursor(after: object, kind: type) -> None:
    if after is not None and not isinstance(after, kind):
        raise ArgumentError(f"after= takes the last {kind.__name__} of the page before, not a {type(after).__name__}")
