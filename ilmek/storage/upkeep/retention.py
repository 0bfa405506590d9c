"""Dropping old checkpoints and finished threads, a batch at a time, beside live runs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from ilmek.storage.children.parents import parent_of
from ilmek.storage.commits import required, retrying
from ilmek.storage.damage import reading
from ilmek.storage.deltas import as_snapshot, with_tasks
from ilmek.storage.mail.signals import has_mail_since
from ilmek.storage.people.records import ANSWER_KINDS, PauseRecords
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import FINISHED

_BATCH = 500


async def every_thread(port: Port, status: str | None = None) -> AsyncIterator[tuple[int, ThreadRow]]:
    after = None
    while True:
        now, rows = await retrying(port, port.read_threads, graph=None, status=status, limit=_BATCH, after=after)
        for row in rows:
            yield now, row
        if len(rows) < _BATCH:
            return
        after = (rows[-1].created_at, rows[-1].thread_id)


async def expiry_time(port: Port, age: int) -> int:
    """Fixed as `expire` begins, so that nothing which comes while it works is old enough."""
    now, _ = await retrying(port, port.read_threads, graph=None, status=None, limit=1, after=None)
    return now - age


async def expired_threads(port: Port, until: int) -> AsyncIterator[ThreadRow]:
    for status in ("done", "cancelled"):
        async for _, row in every_thread(port, status):
            if row.created_at > until:
                break  # the rest were made later still
            if row.updated_at > until or await _may_be_joined(port, row):
                continue
            if not await has_mail_since(port, row.thread_id, until):
                yield row


async def _may_be_joined(port: Port, row: ThreadRow) -> bool:
    if (parent := parent_of(row)) is None:
        return False
    stored = (await retrying(port, port.read_thread, parent.thread_id)).thread
    return stored is not None and stored.uid == parent.uid and stored.status not in FINISHED


def entry_dropper(port: Port, keep_answers: bool) -> Callable[..., Awaitable[int]]:
    if not keep_answers:
        return port.drop_entries
    return partial(required(port, PauseRecords, "keep_answers=").drop_entries, spared=ANSWER_KINDS)


async def prune_thread(
    port: Port, thread: ThreadRow, keep: int, dry_run: bool, drop_entries: Callable[..., Awaitable[int]]
) -> int:
    """Each stage leaves the thread whole, so a prune may be interrupted or run twice at once."""
    uid = thread.uid
    rows = await retrying(port, port.read_checkpoints, uid, before=None, limit=keep)
    if not rows:
        return 0
    index = max(len(rows) - keep, 0)
    oldest = with_tasks(rows)[index]
    if oldest.seq == 1:
        return 0
    count = await retrying(port, port.count_checkpoints, uid, before=oldest.seq)
    if dry_run:
        return count
    if oldest.parent is not None:
        with reading(thread.thread_id):
            state = as_snapshot(rows[: index + 1])
        await retrying(port, port.write_snapshot, uid, oldest.seq, state, oldest.tasks)
    # Checkpoints go first: a fork that still finds its checkpoint must find its journal too.
    while await retrying(port, port.drop_checkpoints, uid, before=oldest.seq, limit=_BATCH) == _BATCH:
        pass
    while await retrying(port, drop_entries, uid, before=oldest.scope, limit=_BATCH) == _BATCH:
        pass
    return count
