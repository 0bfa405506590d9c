"""The shop's agent, streamed, for `tests.stopping.passes.serve`."""

import importlib
from functools import partial

from ilmek import idempotency_key, resume, run
from tests.adapters.shop import Shop
from tests.stopping.passes import converse


async def scenario(current, sdk, wire, provider_url):
    sdk = importlib.import_module(f"tests.adapters.shop_on_{sdk}")

    class SlowShop(Shop):
        async def refund(self, order: int, cents: int) -> dict:
            current.note("began", idempotency_key())
            await current.in_flight("refund")
            current.note("finished")
            return {"refunded": cents}

    async def finish(call):
        async with call.stream("token") as events:
            async for event in events:
                current.note("token", event.text)

    g = sdk.graph_of(sdk.agent_of(sdk.model_of(provider_url, wire), SlowShop()))
    await converse(current, g, partial(run, input=sdk.said("Refund it")), partial(resume, answer=True), finish)
