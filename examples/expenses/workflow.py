"""An expense is approved by someone from finance who did not claim it, and is then paid out once."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.conf import settings
from django.db import connections
from django.db.models import Sum
from pydantic import BaseModel, Field

from examples.expenses.models import Payout
from ilmek import START, Context, InterruptTimeout, Signed, graph, idempotency_key
from ilmek_sql import SQLCheckpointer


class Expense(BaseModel):
    cents: int = Field(gt=0, lt=2**31)
    outcome: str = "open"


@contextmanager
def uses_orm() -> Iterator[None]:
    """Django opens a connection in each thread, and closes only those of requests. A step has its own thread."""
    try:
        yield
    finally:
        connections.close_all()


@uses_orm()
def paid_so_far(claimant: str) -> int:
    return Payout.objects.filter(claimant=claimant).aggregate(total=Sum("cents", default=0))["total"]


@uses_orm()
def pay(claimant: str, approver: str, cents: int) -> int:
    """A crash just after the insert repeats this step, with the same key."""
    fields = {"claimant": claimant, "approver": approver, "cents": cents}
    return Payout.objects.get_or_create(key=idempotency_key(), defaults=fields)[0].pk


async def settle(state: Expense, ctx: Context) -> dict[str, str]:
    claimant = ctx.started_by
    paid = await ctx.step("paid so far", paid_so_far, claimant)
    try:
        approval = await ctx.interrupt(
            {"claimant": claimant, "cents": state.cents, "paid_so_far": paid},
            answer_type=Signed[bool],
            assignees=["group:finance"],
            exclude=[claimant],
            timeout=timedelta(days=30),
        )
    except InterruptTimeout:
        return {"outcome": "expired"}
    if not approval.value:
        return {"outcome": "declined"}
    await ctx.step("pay", pay, claimant, approval.by, state.cents)
    return {"outcome": "paid"}


expenses = graph("expenses", Expense).node("settle", settle).edge(START, "settle").compile()
checkpointer = SQLCheckpointer(settings.DATABASE_URL)  # one for the process; it may be made before a fork
