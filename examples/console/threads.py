"""Some threads in each status, made by really running them."""

import asyncio
from contextlib import redirect_stdout, suppress
from datetime import timedelta
from decimal import Decimal
from io import StringIO

from examples.map_reduce import PAGES
from ilmek import Actor, Checkpointer, Graph, RunOptions, recover, resume_keyed, run

from .graphs import Deps, exports, orders, refund, returns, shop, survey

APPROVE = {"approve": True}


class ClosedAccount:
    async def pay_out(self, order_id: str, amount: Decimal, *, idempotency_key: str) -> str:
        raise PermissionError("the provider refused: the payout account is frozen")


async def add_threads(checkpointer: Checkpointer) -> None:
    deps = Deps()

    def on(thread_id: str) -> RunOptions:
        return RunOptions(thread_id=thread_id, checkpointer=checkpointer, deps=deps)

    async def play(graph: Graph, thread_id: str, input: dict, *answers: object) -> None:
        """Each answer goes to the first open question, and is given by another approver."""
        result = await run(graph, input, by="support-1", labels={"shop": "online"}, **on(thread_id))
        for number, answer in enumerate(answers, 1):
            approver = Actor(f"approver-{number}", groups=["finance"])
            result = await resume_keyed(graph, {result.pending[0].token: answer}, by=approver, **on(thread_id))

    async def claim(number: int, amount: str, reason: str, *answers: object) -> None:
        claim = {"order_id": f"A-{number}", "amount": amount, "reason": reason}
        await play(refund, f"refund-{number}", {"claim": claim}, *answers)

    async def order(number: int, address: str, *answers: object) -> None:
        await play(orders, f"order-{number}", {"id": f"B-{number}", "cents": 41900, "address": address}, *answers)

    await claim(1001, "34.50", "The kettle leaks at the handle.", APPROVE, APPROVE)
    await claim(1002, "890.00", "Changed their mind.", {"approve": False, "comment": "Past the 30 days"})
    await claim(1003, "129.90", "The parcel never arrived, and the carrier has confirmed the loss.", APPROVE)
    await claim(1004, "18.00", "Charged twice for shipping.")
    deps.payments = ClosedAccount()
    with suppress(PermissionError):
        await claim(1005, "240.00", "The wrong size was sent.", APPROVE, APPROVE)
    deps.time_allowed = timedelta(0)
    await claim(1006, "7.40", "The tea was out of date.")
    await recover(refund, **on("refund-1006"))

    await play(returns, "return-301", {"item": "coffee grinder"})
    await play(returns, "return-302", {"item": "desk lamp"})
    await checkpointer.deliver("return-302", "parcel_arrived", {"carrier": "post", "weight_kg": 1.2})
    await recover(returns, **on("return-302"))

    deps.carrier_outages = 2
    await order(2001, "1 Mill Lane", True, True)
    await order(2002, "nowhere", True, True)
    await order(2003, "8 Harbour Road", True)
    await order(2004, "3 Station Street")
    await checkpointer.cancel("order-2004")

    await play(survey, "survey-1", {"pages": list(PAGES)})
    with redirect_stdout(StringIO()):  # this example narrates
        await play(shop, "checkout-1", {"cart": {"kettle": "34.50", "tea": "7.40"}})

    with suppress(TimeoutError):  # its caller leaves in the middle
        await asyncio.wait_for(play(exports, "export-1", {}), 0.5)
    await run(exports, by="scheduler", **on("export-2")).submit()
    await run(exports, by="scheduler", **on("export-3")).submit(delay=timedelta(days=1))
