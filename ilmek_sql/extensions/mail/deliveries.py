"""The statements by which a signal and a halting run cannot miss each other.

Both write the mailbox's row, so one of them comes first. A statement on PostgreSQL then sees the newest version of
that row, but all else as of its own start. So one that depends on the thread's row gives up if a watch was written
after its start, and is sent again.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ilmek.storage.commits import STAMP_LENGTH, STAMPS_KEPT
from ilmek_sql.queries.mail_tables import WAITING
from ilmek_sql.queries.statements import ONE, Expression, Statements, number, text

ZERO: Expression = sa.literal_column("0")


def literal(word: str) -> Expression:
    """In the SQL itself, where the planner can match it to a partial index."""
    return sa.literal_column(f"'{word}'", sa.Text)


def digests(names: Iterable[str]) -> str:
    """Two names with one digest would only wake a thread for nothing."""
    return " ".join(hashlib.sha256(name.encode()).hexdigest()[:12] for name in names)


def delivery(sql: Statements) -> sa.ClauseElement:
    """For PostgreSQL, the three statements below as one. Gives whether the signal was added, and the graph it rang."""
    box = counting(sql).returning(sql.tables.mailboxes.c.last_at, sql.tables.mailboxes.c.rung_at).cte("box")
    added = addition(sql, box).returning(sql.tables.signals.c.key).cte("added")
    rung = ringing(sql, box).returning(sql.tables.threads.c.graph).cte("rung")
    return sa.select(sa.exists(added.select()), rung.select().scalar_subquery())


def counting(sql: Statements) -> postgresql.Insert | sqlite.Insert:
    """Give the signal its place in the mailbox, and end a watch for its name. No row counts if it may not be added."""
    box = sql.tables.mailboxes
    first = sa.select(text("thread"), ONE, ZERO, sql.now, ZERO, literal(""), _watches_at_start(sql))
    at, rings = _later_than(sql, box.c.last_at), box.c.watched.like(text("pattern"))
    insert = _insert(sql, box).from_select(list(box.c), first.where(~_has_key(sql), ~_has_request(sql)))
    return insert.on_conflict_do_update(
        index_elements=["thread_id"],
        set_={
            "delivered": box.c.delivered + ONE,
            "last_at": at,
            "rung_at": sa.case((rings, at), else_=box.c.rung_at),
            "watched": sa.case((rings, literal("")), else_=box.c.watched),
        },
        where=sa.and_(~_seems_full(sql), sa.or_(~rings, box.c.watches == insert.excluded.watches)),
    )


def addition(sql: Statements, box: sa.FromClause | None = None) -> postgresql.Insert | sqlite.Insert:
    box = _mailbox(sql) if box is None else box
    row = {name: text(f"given_{name}") for name in ("key", "name", "value", "request_id", "sender")}
    row |= {"thread_id": text("thread"), "at": box.c.last_at, "state": literal(WAITING)}
    # SQLite cannot parse an upsert whose SELECT has no WHERE.
    source = sa.select(*row.values()).where(sa.true())
    return _insert(sql, sql.tables.signals).from_select(list(row), source).on_conflict_do_nothing()


def ringing(sql: Statements, box: sa.FromClause | None = None) -> sa.Update:
    box, threads = _mailbox(sql) if box is None else box, sql.tables.threads
    ended_watch = sa.exists().where(box.c.rung_at == box.c.last_at)
    stamp = sa.func.substr(text("given_key"), ONE, sa.literal_column(f"{STAMP_LENGTH}"), type_=sa.Text)
    rung = threads.update().where(threads.c.thread_id == text("thread"), ended_watch)
    return rung.values(revision=threads.c.revision + ONE, stamps=stamps_after(sql, stamp), due_at=due_if_waiting(sql))


def stamps_after(sql: Statements, stamp: Expression) -> Expression:
    return sa.func.substr(stamp + sql.tables.threads.c.stamps, ONE, sa.literal_column(f"{STAMP_LENGTH * STAMPS_KEPT}"))


def due_if_waiting(sql: Statements) -> Expression:
    threads = sql.tables.threads
    waits = threads.c.status.in_([literal("sleeping"), literal("interrupted")])
    is_not_due = sa.or_(threads.c.due_at.is_(None), threads.c.due_at > sql.now)
    return sa.case((sa.and_(waits, is_not_due), sql.now), else_=threads.c.due_at)


def recount(sql: Statements) -> sa.ClauseElement:
    """Being a write, it also waits until standbys have the earlier commit that a retry is about to find."""
    box = sql.tables.mailboxes
    gone = sa.case((_seems_full(sql), at_start(sql, "delivered") - _waiting_count(sql)), else_=box.c.gone)
    return box.update().where(box.c.thread_id == text("thread")).values(gone=gone)


def refusal(sql: Statements) -> sa.ClauseElement:
    """Whether the signal is stored already, whether its request id is, and whether the mailbox is full."""
    seems_full = sa.exists().where(sql.tables.mailboxes.c.thread_id == text("thread"), _seems_full(sql))
    is_full = sa.case((seems_full, _waiting_count(sql) >= number("limit")), else_=sa.false())
    return sa.select(_has_key(sql), _has_request(sql), is_full)


def watch(sql: Statements) -> sa.ClauseElement:
    box = sql.tables.mailboxes
    first = sa.select(text("thread"), ZERO, ZERO, ZERO, ZERO, text("digests"), _watches_at_start(sql) + ONE)
    insert = _insert(sql, box).from_select(list(box.c), first.where(_is_held(sql)))
    return insert.on_conflict_do_update(
        index_elements=["thread_id"],
        set_={"watched": text("digests"), "watches": insert.excluded.watches},
        where=box.c.watches + ONE == insert.excluded.watches,
    )


def holding(sql: Statements) -> sa.ClauseElement:
    return sa.select(_is_held(sql))


def at_start(sql: Statements, column: str) -> Expression:
    """A column of the mailbox's row as of the statement's start, whatever was written while it waited for the row."""
    box = sql.tables.mailboxes.alias()
    return sa.select(box.c[column]).where(box.c.thread_id == text("thread")).scalar_subquery()


def _watches_at_start(sql: Statements) -> Expression:
    """It goes into the new row, since SQLAlchemy leaves the schema out of a subquery in ON CONFLICT."""
    return sa.func.coalesce(at_start(sql, "watches"), ZERO)


def _insert(sql: Statements, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if sql.dialect.name == "sqlite" else postgresql.insert(table)


def _mailbox(sql: Statements) -> sa.FromClause:
    box = sql.tables.mailboxes
    return sa.select(box.c.last_at, box.c.rung_at).where(box.c.thread_id == text("thread")).subquery()


def _later_than(sql: Statements, time: Expression) -> Expression:
    return sa.case((time < sql.now, sql.now), else_=time + ONE)


def _is_held(sql: Statements) -> Expression:
    threads = sql.tables.threads
    return sa.exists().where(threads.c.thread_id == text("thread"), threads.c.lease == text("held"))


def _seems_full(sql: Statements) -> Expression:
    return sql.tables.mailboxes.c.delivered - sql.tables.mailboxes.c.gone >= number("limit")


def _has_key(sql: Statements) -> Expression:
    return sa.exists().where(sql.tables.signals.c.key == text("given_key"))


def _has_request(sql: Statements) -> Expression:
    signals = sql.tables.signals
    return sa.exists().where(signals.c.thread_id == text("thread"), signals.c.request_id == text("given_request_id"))


def _waiting_count(sql: Statements) -> sa.ScalarSelect[Any]:
    signals = sql.tables.signals
    waiting = (signals.c.thread_id == text("thread"), signals.c.state == literal(WAITING))
    return sa.select(sa.func.count()).where(*waiting).scalar_subquery()
