"""Mailboxes: a row for each thread id, and one for each signal, which stays without its value once it is taken."""

import sqlite3
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter

import sqlalchemy as sa
from pydantic_core import to_json

from ilmek.storage.extensions import Attachment
from ilmek.storage.mail.extensions import Delivery, Mailboxes, SignalRow
from ilmek_sql.client import Client
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.extensions.mail import deliveries
from ilmek_sql.extensions.mail.deliveries import at_start, digests, literal
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.queries.changes import Rows, update
from ilmek_sql.queries.mail_tables import SET_ASIDE, TAKEN, WAITING
from ilmek_sql.queries.statements import Expression, Statements, Values, number, text, with_time
from ilmek_sql.sqlite.driver import SQLiteDriver
from ilmek_sql.sqlite.writes import execute

_at = attrgetter("at")


class SQLMailboxes(Mailboxes):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def write_signal(
        self,
        thread_id: str,
        key: str,
        name: str,
        value: str,
        *,
        request_id: str | None,
        limit: int,
        sender: str | None = None,
    ) -> Delivery:
        value = self._client.encryption.seal(SignalRow(key, name, value, 0, None, sender), thread_id).value
        values = {"thread": thread_id, "pattern": f"%{digests([name])}%", "limit": limit, "given_sender": sender}
        values |= {"given_key": key, "given_name": name, "given_value": value, "given_request_id": request_id}
        while True:
            is_added, graph = await self._add(values)
            if is_added:
                return Delivery("stored", graph)
            await self._client.write(values, deliveries.recount)
            [(is_stored, is_repeated, is_full)] = await self._client.read(values, deliveries.refusal)
            if is_stored or is_repeated or is_full:
                return Delivery("stored" if is_stored else "repeated" if is_repeated else "full", graph)

    async def _add(self, values: Values) -> tuple[bool, str | None]:
        driver = await self._client.driver()
        try:
            if isinstance(driver, SQLiteDriver):
                return await driver.writer.commit(partial(_add_in_sqlite, driver.sql, values))
            assert isinstance(driver, PostgresDriver)
            [(is_added, graph)] = await driver.write_rows(driver.sql.get(deliveries.delivery), values)
        except DRIVER_ERRORS as error:
            raise storage_error(error, driver.database) from None
        return is_added, graph

    async def write_watch(self, thread_id: str, lease: str, names: Collection[str]) -> bool:
        values = {"thread": thread_id, "held": lease, "digests": digests(names)}
        while not await self._client.write(values, deliveries.watch):
            if not (await self._client.read(values, deliveries.holding))[0][0]:
                return False
        return True

    async def read_signals(self, thread_id: str, after: Mapping[str, int], limit: int) -> Sequence[SignalRow]:
        values: Values = {"thread": thread_id, "limit": limit}
        if len(after) == 1:
            [(values["wanted"], values["after"])] = after.items()
        else:
            values["wanted"] = to_json(after).decode()
        rows = await self._client.read_page(values, _oldest if len(after) == 1 else _oldest_of_each)
        return self._signals(rows, thread_id)

    async def read_mailbox(self, thread_id: str, *, set_aside: bool, limit: int) -> tuple[int, Sequence[SignalRow]]:
        rows = await self._client.read({"thread": thread_id, "limit": limit}, _in_state, set_aside)
        return rows[0][0] if rows else 0, self._signals([row[1:] for row in rows], thread_id)

    def _signals(self, rows: Rows, thread_id: str) -> list[SignalRow]:
        return sorted((self._client.encryption.open(SignalRow._make(row), thread_id) for row in rows), key=_at)

    async def read_newest(self, thread_id: str) -> int | None:
        at: int | None = (await self._client.read({"thread": thread_id}, _newest))[0][0]
        return at

    async def read_mailboxes(self, *, after: str, limit: int) -> tuple[int, Sequence[str]]:
        rows = await self._client.read_page({"after": after, "limit": limit}, _mailboxes)
        return rows[0][0], sorted(row[1] for row in rows if row[1] is not None)

    def taking(self, keys: Sequence[str]) -> Attachment:
        return update(self._client.sql.tables.signals, ["key"], ["state", "value"], [(k, TAKEN, None) for k in keys])

    def setting_aside(self, key: str, reason: str) -> Attachment:
        return update(self._client.sql.tables.signals, ["key"], ["state", "reason"], [(key, SET_ASIDE, reason)])

    async def drop_taken(self, thread_id: str, *, until: int) -> None:
        await self._client.write({"thread": thread_id, "until": until}, _taken_removal)

    async def drop_unclaimed(self, thread_id: str, *, until: int) -> None:
        values = {"thread": thread_id, "until": until}
        if (await self._client.read(values, _unclaimed))[0][0]:
            await self._client.write(values, _unclaimed_removal)
            await self._client.write(values, _mailbox_removal)


def _add_in_sqlite(sql: Statements, values: Values, connection: sqlite3.Connection) -> tuple[bool, str | None]:
    if not execute(connection, sql.get(deliveries.counting), values).rowcount:
        return False, None
    execute(connection, sql.get(deliveries.addition), values)
    if not execute(connection, sql.get(deliveries.ringing), values).rowcount:
        return True, None
    return True, execute(connection, sql.get(_graph), values).fetchall()[0][0]


def _graph(sql: Statements) -> sa.ClauseElement:
    return sa.select(sql.tables.threads.c.graph).where(sql.tables.threads.c.thread_id == text("thread"))


def _columns(signals: sa.FromClause) -> list[Expression]:
    return [signals.c[name] for name in SignalRow._fields]


def _waiting(signals: sa.FromClause, name: Expression, after: Expression) -> sa.Select[tuple[object, ...]]:
    wanted = (signals.c.thread_id == text("thread"), signals.c.name == name, signals.c.at > after)
    waiting = sa.select(*_columns(signals)).where(signals.c.state == literal(WAITING), *wanted)
    return waiting.order_by(signals.c.at).limit(number("limit"))


def _oldest(sql: Statements) -> sa.ClauseElement:
    return _waiting(sql.tables.signals, text("wanted"), number("after"))


def _oldest_of_each(sql: Statements) -> sa.ClauseElement:
    """One walk of the index for each name in a JSON object."""
    signals, other = sql.tables.signals, sql.tables.signals.alias()
    if sql.dialect.name == "sqlite":
        wanted = sa.func.json_each(text("wanted")).table_valued("key", "value")
        keys = _waiting(other, wanted.c.key, wanted.c.value).with_only_columns(other.c.key).correlate(wanted)
        found = sa.select(*_columns(signals)).select_from(wanted.join(signals, signals.c.key.in_(keys)))
    else:
        wanted = sa.func.json_each_text(sa.cast(text("wanted"), sa.JSON)).table_valued("key", "value")
        each = _waiting(other, wanted.c.key, sa.cast(wanted.c.value, sa.BigInteger)).correlate(wanted).lateral()
        found = sa.select(each).select_from(wanted.join(each, sa.true()))
    return found


def _in_state(sql: Statements, set_aside: bool) -> sa.ClauseElement:
    signals, other = sql.tables.signals, sql.tables.signals.alias()
    state = literal(SET_ASIDE if set_aside else WAITING)
    keys = sa.select(other.c.key).where(other.c.thread_id == text("thread"), other.c.state == state)
    count = keys.with_only_columns(sa.func.count()).scalar_subquery()
    oldest = keys.order_by(other.c.at).limit(number("limit"))
    return sa.select(count, *_columns(signals)).where(signals.c.key.in_(oldest))


def _newest(sql: Statements) -> sa.ClauseElement:
    signals = sql.tables.signals
    waiting = (signals.c.thread_id == text("thread"), signals.c.state == literal(WAITING))
    return sa.select(sa.func.max(signals.c.at)).where(*waiting)


def _mailboxes(sql: Statements) -> sa.ClauseElement:
    thread_id = sql.tables.mailboxes.c.thread_id
    page = sa.select(thread_id).where(thread_id > text("after")).order_by(thread_id).limit(number("limit"))
    return with_time(sql, page.subquery())


def _has_no_thread(sql: Statements) -> Expression:
    return ~sa.exists().where(sql.tables.threads.c.thread_id == text("thread"))


def _unclaimed(sql: Statements) -> sa.ClauseElement:
    has_mailbox = sa.exists().where(sql.tables.mailboxes.c.thread_id == text("thread"))
    return sa.select(sa.and_(has_mailbox, _has_no_thread(sql)))


def _old_signals(sql: Statements) -> sa.Delete:
    signals = sql.tables.signals
    return signals.delete().where(signals.c.thread_id == text("thread"), signals.c.at <= number("until"))


def _taken_removal(sql: Statements) -> sa.ClauseElement:
    signals = sql.tables.signals
    return _old_signals(sql).where(signals.c.request_id.is_(None), signals.c.state == literal(TAKEN))


def _unclaimed_removal(sql: Statements) -> sa.ClauseElement:
    return _old_signals(sql).where(_has_no_thread(sql))


def _mailbox_removal(sql: Statements) -> sa.ClauseElement:
    """A signal or a watch that commits while this statement runs keeps the mailbox."""
    box, is_empty = sql.tables.mailboxes, ~sa.exists().where(sql.tables.signals.c.thread_id == text("thread"))
    unchanged = [box.c[column] == at_start(sql, column) for column in ("last_at", "watches")]
    return box.delete().where(box.c.thread_id == text("thread"), is_empty, _has_no_thread(sql), *unchanged)
