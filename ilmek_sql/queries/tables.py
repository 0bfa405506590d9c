"""The tables as the latest migration leaves them. Their columns follow the order of the port's rows."""

from functools import cache

import sqlalchemy as sa

from ilmek_sql.queries import mail_tables, queue_tables

VERSION_TABLE = "ilmek_alembic_version"

# Pages are ordered by code point on every backend, whatever the database's locale.
_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
# SQLite makes a primary key the row id, which needs no index, only if its type is spelt INTEGER.
_ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class Tables:
    """No foreign keys: every write goes through its thread's row, which already keeps orphans out."""

    def __init__(self, schema: str | None) -> None:
        self.metadata = sa.MetaData(schema=schema)
        self.threads = _threads(self.metadata)
        self.checkpoints = _checkpoints(self.metadata)
        self.journal = _journal(self.metadata)
        self.pauses = _pauses(self.metadata)
        self.requests = _requests(self.metadata)
        self.events = _events(self.metadata)
        self.event_floors = _event_floors(self.metadata)
        self.tags = _tags(self.metadata)
        self.quotas = queue_tables.quotas(self.metadata)
        self.places = queue_tables.places(self.metadata)
        self.schedules = queue_tables.schedules(self.metadata)
        self.revisions = _revisions(self.metadata)
        self.mailboxes = mail_tables.mailboxes(self.metadata, _NAME)
        self.signals = mail_tables.signals(self.metadata, _NAME)
        self.inputs = mail_tables.inputs(self.metadata)


@cache
def tables_in(schema: str | None) -> Tables:
    return Tables(schema)


def _threads(metadata: sa.MetaData) -> sa.Table:
    is_due = sa.text("due_at IS NOT NULL")
    waits = sa.text("due_at IS NOT NULL AND lease IS NULL")
    return sa.Table(
        "ilmek_threads",
        metadata,
        sa.Column("thread_id", _NAME, nullable=False),
        sa.Column("uid", _ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("graph", _NAME, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("status", _NAME, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("lease", sa.Text),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("error", sa.Text),
        sa.Column("request_id", sa.Text),
        sa.Column("crashes", sa.BigInteger, nullable=False),
        sa.Column("progress", sa.Text, nullable=False),
        sa.Column("stamps", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("details", sa.Text),
        sa.Column("lane", _NAME, nullable=False, server_default=""),
        sa.Index("ilmek_threads_by_id", "thread_id", unique=True),
        sa.Index("ilmek_threads_by_age", "created_at", "thread_id"),
        sa.Index("ilmek_threads_by_graph", "graph", "created_at", "thread_id"),
        sa.Index("ilmek_threads_by_status", "status", "created_at", "thread_id"),
        sa.Index("ilmek_threads_by_graph_status", "graph", "status", "created_at", "thread_id"),
        sa.Index("ilmek_threads_due", "graph", "due_at", "thread_id", postgresql_where=is_due, sqlite_where=is_due),
        sa.Index("ilmek_threads_by_lane", "graph", "lane", "due_at", "uid", postgresql_where=waits, sqlite_where=waits),
        # Not for lookups. It makes `lease` a key column, so that a write's FOR KEY SHARE lock on its thread keeps out
        # every change of lease, and still lets renewals through.
        sa.Index("ilmek_threads_by_lease", "uid", "lease", unique=True, info={"only_on": "postgresql"}).ddl_if(
            "postgresql"
        ),
    )


def _checkpoints(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_checkpoints",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("parent", sa.BigInteger),
        sa.Column("scope", sa.BigInteger, nullable=False),
        sa.Column("superstep", sa.BigInteger, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("is_snapshot", sa.Boolean, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("tasks", sa.Text, nullable=False),
        sa.Column("last_entry", sa.BigInteger),
        sa.Column("at", sa.BigInteger, nullable=False),
    )


def _journal(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_journal",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("scope", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
    )


def _pauses(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_pauses",
        metadata,
        sa.Column("token", _NAME, primary_key=True),
        sa.Column("thread_id", _NAME, nullable=False),
        sa.Column("graph", _NAME, nullable=False),
        sa.Column("node", _NAME, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("deadline", sa.BigInteger),
        sa.Column("document", sa.Text, nullable=False),
        sa.Index("ilmek_pauses_by_age", "created_at", "token"),
        sa.Index("ilmek_pauses_by_thread", "thread_id", "created_at", "token"),
        sa.Index("ilmek_pauses_by_graph", "graph", "created_at", "token"),
        sa.Index("ilmek_pauses_by_node", "node", "created_at", "token"),
        sa.Index("ilmek_pauses_by_graph_node", "graph", "node", "created_at", "token"),
    )


def _requests(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_requests",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("request_id", _NAME, primary_key=True),
    )


def _events(metadata: sa.MetaData) -> sa.Table:
    has_end = sa.text("ended_at IS NOT NULL")
    return sa.Table(
        "ilmek_events",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("cursor", sa.BigInteger, primary_key=True),
        sa.Column("ended_at", sa.BigInteger),
        sa.Column("events", sa.Text, nullable=False),
        sa.Index("ilmek_events_by_end", "ended_at", postgresql_where=has_end, sqlite_where=has_end),
    )


def _event_floors(metadata: sa.MetaData) -> sa.Table:
    """The cursor up to which each thread's events have been dropped."""
    return sa.Table(
        "ilmek_event_floors",
        metadata,
        sa.Column("uid", _ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("cursor", sa.BigInteger, nullable=False),
    )


def _tags(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_tags",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("name", _NAME, primary_key=True),
        sa.Column("tag", _NAME, primary_key=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Index("ilmek_tags_by_tag", "tag", "created_at", "name"),
    )


def _revisions(metadata: sa.MetaData) -> sa.Table:
    """Code reads this table of a schema that is newer than itself, so its shape is final."""
    return sa.Table(
        "ilmek_revisions",
        metadata,
        sa.Column("revision", sa.Text, primary_key=True),
        sa.Column("oldest_code", sa.Text, nullable=False),
    )
