"""The tables of signals and of waiting inputs."""

import sqlalchemy as sa

WAITING, TAKEN, SET_ASIDE = "waiting", "taken", "set aside"


def mailboxes(metadata: sa.MetaData, name_type: sa.types.TypeEngine[str]) -> sa.Table:
    """The row on which a thread's senders take turns, and on which they meet its run, even before the thread exists."""
    return sa.Table(
        "ilmek_mailboxes",
        metadata,
        sa.Column("thread_id", name_type, primary_key=True),
        sa.Column("delivered", sa.BigInteger, nullable=False),
        # No more than have left. It is brought up to date only when the mailbox seems full, so a take need not.
        sa.Column("gone", sa.BigInteger, nullable=False),
        sa.Column("last_at", sa.BigInteger, nullable=False),  # the `at` of the latest signal
        sa.Column("rung_at", sa.BigInteger, nullable=False),  # the `at` of the latest one that ended a watch
        sa.Column("watched", sa.Text, nullable=False),  # a digest of each name
        sa.Column("watches", sa.BigInteger, nullable=False),  # how many there have been
    )


def signals(metadata: sa.MetaData, name_type: sa.types.TypeEngine[str]) -> sa.Table:
    waits = sa.text(f"state = '{WAITING}'")
    return sa.Table(
        "ilmek_signals",
        metadata,
        sa.Column("key", name_type, primary_key=True),
        sa.Column("thread_id", name_type, nullable=False),
        sa.Column("name", name_type, nullable=False),
        sa.Column("value", sa.Text),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("request_id", name_type),
        sa.Column("sender", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Index("ilmek_signals_by_request", "thread_id", "request_id", unique=True),
        sa.Index("ilmek_signals_waiting", "thread_id", "name", "at", postgresql_where=waits, sqlite_where=waits),
    )


def inputs(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_inputs",
        metadata,
        sa.Column("uid", sa.BigInteger, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("request_id", sa.Text),
        sa.Column("value", sa.Text),
        sa.Column("at", sa.BigInteger, nullable=False),
        sa.Column("outcome", sa.Text),
        sa.Column("checkpoint", sa.BigInteger),
        sa.Column("reason", sa.Text),
    )
