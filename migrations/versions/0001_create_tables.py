"""Create the tables for threads, checkpoints, journals, pauses and requests."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    create_threads()
    create_history()
    create_pauses()
    op.create_table(
        "ilmek_requests",
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("request_id", NAME, primary_key=True),
    )


def downgrade() -> None:
    for table in ("ilmek_requests", "ilmek_pauses", "ilmek_journal", "ilmek_checkpoints", "ilmek_threads"):
        op.drop_table(table)


def create_threads() -> None:
    op.create_table(
        "ilmek_threads",
        sa.Column("thread_id", NAME, nullable=False),
        sa.Column("uid", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("graph", NAME, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("status", NAME, nullable=False),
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
    )
    op.create_index("ilmek_threads_by_id", "ilmek_threads", ["thread_id"], unique=True)
    op.create_index("ilmek_threads_by_age", "ilmek_threads", ["created_at", "thread_id"])
    op.create_index("ilmek_threads_by_graph", "ilmek_threads", ["graph", "created_at", "thread_id"])
    op.create_index("ilmek_threads_by_status", "ilmek_threads", ["status", "created_at", "thread_id"])
    op.create_index("ilmek_threads_by_graph_status", "ilmek_threads", ["graph", "status", "created_at", "thread_id"])
    is_due = sa.text("due_at IS NOT NULL")
    op.create_index(
        "ilmek_threads_due",
        "ilmek_threads",
        ["graph", "due_at", "thread_id"],
        postgresql_where=is_due,
        sqlite_where=is_due,
    )


def create_history() -> None:
    op.create_table(
        "ilmek_checkpoints",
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
    op.create_table(
        "ilmek_journal",
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("scope", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("task", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("at", sa.BigInteger, nullable=False),
    )


def create_pauses() -> None:
    op.create_table(
        "ilmek_pauses",
        sa.Column("token", NAME, primary_key=True),
        sa.Column("thread_id", NAME, nullable=False),
        sa.Column("graph", NAME, nullable=False),
        sa.Column("node", NAME, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("deadline", sa.BigInteger),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_index("ilmek_pauses_by_age", "ilmek_pauses", ["created_at", "token"])
    op.create_index("ilmek_pauses_by_thread", "ilmek_pauses", ["thread_id", "created_at", "token"])
    op.create_index("ilmek_pauses_by_graph", "ilmek_pauses", ["graph", "created_at", "token"])
    op.create_index("ilmek_pauses_by_node", "ilmek_pauses", ["node", "created_at", "token"])
    op.create_index("ilmek_pauses_by_graph_node", "ilmek_pauses", ["graph", "node", "created_at", "token"])
