"""Riding out a lost connection or a locked file, even when the commit went through and only its reply was lost."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.storage.children.parents import ENDED, Parents, parent_of
from ilmek.storage.extensions import Attachment, Attachments, JournalTails
from ilmek.storage.hints import due_topic, events_topic, thread_topic
from ilmek.storage.port import E, MissingKeyError, Port, TransientStorageError
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, ThreadRow, Transition

if TYPE_CHECKING:
    from ilmek.storage.checkpointer import Checkpointer

P = ParamSpec("P")
T = TypeVar("T")

STAMP_LENGTH = 12
STAMPS_KEPT = 16


async def retrying(port: Port, call: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Repeat a call that is safe to repeat, for up to one lease period."""
    give_up = time.monotonic() + port.lease
    delay = 0.0
    while True:
        try:
            return await call(*args, **kwargs)
        except TransientStorageError as error:
            left = give_up - time.monotonic()
            if delay and left <= 0:
                raise StorageError(f"gave up on the database after {port.lease:g} seconds: {error}") from error
            if not delay:
                log(logging.WARNING, "retrying a database call: %s", error)
        await asyncio.sleep(min(delay, left))
        delay = min(delay * 2 + 0.01, 0.5)


async def read_state(
    port: Port,
    thread_id: str,
    *,
    at: int | None = None,
    known: int | None = None,
    request_id: str | None = None,
    since: tuple[int, int] | None = None,
) -> Loaded:
    """Given a scope and a `seq` as `since`, that scope's earlier entries may be left out."""
    try:
        if since is not None and (tails := port.extension(JournalTails)):
            return await retrying(port, tails.read_state, thread_id, *since, known=known, request_id=request_id)
        return await retrying(port, port.read_state, thread_id, at=at, known=known, request_id=request_id)
    except StorageError as error:
        kind = MissingKeyError if isinstance(error, MissingKeyError) else StorageError
        raise kind(f'could not read thread "{thread_id}": {error}') from error


def next_revision(row: ThreadRow, **changes: Any) -> ThreadRow:
    changes["revision"], changes["stamps"] = row.revision + 1, _new_stamps(row.stamps)
    return row._replace(**changes)


def _new_stamps(stamps: str) -> str:
    """A random mark for each recent revision, newest first. By it `commit` finds a write whose reply was lost."""
    return os.urandom(STAMP_LENGTH // 2).hex() + stamps[: STAMP_LENGTH * (STAMPS_KEPT - 1)]


def required(port: Port, kind: Callable[..., E], needed_by: str) -> E:
    """The backend's optional storage of this kind, or a refusal that names what is missing."""
    if (extension := port.extension(kind)) is None:
        raise StorageError(
            f"{needed_by} needs a checkpointer with {cast(type[E], kind).description}, which {type(port).__name__} "
            f"lacks; use a built-in one, or implement ilmek.storage.{kind.__name__}"
        )
    return extension


def append(
    port: Port,
    uid: int,
    lease: str,
    entries: Sequence[EntryRow],
    checkpoint: CheckpointRow | None,
    attachments: Sequence[Attachment] = (),
) -> Awaitable[bool]:
    """Write under a lease. False means that the lease is gone, and nothing was stored."""
    if attachments:
        write = required(port, Attachments, "this write").write_append
        return retrying(port, write, uid, lease, entries, checkpoint, attachments)
    return retrying(port, port.write_append, uid, lease, entries, checkpoint)


async def commit(
    store: "Checkpointer",
    transition: Transition,
    attachments: Sequence[Attachment] = (),
    *,
    by_run: bool = False,
    has_events: bool = False,
) -> bool:
    """Write a transition exactly once, and send its hints. False means that another came first, and nothing was stored.

    `by_run` is for the run that takes, holds or releases the thread.
    """
    parent = parent_of(transition.thread) if transition.thread.status in ENDED else None
    if parent is not None:
        done = transition.thread.thread_id if transition.thread.status == "done" else None
        attachments = [*attachments, required(store, Parents, "a child thread").nudging(parent.uid, done)]
    if is_stored := await _write_once(store, transition, attachments):
        if parent is not None:
            store._local.hints.send(thread_topic(parent.thread_id))
            store._local.hints.send(due_topic(parent.graph))
        if has_events:
            store._local.hints.send(events_topic(transition.thread.thread_id))
        await store._local.hints.announce(transition.thread, by_run=by_run)
    return is_stored


async def _write_once(port: Port, transition: Transition, attachments: Sequence[Attachment]) -> bool:
    attempts = 0

    def attempt() -> "Awaitable[bool]":
        nonlocal attempts
        attempts += 1
        if attachments:
            return required(port, Attachments, "this write").write_transition(transition, attachments)
        return port.write_transition(transition)

    if await retrying(port, attempt):
        return True
    if attempts == 1:
        return False
    ours = transition.thread
    stored = (await retrying(port, port.read_thread, ours.thread_id)).thread
    if stored is None or stored.uid != ours.uid:
        return False
    age = stored.revision - ours.revision
    if age >= STAMPS_KEPT:
        raise StorageError(
            f'lost the database while writing thread "{ours.thread_id}", which has changed {age} times since; '
            "read the thread to see whether this call was stored"
        )
    return age >= 0 and stored.stamps.startswith(ours.stamps[:STAMP_LENGTH], age * STAMP_LENGTH)
