"""Add what open threads and the queue store, and record the oldest code that runs on each revision."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
oldest_code = "0001"


def upgrade() -> None:
    op.create_table(
        "ilmek_revisions",
        sa.Column("revision", sa.Text, primary_key=True),
        sa.Column("oldest_code", sa.Text, nullable=False),
    )
    op.execute(f"INSERT INTO ilmek_revisions (revision, oldest_code) VALUES ('{revision}', '{oldest_code}')")
    op.add_column("ilmek_threads", sa.Column("details", sa.Text))
    if op.get_context().dialect.name == "postgresql":
        op.create_index("ilmek_threads_by_lease", "ilmek_threads", ["uid", "lease"], unique=True, if_not_exists=True)
    _create_events()
    _create_tags()
    _create_mail()
    _create_queue()


def _create_events() -> None:
    op.create_table(
        "ilmek_events",
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("cursor", sa.BigInteger, primary_key=True),
        sa.Column("ended_at", sa.BigInteger),
        sa.Column("events", sa.Text, nullable=False),
    )
    has_end = sa.text("ended_at IS NOT NULL")
    op.create_index("ilmek_events_by_end", "ilmek_events", ["ended_at"], postgresql_where=has_end, sqlite_where=has_end)
    op.create_table(
        "ilmek_event_floors",
        sa.Column("uid", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True, autoincrement=False),
        sa.Column("cursor", sa.BigInteger, nullable=False),
    )


def _create_tags() -> None:
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "ilmek_tags",
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("name", name, primary_key=True),
        sa.Column("tag", name, primary_key=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
    )
    op.create_index("ilmek_tags_by_tag", "ilmek_tags", ["tag", "created_at", "name"])


def _create_mail() -> None:
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "ilmek_mailboxes",
        sa.Column("thread_id", name, primary_key=True),
        sa.Column("delivered", sa.BigInteger, nullable=False),
        sa.Column("gone", sa.BigInteger, nullable=False),
        sa.Column("last_at", sa.BigInteger, nullable=False),
        sa.Column("rung_at", sa.BigInteger, nullable=False),
        sa.Column("watched", sa.Text, nullable=False),
        sa.Column("watches", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ilmek_signals",
        sa.Column("key", name, primary_key=True),
        sa.Column("thread_id", name, nullable=False),
        sa.Column("name", name, nullable=False),
        sa.Column("value", sa.Text),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("request_id", name),
        sa.Column("sender", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
    )
    op.create_index("ilmek_signals_by_request", "ilmek_signals", ["thread_id", "request_id"], unique=True)
    waits, columns = sa.text("state = 'waiting'"), ["thread_id", "name", "at"]
    op.create_index("ilmek_signals_waiting", "ilmek_signals", columns, postgresql_where=waits, sqlite_where=waits)
    op.create_table(
        "ilmek_inputs",
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("request_id", sa.Text),
        sa.Column("value", sa.Text),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("outcome", sa.Text),
        sa.Column("checkpoint", sa.BigInteger),
        sa.Column("reason", sa.Text),
    )


def _create_queue() -> None:
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    # A large table on PostgreSQL has the column already, since its index is built ahead of the migration.
    may_exist = op.get_context().dialect.name == "postgresql"
    op.add_column("ilmek_threads", sa.Column("lane", name, nullable=False, server_default=""), if_not_exists=may_exist)
    waits = sa.text("due_at IS NOT NULL AND lease IS NULL")
    op.create_index(
        "ilmek_threads_by_lane",
        "ilmek_threads",
        ["graph", "lane", "due_at", "uid"],
        if_not_exists=True,
        postgresql_where=waits,
        sqlite_where=waits,
    )
    op.create_table(
        "ilmek_quotas",
        sa.Column("quota", name, primary_key=True),
        sa.Column("taken", sa.BigInteger, nullable=False),
        sa.Column("last_end", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ilmek_places",
        sa.Column("quota", name, primary_key=True),
        sa.Column("ends_at", sa.BigInteger, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("holder", sa.BigInteger, nullable=False),
        sa.Column("lease", sa.Text, nullable=False),
    )
    op.create_table(
        "ilmek_schedules",
        sa.Column("schedule", name, primary_key=True),
        sa.Column("tick", sa.BigInteger, nullable=False),
    )


def downgrade() -> None:
    for table in ("ilmek_schedules", "ilmek_places", "ilmek_quotas"):
        op.drop_table(table)
    op.drop_index("ilmek_threads_by_lane", "ilmek_threads")
    op.drop_column("ilmek_threads", "lane")
    op.drop_table("ilmek_tags")
    op.drop_table("ilmek_event_floors")
    op.drop_table("ilmek_events")
    for table in ("ilmek_inputs", "ilmek_signals", "ilmek_mailboxes"):
        op.drop_table(table)
    op.drop_index("ilmek_threads_by_lease", "ilmek_threads", if_exists=True)
    op.drop_column("ilmek_threads", "details")
    op.drop_table("ilmek_revisions")
