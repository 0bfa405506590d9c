"""Delivering a signal, and dropping the mail that nobody needs any more."""

import secrets
from collections.abc import AsyncIterator

from ilmek.arguments import checked_id, checked_name
from ilmek.errors import LimitError
from ilmek.state import encode_answer
from ilmek.storage.commits import required, retrying
from ilmek.storage.hints import Hints, due_topic, thread_topic
from ilmek.storage.mail.extensions import Mailboxes
from ilmek.storage.people.actors import checked_actor
from ilmek.storage.port import Port

MAX_SIGNALS = 10_000
_PAGE = 500
_KEYS_KEPT = 3600.0  # seconds beyond a lease; a sender whose reply was lost finds its signal by the key


async def deliver(
    port: Port, hints: Hints, thread_id: object, name: object, value: object, request_id: object, by: object
) -> bool:
    mailboxes = required(port, Mailboxes, "deliver")
    thread_id, name = checked_id(thread_id), checked_name(name, "a signal's name")
    request_id = None if request_id is None else checked_id(request_id, "request id")
    sender = actor.id if (actor := checked_actor(by)) else None
    text, key = encode_answer(value, True, f'the value of signal "{name}"'), secrets.token_hex(16)
    outcome, graph = await retrying(
        port,
        mailboxes.write_signal,
        thread_id,
        key,
        name,
        text,
        request_id=request_id,
        limit=MAX_SIGNALS,
        sender=sender,
    )
    if outcome == "full":
        raise LimitError(
            f'the mailbox of thread "{thread_id}" holds {MAX_SIGNALS:,} signals, which is the limit, so "{name}" was '
            "not stored; let the thread take some, and deliver it again"
        )
    if graph is not None:
        hints.send(thread_topic(thread_id))
        hints.send(due_topic(graph))
        await hints.flush()
    return outcome == "stored"


async def prune_signals(port: Port, thread_id: str | None) -> None:
    """Forget taken signals, of one thread or of all. A request id is kept for as long as its thread."""
    if (mailboxes := port.extension(Mailboxes)) is None:
        return
    age = round((port.lease + _KEYS_KEPT) * 1e6)
    if thread_id is None:
        async for now, each in _every_mailbox(port, mailboxes):
            await retrying(port, mailboxes.drop_taken, each, until=now - age)
    else:
        now = (await retrying(port, port.read_thread, thread_id)).now
        await retrying(port, mailboxes.drop_taken, thread_id, until=now - age)


async def expire_signals(port: Port, until: int) -> None:
    """Delete the mail up to this time of threads that do not exist."""
    if (mailboxes := port.extension(Mailboxes)) is not None:
        async for _, thread_id in _every_mailbox(port, mailboxes):
            await retrying(port, mailboxes.drop_unclaimed, thread_id, until=until)


async def has_mail_since(port: Port, thread_id: str, time: int) -> bool:
    """Such a signal may be meant for the thread's next run. It would be kept even if there were no thread."""
    if (mailboxes := port.extension(Mailboxes)) is None:
        return False
    newest = await retrying(port, mailboxes.read_newest, thread_id)
    return newest is not None and newest > time


async def drop_unclaimed_signals(port: Port, thread_id: str) -> None:
    if (mailboxes := port.extension(Mailboxes)) is not None:
        await retrying(port, mailboxes.drop_unclaimed, thread_id, until=2**63 - 1)


async def _every_mailbox(port: Port, mailboxes: Mailboxes) -> AsyncIterator[tuple[int, str]]:
    after = ""
    while True:
        now, thread_ids = await retrying(port, mailboxes.read_mailboxes, after=after, limit=_PAGE)
        for thread_id in thread_ids:
            yield now, thread_id
        if len(thread_ids) < _PAGE:
            return
        after = thread_ids[-1]
