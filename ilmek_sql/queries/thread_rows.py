"""A thread's row to and from its table, where its details are one more column."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.errors import StorageError
from ilmek.storage.details import DetailedRow
from ilmek.storage.rows import ThreadRow, new_row

_DETAILS = len(ThreadRow._fields)
DAMAGED = "a stored row is damaged; restore the database from a backup, or delete the thread"


def thread_row(columns: Sequence[Any]) -> ThreadRow:
    """From the table's columns, in their order."""
    row = new_row(ThreadRow, columns[:_DETAILS])
    if columns[_DETAILS] is None:
        return row
    try:
        details: Any = from_json(columns[_DETAILS])
        if isinstance(details, dict):
            return DetailedRow.of(row, details)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        pass
    raise StorageError(f'thread "{row.thread_id}": {DAMAGED}')


def details_text(row: ThreadRow) -> str | None:
    return to_json(row.details).decode() if isinstance(row, DetailedRow) else None
