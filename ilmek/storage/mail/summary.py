"""What waits for a thread and what it waits for, as plain data for the command line."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from ilmek.state import plain_json
from ilmek.storage.children.parents import parent_of
from ilmek.storage.commits import read_state, retrying
from ilmek.storage.damage import reading
from ilmek.storage.details import details_of
from ilmek.storage.journal.fold import Journal
from ilmek.storage.listings import to_datetime
from ilmek.storage.mail.extensions import InputRow, Mailboxes, SignalRow
from ilmek.storage.mail.inputs import SET_ASIDE, StoredInput, every_input, waiting_numbers
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow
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
        for part, field, column in (("awaited_signals", "signal", "name"), ("awaited_children", "child", "thread_id")):
            awaited = [
                {"at": to_datetime(wait.created_at), "task": task, column: getattr(wait, field)}
                for (task, _), wait in waits.items()
                if getattr(wait, field)
            ]
            parts[part] = len(awaited), awaited[:_LISTED]
    if row is not None and (parent := parent_of(row)) is not None:
        parts["parent"] = 1, [{"thread_id": parent.thread_id, "graph": parent.graph}]
    if (mailboxes := port.extension(Mailboxes)) is not None:
        for part, set_aside in (("signals", False), ("signals_set_aside", True)):
            count, rows = await retrying(port, mailboxes.read_mailbox, thread_id, set_aside=set_aside, limit=_LISTED)
            with reading(thread_id):
                parts[part] = count, _signals(rows)
    if row is not None and "inputs" in details_of(row):
        parts |= await _inputs(port, row)
    return {name: part for name, part in parts.items() if part[0]}


def _signals(rows: Sequence[SignalRow]) -> list[dict[str, Any]]:
    return [
        {"at": to_datetime(row.at), "name": row.name, "by": row.sender, "value": from_json(row.value)}
        | _reason(row.reason)
        for row in rows
    ]


def _reason(reason: str | None) -> dict[str, Any]:
    return {} if reason is None else {"reason": reason}


async def _inputs(port: Port, thread: ThreadRow) -> dict[str, Part]:
    waiting: list[InputRow] = []
    set_aside: list[InputRow] = []
    async for row in every_input(port, thread, first=1):
        if row.number in waiting_numbers(thread) or row.outcome == SET_ASIDE:
            (waiting if row.outcome is None else set_aside).append(row)
    with reading(thread.thread_id):
        return {
            name: (len(rows), [_input(row) for row in rows[:_LISTED]])
            for name, rows in (("waiting_inputs", waiting), ("inputs_set_aside", set_aside))
        }


def _input(row: InputRow) -> dict[str, Any]:
    stored = StoredInput.load(row.value or "")
    value = {channel: write[2] for channel, write in plain_json(stored.writes).items()}
    return {"at": to_datetime(row.at), "number": row.number, "by": stored.by, "value": value} | _reason(row.reason)
