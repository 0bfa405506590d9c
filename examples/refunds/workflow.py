"""The refund itself: review until two people have approved, send the money, and book it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, computed_field
from sqlalchemy.ext.asyncio import AsyncSession

from ilmek import (
    ABSENT,
    END,
    START,
    Append,
    Context,
    InterruptTimeout,
    Reduce,
    Retry,
    Signed,
    Stopped,
    Update,
    graph,
)
from ilmek_sql import transaction

from .payments import Payments, payouts

T = TypeVar("T")

APPROVERS_NEEDED = 2


@dataclass
class Deps:
    payments: Payments = field(default_factory=Payments)
    time_allowed: timedelta = timedelta(hours=48)


class Claim(BaseModel):
    order_id: Annotated[str, Field(pattern=r"^[\w#./-]{1,64}$", title="Order", description="Such as A-1001.")]
    amount: Annotated[Decimal, Field(gt=0, max_digits=10, decimal_places=2)]
    reason: Annotated[str, Field(min_length=1, max_length=2000)]


class Decision(BaseModel):
    approve: bool
    comment: Annotated[str, Field(max_length=200)] = ""


def written_once(current: Claim, incoming: Claim) -> Claim:
    """Whoever started a thread may give it more input. That must not change what people have approved."""
    if current is not ABSENT:
        raise ValueError("a claim cannot be changed; request another refund")
    return incoming


class Refund(BaseModel):
    claim: Annotated[Claim, Reduce(written_once)]
    outcome: str = ""  # the console shows a field of this name beside the status
    deadline: AwareDatetime | None = None
    approvers: Annotated[list[str], Append] = []
    receipt: str = ""
    progress: Annotated[list[str], Append] = []

    @computed_field
    @property
    def title(self) -> str:
        """The console shows this in place of a generated id."""
        return f"Order {self.claim.order_id}"


def unless_begun(state: Refund) -> str:
    """A thread is one refund, however often it is run."""
    return "register" if state.deadline is None else END


async def register(state: Refund, ctx: Context[Deps]) -> Update[Refund]:
    return Update(Refund, deadline=datetime.now(UTC) + ctx.deps.time_allowed)


async def review(state: Refund, ctx: Context[Deps]) -> Update[Refund]:
    claim = state.claim
    question = {
        "question": f"Refund {claim.amount:.2f} for order {claim.order_id}?",
        "reason": claim.reason,
        "requested_by": ctx.started_by,
        "approval": ", after ".join([f"{len(state.approvers) + 1} of {APPROVERS_NEEDED}", *state.approvers]),
    }
    try:
        decision = await ctx.interrupt(
            question,
            answer_type=Signed[Decision],
            assignees=["finance", "manager"],
            exclude=[ctx.started_by, *state.approvers],
            timeout=state.deadline - datetime.now(UTC),  # both approvals share the one deadline
        )
    except InterruptTimeout:
        return Update(Refund, outcome="Expired before two people approved")
    except Stopped:
        return Update(Refund, outcome="Withdrawn")
    said = f"by {decision.by}: {decision.value.comment}".removesuffix(": ")
    if not decision.value.approve:
        return Update(Refund, outcome=f"Rejected {said}")
    return Update(Refund, approvers=[decision.by], progress=[f"Approved {said}"])


def after_review(state: Refund) -> str:
    if state.outcome:
        return END
    return "pay" if len(state.approvers) >= APPROVERS_NEEDED else "review"


async def despite_a_stop(step: Callable[[], Awaitable[T]]) -> T:
    """The money may have gone already, so it is too late to withdraw."""
    try:
        return await step()
    except Stopped:
        return await step()


async def pay(state: Refund, ctx: Context[Deps]) -> Update[Refund]:
    claim = state.claim

    async def call_provider() -> str:
        # A crash or a stop may repeat this call. The task's id is the same each time, so the provider pays once.
        return await ctx.deps.payments.pay_out(claim.order_id, claim.amount, idempotency_key=str(ctx.task_id))

    async def insert_payout(session: AsyncSession) -> None:
        row = {"order_id": claim.order_id, "cents": int(claim.amount * 100), "receipt": receipt}
        await session.execute(payouts.insert().values(refund_id=ctx.thread_id, **row))

    retry = Retry(5, on=(ConnectionError, TimeoutError))
    receipt = await despite_a_stop(lambda: ctx.step("send", call_provider, timeout=30, retry=retry))
    await despite_a_stop(lambda: transaction(ctx, "book", insert_payout))  # the row commits with the step's record
    return Update(Refund, receipt=receipt, outcome=f"Paid {claim.amount:.2f}")


refund = (
    graph("refund", Refund, publish=True)
    .node("register", register)
    .node("review", review)
    .node("pay", pay)
    .router(START, unless_begun, ["register", END])
    .edge("register", "review")
    .router("review", after_review, ["review", "pay", END])
    .edge("pay", END)
    .compile()
)
