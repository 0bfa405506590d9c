"""The refund itself: review until two people have approved, send the money, and book it."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field, StringConstraints
from sqlalchemy.ext.asyncio import AsyncSession

from ilmek import END, START, Append, Context, InterruptTimeout, Retry, Update, graph, idempotency_key
from ilmek_sql import transaction

from .payments import Payments, payouts

APPROVERS_NEEDED = 2


class Claim(BaseModel):
    order_id: Annotated[str, Field(pattern=r"^[\w#./-]{1,64}$")]
    amount: Annotated[Decimal, Field(gt=0, max_digits=10, decimal_places=2)]
    reason: Annotated[str, Field(min_length=1, max_length=2000)]


class Decision(BaseModel):
    approver: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
    approve: bool


class Refund(BaseModel):
    claim: Claim
    deadline: AwareDatetime
    approvers: Annotated[list[str], Append] = []
    refused: bool = False
    receipt: str = ""
    progress: Annotated[list[str], Append] = []


async def review(state: Refund, ctx: Context[Payments]) -> Update[Refund] | None:
    try:
        decision = await ctx.interrupt(
            {"claim": state.claim, "approvers": state.approvers},
            answer_type=Decision,
            timeout=state.deadline - datetime.now(UTC),  # both approvals share the one deadline
        )
    except InterruptTimeout:
        return Update(Refund, refused=True, progress=["Expired before two people approved"])
    if not decision.approve:
        return Update(Refund, refused=True, progress=[f"Rejected by {decision.approver}"])
    if decision.approver in state.approvers:
        return None  # the rule lives here, so that it holds for `ilmek answer` too
    return Update(Refund, approvers=[decision.approver], progress=[f"Approved by {decision.approver}"])


def after_review(state: Refund) -> str:
    if state.refused:
        return END
    return "send" if len(state.approvers) >= APPROVERS_NEEDED else "review"


async def send(state: Refund, ctx: Context[Payments]) -> Update[Refund]:
    async def call_provider() -> str:
        # A crash during this call repeats it, with the same key.
        return await ctx.deps.refund(state.claim.order_id, state.claim.amount, idempotency_key=idempotency_key())

    receipt = await ctx.step("refund", call_provider)
    return Update(Refund, receipt=receipt, progress=[f"Sent {state.claim.amount:.2f} ({receipt})"])


async def book(state: Refund, ctx: Context[Payments]) -> Update[Refund]:
    async def insert_payout(session: AsyncSession) -> None:
        row = {"order_id": state.claim.order_id, "cents": int(state.claim.amount * 100), "receipt": state.receipt}
        await session.execute(payouts.insert().values(refund_id=ctx.thread_id, **row))

    await transaction(ctx, "insert_payout", insert_payout)  # the row and the record of this step commit together
    return Update(Refund, progress=["Paid and booked"])


refund = (
    graph("refund", Refund)
    .node("review", review)
    .node("send", send, retry=Retry(attempts=5), timeout=30)
    .node("book", book)
    .edge(START, "review")
    .router("review", after_review, ["review", "send", END])
    .edge("send", "book")
    .edge("book", END)
    .compile()
)
