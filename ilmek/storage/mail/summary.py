"""What waits for a thread and what it waits for, as plain data for the command line."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from ilmek.storage.commits import read_state, retrying
from ilmek.storage.damage import reading
from ilmek.storage.journal.fold import Journal
from ilmek.storage.listings import to_datetime
from ilmek.storage.mail.extensions import Mailboxes, SignalRow
from ilmek.storage.port import Port
from ilmek.storage.status import FINISHED
from ilmek.storage.stopping.marks import is_stopped

_LISTED = 100

Part = tuple[int, list[dict[str, Any]]]
"""How many there are, and the oldest of them."""


async def stored_mail(port: Port, thread_id: str) -> dict[str, Part]:
    """Only the parts that are not empty. The thread need not exist."""
    parts: dict[str, Part] = {}
    _, row, _, entries, _ = await read_state(port, thread_id)
    if row is not None and row.status not in FINISHED and not is_stopped(row):
        with reading(thread_id):
            waits = Journal(entries).mail_waits
        awaited = [
            {"at": to_datetime(wait.created_at), "task": task, "name": wait.signal} for (task, _), wait in waits.items()
        ]
        parts["awaited_signals"] = len(awaited), awaited[:_LISTED]
    if (mailboxes := port.extension(Mailboxes)) is not None:
        for part, set_aside in (("signals", False), ("signals_set_aside", True)):
            count, rows = await retrying(port, mailboxes.read_mailbox, thread_id, set_aside=set_aside, limit=_LISTED)
            with reading(thread_id):
                parts[part] = count, _signals(rows)
    return {name: part for name, part in parts.items() if part[0]}


def _signals(rows: Sequence[SignalRow]) -> list[dict[str, Any]]:
    return [
        {"at": to_datetime(row.at), "name": row.name, "value": from_json(row.value)} | _reason(row.reason)
        for row in rows
    ]


def _reason(reason: str | None) -> dict[str, Any]:
    return {} if reason is None else {"reason": reason}
