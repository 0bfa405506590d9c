"""The tables of limits and schedules. They belong to no thread, and hold only digests, counts and times."""

import sqlalchemy as sa

_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def quotas(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_quotas",
        metadata,
        sa.Column("quota", _NAME, primary_key=True),
        sa.Column("taken", sa.BigInteger, nullable=False),
        sa.Column("last_end", sa.BigInteger, nullable=False),
    )


def places(metadata: sa.MetaData) -> sa.Table:
    """A place whose `ends_at` is 0 lasts while the thread `holder` has this `lease`."""
    return sa.Table(
        "ilmek_places",
        metadata,
        sa.Column("quota", _NAME, primary_key=True),
        sa.Column("ends_at", sa.BigInteger, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),  # the quota's `taken` with this place
        sa.Column("holder", sa.BigInteger, nullable=False),
        sa.Column("lease", sa.Text, nullable=False),
    )


def schedules(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "ilmek_schedules",
        metadata,
        sa.Column("schedule", _NAME, primary_key=True),
        sa.Column("tick", sa.BigInteger, nullable=False),
    )
