"""SQLite's writes, run inside the writer's transaction. Each checks its guard before it changes anything."""

import sqlite3
import time
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from ilmek.storage.rows import CheckpointRow, EntryRow, Transition
from ilmek_sql.driver import thread_values
from ilmek_sql.queries import statements
from ilmek_sql.queries.changes import Changes, Shape
from ilmek_sql.queries.statements import Statement, Statements, Values, number, parameter, text
from ilmek_sql.renewals import Outcomes, Renewal

_REMOVALS = len(statements.thread_removal(statements.statements_for("sqlite", None), number("uid"), number("revision")))


def now() -> int:
    return time.time_ns() // 1000


def execute(connection: sqlite3.Connection, statement: Statement, values: Values) -> sqlite3.Cursor:
    values["now"] = now()
    return connection.execute(statement.sql, statement.arguments(values))


class Writes:
    def __init__(self, connection: sqlite3.Connection, sql: Statements) -> None:
        self._connection = connection
        self._sql = sql

    def append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoints: Sequence[CheckpointRow],
        changes: Changes | None,
    ) -> bool:
        if len(entries) + len(checkpoints) == 1 and not changes:
            table, [row] = ("journal", entries) if entries else ("checkpoints", checkpoints)
            if self._connection.execute(self._sql.get(_lone_row, table).sql, (*row, uid, lease)).rowcount:
                return True
        if not execute(self._connection, self._sql.get(statements.fence), {"uid": uid, "held": lease}).fetchall():
            return False
        self._add("journal", uid, entries)
        self._add("checkpoints", uid, checkpoints)
        if changes:
            self._apply(changes)
        return True

    def transition(self, transition: Transition, duration: int, changes: Changes | None) -> bool:
        row = transition.thread
        gate = self._sql.get(_creation if row.revision == 1 else statements.next_revision)
        if not execute(self._connection, gate, thread_values(transition, duration)).rowcount:
            return False
        self._add("journal", row.uid, transition.entries)
        self._add("checkpoints", row.uid, transition.checkpoints)
        if transition.request_id is not None:
            self._add("requests", row.uid, [(transition.request_id,)])
        if transition.closed:
            self._connection.executemany(self._sql.get(_closing).sql, [(token,) for token in transition.closed])
        if transition.opened:
            self._connection.executemany(self._sql.get(_opening).sql, transition.opened)
        if changes:
            self._apply(changes)
        return True

    def renew(self, renewals: Sequence[Renewal]) -> Outcomes:
        statement = self._sql.get(renewal)
        return [(each, execute(self._connection, statement, renewal_values(each)).rowcount > 0) for each in renewals]

    def drop_thread(self, uid: int, revision: int | None) -> bool:
        values = {"uid": uid, "revision": revision}
        counts = [
            execute(self._connection, self._sql.get(_removal, part), values).rowcount for part in range(2, _REMOVALS)
        ]
        return counts[-1] > 0

    def _apply(self, changes: Changes) -> None:
        for shape, rows in changes.items():
            statement = self._sql.get(_change, shape)
            names = [f"given_{name}" for name in (*shape.key, *shape.columns)]
            arguments = [statement.arguments(dict(zip(names, row, strict=True), now=now())) for row in rows]
            self._connection.executemany(statement.sql, arguments)

    def _add(self, table: str, uid: int, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._connection.executemany(self._sql.get(_addition, table).sql, [(uid, *row) for row in rows])


def renewal(sql: Statements) -> sa.Update:
    threads = sql.tables.threads
    held = threads.update().where(threads.c.uid == number("holder"), threads.c.lease == text("held"))
    return held.values(due_at=sql.now + number("duration"))


def renewal_values(renewal: Renewal) -> Values:
    return {"holder": renewal.uid, "held": renewal.lease, "duration": renewal.duration, "now": now()}


def _change(sql: Statements, shape: Shape) -> sa.ClauseElement:
    verb, table, key, columns, computed = shape
    given = {name: parameter(f"given_{name}", table.c[name]) for name in (*key, *columns)}
    if verb == "insert":
        return insert(table).values(given).on_conflict_do_nothing()
    chosen = [table.c[name] == given[name] for name in key]
    if verb == "delete":
        return table.delete().where(*chosen)
    return table.update().where(*chosen).values({name: given[name] for name in columns} | {**computed(sql, given)})


def _creation(sql: Statements) -> sa.ClauseElement:
    return insert(sql.tables.threads).values(statements.new_thread_values(sql)).on_conflict_do_nothing()


def _addition(sql: Statements, table: str) -> sa.ClauseElement:
    return insert(getattr(sql.tables, table)).on_conflict_do_nothing()


def _lone_row(sql: Statements, name: str) -> sa.ClauseElement:
    """The cheapest append. It counts no row both when it is refused and when the row was already there."""
    table: sa.Table = getattr(sql.tables, name)
    row = [parameter(f"row_{column.name}", column) for column in table.c if column.name != "uid"]
    return insert(table).from_select(list(table.c), statements.fence(sql).add_columns(*row)).on_conflict_do_nothing()


def _opening(sql: Statements) -> sa.ClauseElement:
    return insert(sql.tables.pauses).prefix_with("OR REPLACE")


def _closing(sql: Statements) -> sa.ClauseElement:
    return sql.tables.pauses.delete().where(sql.tables.pauses.c.token == text("token"))


def _removal(sql: Statements, part: int) -> sa.ClauseElement:
    return statements.thread_removal(sql, number("uid"), number("revision"))[part]
