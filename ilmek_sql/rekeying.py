"""Moving every value to the first key, beside live runs.

A value is replaced only if it and the columns that it is bound to are still as they were read, and nothing else of its
row changes. So no run notices, and a rekey that is killed has lost nothing: the next one passes over what is done.
"""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from ilmek.storage.commits import retrying
from ilmek.storage.port import Port
from ilmek_sql.client import Client
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.encryption.cipher import NotAuthentic, UnknownKey, is_sealed
from ilmek_sql.encryption.columns import ENCRYPTED
from ilmek_sql.encryption.rows import place_of
from ilmek_sql.queries.statements import Expression, Statements, Values, number, parameter, plain_type, text
from ilmek_sql.sqlite.driver import SQLiteDriver

_PAGE = 200  # rows
_LONGEST_IN_A_PAGE = 2**14  # a longer value is read and written alone, which bounds the memory
_MOST_PASSES = 4

Progress = Callable[[str, int], object]


@dataclass(frozen=True)
class RekeyReport:
    """What `rekey` did, in numbers of values."""

    key_id: str  # of the first key
    moved: int
    left: int  # plain or under another key when last seen: written meanwhile, or locked
    missing_keys: dict[str, int]  # by the id of the key that they need
    damaged: int

    @property
    def is_complete(self) -> bool:
        """Whether a whole pass found every value under the first key."""
        return not (self.left or self.missing_keys or self.damaged)


@dataclass
class _Tally:
    found: int = 0
    moved: int = 0
    damaged: int = 0
    missing_keys: Counter[str] = field(default_factory=Counter)


async def rekey(port: Port, client: Client, on_progress: Progress | None) -> RekeyReport:
    moved = 0
    for _ in range(_MOST_PASSES):
        tally = _Tally()
        for table, columns in ENCRYPTED.items():
            for column in columns:
                async for count in _Column(port, client, table, column, tally).move():
                    if on_progress:
                        on_progress(f"{table}.{column}", count)
        moved += tally.moved
        if not tally.found:
            break
    return RekeyReport(client.encryption.cipher.key_ids[0], moved, tally.found, dict(tally.missing_keys), tally.damaged)


class _Column:
    """One pass over one column, in the order of its table's key."""

    def __init__(self, port: Port, client: Client, table: str, column: str, tally: _Tally) -> None:
        self._port, self._client, self._tally = port, client, tally
        self._cipher = client.encryption.cipher
        self._shape = table, column
        self._key, self._fields = _names(client.sql, table, column)

    async def move(self) -> AsyncIterator[int]:
        """Yields how many rows it has passed, after each page."""
        column, after, count = self._shape[1], None, 0
        while True:
            values = {"prefix": self._cipher.prefix, "limit": _PAGE} | (after or {})
            page = await retrying(self._port, self._client.read_page, values, _page, *self._shape, after is not None)
            rows = [dict(zip(self._fields, each, strict=True)) for _, *each in page]
            due = [row for row, (is_due, *_) in zip(rows, page, strict=True) if is_due]
            await self._replace([row for row in due if row[column] is not None])
            for row in due:
                if row[column] is None:
                    found = await retrying(self._port, self._client.read, self._at(row), _one, *self._shape)
                    await self._replace([dict(zip(self._fields, each, strict=True)) for each in found])
            yield (count := count + len(page))
            if len(page) < _PAGE:
                return
            after = self._at(rows[-1])

    def _at(self, row: Values) -> Values:
        return {f"at_{name}": row[name] for name in self._key}

    async def _replace(self, rows: Sequence[Values]) -> None:
        changes = [
            {f"at_{name}": value for name, value in row.items()} | {"new": new}
            for row in rows
            if (new := self._anew(row))
        ]
        if changes:
            self._tally.found += len(changes)
            self._tally.moved += await retrying(self._port, self._write, changes)

    def _anew(self, row: Values) -> str | None:
        try:
            value, place = row[self._shape[1]], place_of(*self._shape, row)
            if not value:  # a signal or an input that was taken since its page was read
                return None
            if not isinstance(value, str):
                raise NotAuthentic
            return self._cipher.seal(self._cipher.open(value, place) if is_sealed(value) else value, place)
        except UnknownKey as unknown:
            self._tally.missing_keys[str(unknown)] += 1
        except (NotAuthentic, TypeError, ValueError):  # SQLite lets any column hold any type
            self._tally.damaged += 1
        return None

    async def _write(self, changes: list[Values]) -> int:
        client = self._client
        if not isinstance(driver := await client.driver(), SQLiteDriver):
            return await client.write({"changes": to_json(changes).decode()}, _replacements, *self._shape)
        statement = client.sql.get(_replacement, *self._shape)

        def write(connection: sqlite3.Connection) -> int:
            return connection.executemany(statement.sql, map(statement.arguments, changes)).rowcount

        try:
            return await driver.writer.commit(write)
        except DRIVER_ERRORS as error:
            raise storage_error(error, client.database) from None


def _table(sql: Statements, name: str) -> sa.Table:
    return next(table for table in sql.tables.metadata.tables.values() if table.name == name)


def _names(sql: Statements, table: str, column: str) -> tuple[list[str], list[str]]:
    """The table's key; and the columns to read, with the value last."""
    key = [each.name for each in _table(sql, table).primary_key]
    return key, list(dict.fromkeys([*key, *ENCRYPTED[table][column], column]))


def _page(sql: Statements, name: str, column: str, has_start: bool) -> sa.ClauseElement:
    """It gives the rows that are done too, so that no statement's time grows with the table."""
    table, (key, fields) = _table(sql, name), _names(sql, name, column)
    value, order = table.c[column], [table.c[each] for each in key]
    size = sa.func.length(value) if sql.dialect.name == "sqlite" else sa.func.octet_length(value)
    start = sa.func.substr(value, sa.literal_column("1"), sa.func.length(text("prefix")))
    is_due = sa.and_(size > sa.literal_column("0"), start != text("prefix"))
    if_short = sa.case((sa.and_(size <= sa.literal_column(f"{_LONGEST_IN_A_PAGE}"), is_due), value))
    rows = sa.select(is_due, *(table.c[each] for each in fields[:-1]), if_short)
    if has_start:
        rows = rows.where(sa.tuple_(*order) > sa.tuple_(*(parameter(f"at_{each.name}", each) for each in order)))
    return rows.order_by(*order).limit(number("limit"))


def _one(sql: Statements, name: str, column: str) -> sa.ClauseElement:
    table, (_, fields) = _table(sql, name), _names(sql, name, column)
    is_at = [each == parameter(f"at_{each.name}", each) for each in table.primary_key]
    return sa.select(*(table.c[each] for each in fields)).where(*is_at)


def _is_as_read(table: sa.FromClause, key: Sequence[str], read: Mapping[str, Expression]) -> list[Expression]:
    """Only = can use the key's index, and only the other columns can be NULL."""
    return [
        table.c[name] == value if name in key else table.c[name].is_not_distinct_from(value)
        for name, value in read.items()
    ]


def _replacement(sql: Statements, name: str, column: str) -> sa.ClauseElement:
    table, (key, fields) = _table(sql, name), _names(sql, name, column)
    read = {each: parameter(f"at_{each}", table.c[each]) for each in fields}
    return table.update().where(*_is_as_read(table, key, read)).values({column: text("new")})


def _replacements(sql: Statements, name: str, column: str) -> sa.ClauseElement:
    """For PostgreSQL. It passes over a locked row, and so can deadlock with no run."""
    table, (key, fields) = _table(sql, name), _names(sql, name, column)
    other = table.alias("other")
    columns = [sa.column(f"at_{each}", plain_type(table.c[each])) for each in fields]
    records = sa.func.json_to_recordset(sa.cast(text("changes"), sa.JSON))
    given = records.table_valued(*columns, sa.column("new", sa.Text))
    given = given.render_derived("given", with_types=True)
    is_same = _is_as_read(other, key, {each: given.c[f"at_{each}"] for each in fields})
    row: sa.Select[Any] = sa.select(sa.literal_column("other.ctid")).where(*is_same)
    lock = row.correlate(given).with_for_update(key_share=True, skip_locked=True).scalar_subquery()
    tried = sa.select(lock.label("address"), given.c.new).select_from(given).cte("tried").prefix_with("MATERIALIZED")
    address: Expression = sa.literal_column("ctid")
    every_locked = sa.any_(sa.func.array(sa.select(tried.c.address).scalar_subquery()))
    return table.update().where(address == tried.c.address, address == every_locked).values({column: tried.c.new})
