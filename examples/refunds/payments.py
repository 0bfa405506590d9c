"""The two places where a payout lands: the payment provider, and the service's own table."""

import asyncio
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

metadata = sa.MetaData()
payouts = sa.Table(
    "payouts",
    metadata,
    sa.Column("refund_id", sa.Text, primary_key=True),
    sa.Column("order_id", sa.Text, nullable=False),
    sa.Column("cents", sa.BigInteger, nullable=False),
    sa.Column("receipt", sa.Text, nullable=False),
)


class Payments:
    """Stands in for your provider's client, and moves no money. A real one pays once for each key."""

    async def pay_out(self, order_id: str, amount: Decimal, *, idempotency_key: str) -> str:
        await asyncio.sleep(0.5)
        return f"receipt-{idempotency_key[:8]}"


def create_engine(database_url: str) -> AsyncEngine:
    """An async engine for a plain sqlite:// or postgresql:// URL."""
    url = sa.make_url(database_url)
    driver = "aiosqlite" if url.get_backend_name() == "sqlite" else "asyncpg"
    backend = {"postgres": "postgresql"}.get(url.get_backend_name(), url.get_backend_name())
    query = {"ssl" if name == "sslmode" else name: value for name, value in url.query.items()}
    return create_async_engine(url.set(drivername=f"{backend}+{driver}", query=query))


async def create_tables(engine: AsyncEngine) -> None:
    """In production, your own migrations do this."""
    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)
