"""The statements that both databases share: SQLAlchemy Core, compiled once, to be run on the driver's connection."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.dialects.sqlite.aiosqlite import SQLiteDialect_aiosqlite
from sqlalchemy.sql.compiler import SQLCompiler

from ilmek.storage.rows import CheckpointRow, EntryRow
from ilmek_sql.queries.mail_tables import WAITING
from ilmek_sql.queries.tables import tables_in

Expression: TypeAlias = sa.ColumnElement[Any]
Values: TypeAlias = dict[str, Any]

ONE: Expression = sa.literal_column("1")
LOWEST, HIGHEST = -(2**63), 2**63 - 1
# An update leaves these out, so that SQLite does not rewrite the indexes that hold only them.
_FIXED_AT_CREATION = ("thread_id", "uid", "graph", "created_at")


def number(name: str) -> Expression:
    return sa.bindparam(name, None, sa.BigInteger)


def text(name: str) -> Expression:
    return sa.bindparam(name, None, sa.Text)


def parameter(name: str, column: Expression) -> Expression:
    return text(name) if isinstance(column.type, sa.Text) else sa.bindparam(name, None, column.type)


class Statement:
    """SQL for one driver, with the order in which it takes its named values."""

    def __init__(self, clause: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled = clause.compile(dialect=dialect)
        assert isinstance(compiled, SQLCompiler)
        self.sql = compiled.string
        self._names = compiled.positiontup or []
        self._defaults = [compiled.binds[name].value for name in self._names]

    def arguments(self, values: Mapping[str, Any]) -> list[Any]:
        return list(map(values.get, self._names, self._defaults))


class Statements:
    """Builds clauses over one schema's tables, and keeps each compiled."""

    def __init__(self, dialect: str, schema: str | None) -> None:
        self.tables = tables_in(schema)
        self._compiled: dict[Hashable, Statement] = {}
        self.dialect: sa.Dialect
        self.now: Expression
        if dialect == "sqlite":
            # SQLite's own clock counts milliseconds, and is this machine's anyway.
            self.dialect, self.now = SQLiteDialect_aiosqlite(paramstyle="qmark"), number("now")
        else:
            self.dialect = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
            self.now = sa.literal_column("(date_part('epoch', statement_timestamp()) * 1e6)::bigint", sa.BigInteger)

    def get(self, build: Callable[..., sa.ClauseElement], *shape: Hashable) -> Statement:
        """The statement that `build(self, *shape)` gives."""
        if (statement := self._compiled.get((build, shape))) is None:
            statement = self._compiled[build, shape] = Statement(build(self, *shape), self.dialect)
        return statement


@lru_cache(maxsize=32)
def statements_for(dialect: str, schema: str | None) -> Statements:
    """Shared by checkpointers, because compiling costs more than connecting."""
    return Statements(dialect, schema)


def thread(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    return with_time(sql, sa.select(threads).where(threads.c.thread_id == text("thread_id")).subquery())


def with_time(sql: Statements, rows: sa.FromClause) -> sa.ClauseElement:
    """Each row with the time as its first column. With no rows, the time and nulls."""
    return sa.select(sql.now, rows).select_from(sa.select(ONE).subquery().outerjoin(rows, sa.true()))


def state(sql: Statements, at_head: bool, only_tail: bool = False) -> sa.ClauseElement:
    """A thread's row, checkpoints and entries in one result, and so as of one instant. Each kind has its columns."""
    tables = sql.tables
    threads, checkpoints, journal, requests = tables.threads, tables.checkpoints, tables.journal, tables.requests
    found = sa.select(threads).where(threads.c.thread_id == text("thread_id")).cte("found")
    uid = sa.select(found.c.uid).scalar_subquery()
    wanted = sa.select(checkpoints.c.seq, checkpoints.c.scope).where(checkpoints.c.uid == uid)
    if at_head:
        last = wanted.order_by(checkpoints.c.seq.desc()).limit(ONE).cte("wanted")
    else:
        last = wanted.where(checkpoints.c.seq == number("at")).cte("wanted")
    seq, scope = sa.select(last.c.seq).scalar_subquery(), sa.select(last.c.scope).scalar_subquery()
    first = sa.case((seq == number("known"), seq), else_=_snapshot_at_or_before(sql, uid, seq))
    seen = sa.exists().where(requests.c.uid == uid, requests.c.request_id == text("request_id"))
    in_journal = [journal.c.uid == uid, journal.c.scope == scope]
    if only_tail:
        in_journal.append(journal.c.seq >= sa.case((scope == number("scope"), number("first")), else_=number("lowest")))
    parts = [
        [sql.now, seen, *found.c],
        _columns(checkpoints, CheckpointRow._fields),
        _columns(journal, EntryRow._fields),
    ]

    def only(part: Sequence[Expression]) -> list[Expression]:
        return [c if each is part else sa.cast(sa.null(), plain_type(c)) for each in parts for c in each]

    return sa.union_all(
        sa.select(*only(parts[0])).select_from(sa.select(ONE).subquery().outerjoin(found, sa.true())),
        sa.select(*only(parts[1])).where(checkpoints.c.uid == uid, checkpoints.c.seq.between(first, seq)),
        sa.select(*only(parts[2])).where(*in_journal),
    )


def history(sql: Statements) -> sa.ClauseElement:
    checkpoints = sql.tables.checkpoints
    oldest = sa.select(sa.func.min(_newest_before(sql).subquery().c.seq)).scalar_subquery()
    return sa.select(*_columns(checkpoints, CheckpointRow._fields)).where(
        checkpoints.c.uid == number("uid"),
        checkpoints.c.seq >= _snapshot_at_or_before(sql, number("uid"), oldest),
        checkpoints.c.seq < number("before"),
    )


def entries(sql: Statements) -> sa.ClauseElement:
    journal = sql.tables.journal
    in_scopes = journal.c.scope.between(number("first"), number("last"))
    return sa.select(*_columns(journal, EntryRow._fields)).where(journal.c.uid == number("uid"), in_scopes)


def entry_if_held(sql: Statements) -> sa.Select[Any]:
    """The entry at one place in the journal, or a row of nulls; but no row unless the thread has this lease."""
    journal, held = sql.tables.journal, fence(sql).subquery()
    in_place = sa.and_(journal.c.uid == held.c.uid, journal.c.scope == number("scope"), journal.c.seq == number("seq"))
    return sa.select(*_columns(journal, EntryRow._fields)).select_from(held.outerjoin(journal, in_place))


def checkpoint_count(sql: Statements) -> sa.ClauseElement:
    checkpoints = sql.tables.checkpoints
    return sa.select(sa.func.count()).where(checkpoints.c.uid == number("uid"), checkpoints.c.seq < number("before"))


def fence(sql: Statements) -> sa.Select[Any]:
    """The thread's uid, if its row has this lease."""
    threads = sql.tables.threads
    return sa.select(threads.c.uid).where(threads.c.uid == number("uid"), threads.c.lease == text("held"))


def new_thread_values(
    sql: Statements, given: Callable[[str, Expression], Expression] = parameter
) -> dict[str, Expression]:
    """`given` gives the value of this name, for a column like this one."""
    threads = sql.tables.threads
    values = {column.name: given(f"threads_{column.name}", column) for column in threads.c}
    lease_end = sql.now + given("duration", threads.c.due_at)
    return values | {"due_at": sa.case((values["lease"].is_(None), values["due_at"]), else_=lease_end)}


def revised_values(sql: Statements, values: dict[str, Expression]) -> dict[str, Expression]:
    """What an update sets of `new_thread_values`. A lease that stays keeps its end."""
    threads = sql.tables.threads
    due_at = sa.case((threads.c.lease == values["lease"], threads.c.due_at), else_=values["due_at"])
    return {name: value for name, value in values.items() if name not in _FIXED_AT_CREATION} | {"due_at": due_at}


def next_revision(sql: Statements) -> sa.Update:
    threads, values = sql.tables.threads, new_thread_values(sql)
    one_behind = threads.update().where(threads.c.uid == values["uid"], threads.c.revision == values["revision"] - ONE)
    unless_renewed = sa.or_(sa.not_(sa.bindparam("if_lapsed", None, sa.Boolean)), threads.c.due_at <= sql.now)
    return one_behind.where(unless_renewed).values(revised_values(sql, values))


def snapshot(sql: Statements) -> sa.ClauseElement:
    checkpoints = sql.tables.checkpoints
    chosen = checkpoints.update().where(checkpoints.c.uid == number("owner"), checkpoints.c.seq == number("chosen"))
    return chosen.values(is_snapshot=sa.true(), parent=sa.null(), state=text("whole"), tasks=text("all_tasks"))


def checkpoint_removal(sql: Statements) -> sa.ClauseElement:
    checkpoints = sql.tables.checkpoints
    oldest = sa.select(sa.func.min(_newest_before(sql).subquery().c.seq)).scalar_subquery()
    return checkpoints.delete().where(
        checkpoints.c.uid == number("uid"), checkpoints.c.seq >= oldest, checkpoints.c.seq < number("before")
    )


def entry_removal(sql: Statements, spared: Sequence[str] = ()) -> sa.ClauseElement:
    journal, other = sql.tables.journal, sql.tables.journal.alias()
    address = "rowid" if sql.dialect.name == "sqlite" else "ctid"
    batch: sa.Select[Any] = sa.select(sa.literal_column(address)).select_from(other)
    batch = batch.where(other.c.uid == number("uid"), other.c.scope < number("before")).limit(number("limit"))
    batch = batch.where(*(other.c.kind != sa.literal(kind, sa.Text) for kind in spared))
    if sql.dialect.name == "sqlite":
        return journal.delete().where(sa.literal_column(address).in_(batch))
    return journal.delete().where(sa.literal_column(address) == sa.any_(sa.func.array(batch.scalar_subquery())))


def thread_removal(sql: Statements, uid: Expression, revision: Expression) -> list[sa.ClauseElement]:
    """To run in order in one transaction: lock the row, empty the other tables, delete the row."""
    tables = sql.tables
    threads = tables.threads
    chosen = sa.and_(threads.c.uid == uid, threads.c.revision == sa.func.coalesce(revision, threads.c.revision))
    owner = sa.select(threads.c.uid).where(chosen)
    thread_id = sa.select(threads.c.thread_id).where(chosen).scalar_subquery()
    owned = (tables.checkpoints, tables.journal, tables.requests, tables.events, tables.event_floors, tables.tags)
    boxes, signals = tables.mailboxes, tables.signals
    its_signals = signals.c.thread_id == thread_id
    # A delivery does not move the revision, so a removal that goes by it leaves the signals that wait.
    is_unwanted = sa.or_(revision.is_(None), signals.c.state != sa.literal_column(f"'{WAITING}'"))
    return [
        # A sender locks the mailbox and then the thread, so the other order could deadlock.
        sa.select(ONE).where(boxes.c.thread_id == thread_id).with_for_update(),
        owner.with_for_update(),
        *(table.delete().where(table.c.uid == owner.scalar_subquery()) for table in (*owned, tables.inputs)),
        tables.pauses.delete().where(tables.pauses.c.thread_id == thread_id),
        signals.delete().where(its_signals, is_unwanted),
        boxes.delete().where(boxes.c.thread_id == thread_id, ~sa.exists().where(its_signals)),
        threads.delete().where(chosen),
    ]


def _columns(table: sa.Table, names: Sequence[str]) -> list[Expression]:
    return [table.c[name] for name in names]


def plain_type(column: Expression) -> sa.types.TypeEngine[Any]:
    """The column's type without its collation."""
    return sa.Text() if isinstance(column.type, sa.Text) else column.type


def _newest_before(sql: Statements) -> sa.Select[Any]:
    other = sql.tables.checkpoints.alias()
    below = sa.select(other.c.seq).where(other.c.uid == number("uid"), other.c.seq < number("before"))
    return below.order_by(other.c.seq.desc()).limit(number("limit"))


def _snapshot_at_or_before(sql: Statements, uid: Expression, seq: Expression) -> Expression:
    other = sql.tables.checkpoints.alias()
    snapshots = sa.select(other.c.seq).where(other.c.uid == uid, other.c.seq <= seq, other.c.is_snapshot)
    nearest = snapshots.order_by(other.c.seq.desc()).limit(ONE).scalar_subquery()
    return sa.func.coalesce(nearest, sa.literal_column("0"))
