"""Riding out a lost connection or a locked file, even when the commit went through and only its reply was lost."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.storage.children.parents import ENDED, Parents, parent_of
from ilmek.storage.extensions import Attachment, Attachments, JournalTails
from ilmek.storage.hints import Topic, due_topic, thread_topic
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
    began = time.monotonic()
    try:
        return await call(*args, **kwargs)
    except TransientStorageError as error:
        _warn_of_retry(error)
    return await _retry(port, partial(call, *args, **kwargs), began)


def _warn_of_retry(error: TransientStorageError) -> None:
    log(logging.WARNING, "retrying a database call: %s", error)


async def _retry(port: Port, call: Callable[[], Awaitable[T]], began: float) -> T:
    """Its first try, at `began`, has failed."""
    delay = left = 0.0
    while True:
        await asyncio.sleep(min(delay, left))
        delay = min(delay * 2 + 0.01, 0.5)
        try:
            return await call()
        except TransientStorageError as error:
            if (left := began + port.lease - time.monotonic()) <= 0:
                raise StorageError(f"gave up on the database after {port.lease:g} seconds: {error}") from error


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
    return row._replace(revision=row.revision + 1, stamps=new_stamps(row.stamps), **changes)


def new_stamps(stamps: str) -> str:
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
    topics: Sequence[Topic] = (),
) -> bool:
    """Write a transition exactly once, and send its hints. False means that another came first, and nothing was stored.

    `by_run` is for the run that takes, holds or releases the thread. `topics` are hinted besides the thread's own.
    """
    row, began = transition.thread, time.monotonic()
    if row.status in ENDED and (parent := parent_of(row)) is not None:
        done = row.thread_id if row.status == "done" else None
        attachments = [*attachments, required(store, Parents, "a child thread").nudging(parent.uid, done)]
        topics = [*topics, thread_topic(parent.thread_id), due_topic(parent.graph)]
    try:
        is_stored: bool | None = await _write(store, transition, attachments)
    except TransientStorageError as error:
        _warn_of_retry(error)
        is_stored = None
    if is_stored is None:
        is_stored = await _write_again(store, transition, attachments, began)
    if is_stored:
        hints = store._local.hints
        for topic in topics:
            hints.send(topic)
        if not (by_run and row.status == "running"):  # a run's own transition gives a hint only if it ends the run
            hints.announce(row)
            await hints.flush()
    return is_stored


def _write(port: Port, transition: Transition, attachments: Sequence[Attachment]) -> Awaitable[bool]:
    if attachments:
        return required(port, Attachments, "this write").write_transition(transition, attachments)
    return port.write_transition(transition)


async def _write_again(port: Port, transition: Transition, attachments: Sequence[Attachment], began: float) -> bool:
    """It is refused if an earlier try has committed, which the row's stamps then show."""
    if await _retry(port, partial(_write, port, transition, attachments), began):
        return True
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
