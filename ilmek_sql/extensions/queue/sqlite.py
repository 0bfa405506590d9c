"""The queue's writes on SQLite, each inside the writer's transaction."""

import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from ilmek.storage.queue.claims import Ceiling, ClaimRow, Order, claimed_row
from ilmek.storage.rows import CheckpointRow, ThreadRow, Transition
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.extensions.queue import statements
from ilmek_sql.extensions.queue.base import SQLQueue
from ilmek_sql.queries.statements import LOWEST, Statements, number, text
from ilmek_sql.queries.thread_rows import thread_row
from ilmek_sql.sqlite.driver import SQLiteDriver
from ilmek_sql.sqlite.writes import Writes, execute, now

T = TypeVar("T")

_CLAIMED = ("status", "revision", "lease", "due_at", "stamps", "updated_at")


class SQLiteQueue(SQLQueue):
    async def write_lanes(self, moves: Sequence[tuple[int, int, str]]) -> None:
        statement = self._client.sql.get(_move)
        rows = [statement.arguments({"owner": uid, "at": revision, "to": lane}) for uid, revision, lane in moves]
        await self._commit(lambda connection: connection.executemany(statement.sql, rows).rowcount)

    async def write_claims(
        self, orders: Sequence[Order], ceilings: Sequence[Ceiling], prefix: str
    ) -> Sequence[ClaimRow]:
        return await self._commit(partial(self._claim, orders, ceilings, prefix))

    async def write_tick(self, schedule: str, tick: int, thread: ThreadRow, checkpoint: CheckpointRow) -> None:
        checkpoint = self._client.encryption.seal(checkpoint, thread.uid)

        def write(connection: sqlite3.Connection) -> None:
            sql = self._client.sql
            if execute(connection, sql.get(statements.next_tick), {"name": schedule, "due": tick}).rowcount:
                Writes(connection, sql).transition(Transition(thread, [checkpoint]), 0, None)

        await self._commit(write)

    async def _commit(self, work: Callable[[sqlite3.Connection], T]) -> T:
        driver = await self._client.driver()
        assert isinstance(driver, SQLiteDriver)
        try:
            return await driver.writer.commit(work)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self._client.database) from None

    def _claim(
        self, orders: Sequence[Order], ceilings: Sequence[Ceiling], prefix: str, connection: sqlite3.Connection
    ) -> list[ClaimRow]:
        sql, claims, periods = self._client.sql, [], {}
        for quota, most, period in ceilings:
            if execute(connection, sql.get(_within), {"name": quota, "most": most}).fetchall():
                periods[quota] = period
                execute(connection, sql.get(_freeing), {"name": quota})
        for order in orders:
            for before in self._found(connection, order) if periods.keys() >= set(order.quotas) else ():
                claims.append(claim := ClaimRow(now(), before))
                row = claimed_row(claim, prefix, self._lease)
                values = {f"new_{name}": value for name, value in row._asdict().items()}
                execute(connection, sql.get(_claiming), values)
                for quota in order.quotas:
                    values |= {"name": quota, "period": periods[quota]}
                    execute(connection, sql.get(_counting), values)
                    execute(connection, sql.get(_placing), values)
        return claims

    def _found(self, connection: sqlite3.Connection, order: Order) -> list[ThreadRow]:
        values = order._asdict() | {"limit": order.size, "after_time": LOWEST, "after_uid": LOWEST}
        rows = execute(connection, self._client.sql.get(statements.lane if order.uid is None else _one), values)
        return [thread_row(row[1:]) for row in rows.fetchall() if row[1] is not None]


def _move(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    chosen = threads.update().where(threads.c.uid == number("owner"), threads.c.revision == number("at"))
    return chosen.values(lane=text("to"))


def _one(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    is_due = (threads.c.lease.is_(None), threads.c.due_at <= sql.now, threads.c.version <= number("version"))
    return sa.select(sql.now, threads).where(threads.c.uid == number("uid"), *is_due)


def _claiming(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    values = {name: sa.bindparam(f"new_{name}", None, threads.c[name].type) for name in _CLAIMED}
    return threads.update().where(threads.c.uid == number("new_uid")).values(values)


def _within(sql: Statements) -> sa.ClauseElement:
    quotas = sql.tables.quotas
    return sa.select(quotas.c.taken).where(quotas.c.quota == text("name"), quotas.c.taken <= number("most"))


def _freeing(sql: Statements) -> sa.ClauseElement:
    places = sql.tables.places
    return places.delete().where(places.c.quota == text("name"), statements.is_free(sql))


def _counting(sql: Statements) -> sa.ClauseElement:
    quotas = sql.tables.quotas
    last_end = sa.func.max(quotas.c.last_end, sql.now + number("period"))
    return quotas.update().where(quotas.c.quota == text("name")).values(taken=quotas.c.taken + 1, last_end=last_end)


def _placing(sql: Statements) -> sa.ClauseElement:
    quotas, places = sql.tables.quotas, sql.tables.places
    ends_at = sa.case((number("period") > statements.ZERO, quotas.c.last_end), else_=statements.ZERO)
    row = sa.select(quotas.c.quota, ends_at, quotas.c.taken, number("new_uid"), text("new_lease"))
    return places.insert().from_select(list(places.c), row.where(quotas.c.quota == text("name")))
