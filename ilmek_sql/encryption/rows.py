"""Sealing and opening the values of whole rows, by the list of columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

from ilmek.errors import StorageError
from ilmek.storage.mail.extensions import InputRow, SignalRow
from ilmek.storage.port import MissingKeyError
from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow, ThreadRow, Transition, new_row
from ilmek.storage.streams.port import EventRow
from ilmek_sql.encryption.cipher import MARK, Cipher, NotAuthentic, UnknownKey, is_sealed
from ilmek_sql.encryption.columns import ENCRYPTED
from ilmek_sql.queries.changes import Changes
from ilmek_sql.queries.thread_rows import thread_row

Row = TypeVar("Row", CheckpointRow, EntryRow, PauseRow, EventRow, SignalRow, InputRow)
Layout = tuple[tuple[int, str], ...]
"""For each encrypted field of a row: its index, and a template that makes its place from the row and its owner."""


@cache
def _layout(table: str, fields: tuple[str, ...]) -> Layout:
    def template(column: str, bound: Sequence[str]) -> str:
        # SQLite gives 1 for True. No text holds NUL, so no two places read the same.
        parts = (f"{{{fields.index(name)}{':d' if name == 'is_snapshot' else ''}}}" for name in bound)
        return "\0".join([table, column, *parts])

    columns = ENCRYPTED.get(table, {})
    return tuple((fields.index(name), template(name, bound)) for name, bound in columns.items() if name in fields)


# A port's row leaves out the column that names its thread, which is its `owner` here.
_LAYOUTS: dict[type, Layout] = {
    CheckpointRow: _layout("ilmek_checkpoints", (*CheckpointRow._fields, "uid")),
    EntryRow: _layout("ilmek_journal", (*EntryRow._fields, "uid")),
    PauseRow: _layout("ilmek_pauses", PauseRow._fields),
    EventRow: _layout("ilmek_events", (*EventRow._fields, "uid")),
    SignalRow: _layout("ilmek_signals", (*SignalRow._fields, "thread_id")),
    InputRow: _layout("ilmek_inputs", (*InputRow._fields, "uid")),
}
[(_, _ERROR_PLACE)] = _layout("ilmek_threads", ThreadRow._fields)


class Encryption:
    """Without keys it seals nothing, and refuses what is sealed. Plain values always open; empty ones stay empty."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.cipher = Cipher(keys)
        self.has_keys = bool(keys)

    def seal(self, row: Row, owner: object = None) -> Row:
        return new_row(type(row), self._sealed(_LAYOUTS[type(row)], row, owner)) if self.has_keys else row

    def seal_columns(self, table: str, **row: Any) -> dict[str, Any]:
        """For a write that has only some of a row's columns."""
        if not self.has_keys:
            return row
        return dict(zip(row, self._sealed(_layout(table, tuple(row)), list(row.values())), strict=True))

    def seal_transition(self, transition: Transition) -> Transition:
        thread, checkpoints, entries, opened = transition[:4]
        if thread.error:
            thread = thread._replace(error=self.cipher.seal(thread.error, _ERROR_PLACE.format(*thread)))
        checkpoints = checkpoints and [self.seal(row, thread.uid) for row in checkpoints]
        entries = entries and [self.seal(row, thread.uid) for row in entries]
        opened = opened and [self.seal(row) for row in opened]
        return new_row(Transition, (thread, checkpoints, entries, opened, *transition[4:]))

    def seal_changes(self, changes: Changes) -> Changes:
        """A change that only clears a value need not know the columns that it is bound to."""
        sealed = dict(changes)
        for shape, rows in changes.items():
            table, fields = shape.table.name, (*shape.key, *shape.columns)
            if any(row[fields.index(name)] for name in ENCRYPTED.get(table, ()) if name in fields for row in rows):
                sealed[shape] = [self._sealed(_layout(table, fields), row) for row in rows]
        return sealed

    def open(self, row: Row, owner: object = None) -> Row:
        fields = None
        for index, place in _LAYOUTS[type(row)]:
            if is_sealed(text := row[index]):
                fields = fields or list(row)
                fields[index] = self._opened(cast(str, text), place.format(*row, owner))
        return row if fields is None else new_row(type(row), fields)

    def open_all(self, rows: list[Row], owner: object = None) -> list[Row]:
        """Without keys, one look at the start of each value is all that it costs."""
        if rows and not self.has_keys:
            layout = _LAYOUTS[type(rows[0])]
            if not [row for index, _ in layout for row in rows if str(row[index]).startswith(MARK)]:
                return rows
        return [self.open(row, owner) for row in rows]

    def open_columns(self, table: str, row: Mapping[str, Any]) -> dict[str, Any]:
        """A value that does not open stays as it is stored."""
        opened = dict(row)
        for column in ENCRYPTED.get(table, ()):
            if is_sealed(row[column]):
                with suppress(StorageError, TypeError, ValueError):  # a damaged column may have any type
                    opened[column] = self._opened(row[column], place_of(table, column, row))
        return opened

    def open_thread(self, row: ThreadRow) -> ThreadRow:
        if row.error is None or not is_sealed(row.error):
            return row
        return row._replace(error=self._opened(row.error, _ERROR_PLACE.format(*row)))

    def listed_thread(self, columns: Sequence[Any]) -> ThreadRow:
        """From the table's columns. An error that does not open says why, so that listing and deleting need no key."""
        if (row := thread_row(columns)).error is None:
            return row
        try:
            return self.open_thread(row)
        except StorageError as error:
            return row._replace(error=f"(not shown: {error})")

    def _sealed(self, layout: Layout, row: Sequence[Any], owner: object = None) -> list[Any]:
        fields = list(row)
        for index, place in layout:
            if text := row[index]:
                fields[index] = self.cipher.seal(text, place.format(*row, owner))
        return fields

    def _opened(self, sealed: str, place: str) -> str:
        try:
            return self.cipher.open(sealed, place)
        except UnknownKey as unknown:
            ours = f"has only {', '.join(self.cipher.key_ids)}" if self.has_keys else "has no keys"
            raise MissingKeyError(
                f"a value is encrypted with the key whose id is {unknown}, and this checkpointer {ours}; "
                "add that key to SQLCheckpointer(url, keys=[...]), or to ILMEK_KEYS for the ilmek command"
            ) from None
        except NotAuthentic:
            column = ".".join(place.split("\0")[:2])
            raise StorageError(
                f"an encrypted value in {column} is damaged: its row was changed, or moved from another place; "
                "restore it from a backup, or delete its thread"
            ) from None


def place_of(table: str, column: str, row: Mapping[str, Any]) -> str:
    bound = (column, *ENCRYPTED[table][column])
    [(_, template)] = _layout(table, bound)
    return template.format(*(row[name] for name in bound))
