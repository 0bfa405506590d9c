"""A payment that two people from finance must approve."""

from ilmek import Actor, Signed
from tests.support.graphs import one_node

ONE, TWO = Actor("approver-1", ["finance"]), Actor("approver-2", ["finance"])


async def approve(state, ctx):
    approvers = []
    for _ in range(2):
        excluded = [ctx.started_by, *approvers]
        vote = await ctx.interrupt("Pay?", answer_type=Signed[bool], assignees=["finance"], exclude=excluded)
        approvers.append(vote.by)
    if ctx.deps:
        await ctx.step("pay", ctx.deps, ctx.thread_id)
    return {"log": approvers}


FOUR_EYES = one_node(approve, name="four eyes")
