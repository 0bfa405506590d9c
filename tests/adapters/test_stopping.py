"""After a stop, `run_agent` gives a history that the provider accepts."""

import asyncio
import threading

import agents
import pydantic_ai
import pytest

from ilmek import recover, resume_keyed, run
from ilmek.agents.recording import NOT_RUN
from tests.adapters import shop_on_openai, shop_on_pydantic_ai, stopped_chat
from tests.adapters.histories import check_request
from tests.adapters.shop import REFUND, TWO_REFUNDS, Shop, finish, following
from tests.adapters.test_both import WIRES, no_replay_is_doubted
from tests.stopping.driving import stories, url
from tests.support.graphs import Gate, one_node
from tests.support.provider import Reply

__all__ = ["no_replay_is_doubted", "url"]

on_each_wire = pytest.mark.parametrize(("sdk", "wire"), WIRES, indirect=["sdk"])


@pytest.fixture
def slow_reply(provider):
    """The provider stalls after "Once upon"."""
    provider.script = lambda asked: Reply("Once upon a time..", held=held)
    yield (held := threading.Event())
    held.set()


async def stopped_at_first_token(call, checkpointer):
    async with call.stream("token", "run_end") as events:
        async for event in events:
            if event.type == "token":
                await checkpointer.stop("t")
    assert event.status == "cancelled"
    return event.result


async def next_turn(sdk, g, provider, on):
    """The assistant's texts in the next request, and that request."""
    provider.script = following([("no such tool", {})])
    provider.take()
    assert (await run(g, sdk.said("Go on"), **on)).status == "done"
    [request] = provider.take()
    return check_request(request), request.decode()


@on_each_wire
async def test_the_text_so_far_is_kept(sdk, wire, provider, slow_reply, on, checkpointer):
    g = sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url, wire), Shop()))
    result = await stopped_at_first_token(run(g, sdk.said("Tell me"), **on), checkpointer)
    assert result.state.output is None
    texts, request = await next_turn(sdk, g, provider, on)
    assert (texts, request.count("Tell me")) == (["Once upon"], 1)


async def test_it_is_the_output_of_an_agent_that_gives_text(sdk, provider, slow_reply, on, checkpointer):
    model = sdk.model_of(provider.url)
    agent = agents.Agent("teller", model=model) if sdk is shop_on_openai else pydantic_ai.Agent(model)

    async def node(state, ctx):
        outputs = []
        for _ in range(2):  # the second asks the provider nothing
            result = await sdk.run_agent(ctx, agent, "Tell me")
            outputs.append(result.final_output if sdk is shop_on_openai else result.output)
        return {"log": [*outputs, str(ctx.is_stopped)]}

    result = await stopped_at_first_token(run(one_node(node), **on), checkpointer)
    assert (result.state.log, len(provider.take())) == (["Once upon", "", "True"], 1)


async def test_a_session_gets_it_too(provider, slow_reply, on, checkpointer):
    sdk, session = shop_on_openai, agents.SQLiteSession("t")
    agent = agents.Agent("teller", model=sdk.model_of(provider.url))

    async def node(state, ctx):
        await sdk.run_agent(ctx, agent, "Tell me", session=session)

    await stopped_at_first_token(run(one_node(node), **on), checkpointer)
    said, replied = await session.get_items()
    session.close()
    assert (said["content"], replied["content"][0]["text"]) == ("Tell me", "Once upon")


@on_each_wire
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_payment_in_flight_finishes_and_an_open_approval_is_refused(
    sdk, wire, streamed, provider, on, checkpointer
):
    gate = Gate()

    class SlowShop(Shop):
        async def refund(self, order: int, cents: int) -> dict:
            await gate.wait()
            return await super().refund(order, cents)

    provider.script, shop = following(TWO_REFUNDS), SlowShop()
    g = sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url, wire), shop))
    first, _ = (await run(g, sdk.said("Refund both"), **on)).pending
    running = await gate.hold(finish(resume_keyed(g, {first.token: True}, **on), streamed))
    await checkpointer.stop("t")
    await asyncio.sleep(0.05)
    gate.opened.set()
    assert ((await running).status, shop.effects, len(provider.take())) == ("cancelled", ["refund 1 500"], 1)
    texts, request = await next_turn(sdk, g, provider, on)
    assert (texts, request.count("refunded"), request.count(NOT_RUN)) == (["One moment."], 1, 1)


@on_each_wire
async def test_a_thread_that_waits_for_approval_is_wound_down(sdk, wire, provider, on, checkpointer):
    provider.script, shop = following(TWO_REFUNDS), Shop()
    g = sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url, wire), shop))
    await run(g, sdk.said("Refund both"), **on)
    await checkpointer.stop("t")
    assert ((await recover(g, **on)).status, shop.effects) == ("cancelled", [])
    assert (await next_turn(sdk, g, provider, on))[1].count(NOT_RUN) == 2


async def test_so_is_one_whose_sub_agent_waits(sdk, provider, on, checkpointer):
    model, shop = sdk.model_of(provider.url), Shop()
    provider.script = following([("ask_clerk", {"input": "Refund it"})], REFUND)
    if sdk is shop_on_openai:
        clerk = agents.Agent("clerk", model=model, tools=[agents.function_tool(shop.refund, needs_approval=True)])
        agent = agents.Agent("front", model=model, tools=[clerk.as_tool("ask_clerk", "Ask.")], output_type=sdk.Outcome)
    else:
        clerk = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(shop.refund, requires_approval=True)])

        async def ask_clerk(input: str) -> str:
            return (await sdk.run_agent(shop_on_pydantic_ai.current_context(), clerk, input)).output

        agent = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(ask_clerk, durable=False)], output_type=sdk.Outcome)
    g = sdk.graph_of(agent, assignees=["finance"])
    [pause] = (await run(g, sdk.said("Refund it"), **on)).pending
    assert list(pause.assignees) == ["finance"]
    await checkpointer.stop("t")
    assert ((await recover(g, **on)).status, shop.effects) == ("cancelled", [])
    assert (await next_turn(sdk, g, provider, on))[1].count(NOT_RUN) == 1


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("sdk", "wire", "url", "kills"),
    [
        ("pydantic_ai", "anthropic", "postgres", True),
        ("pydantic_ai", "responses", "sqlite", False),
        ("openai", "chat", "sqlite", True),
        ("openai", "responses", "pgbouncer", True),
    ],
    indirect=["sdk", "url"],
)
async def test_stopped_at_each_commit_from_another_process_its_next_turn_is_accepted(sdk, wire, url, kills, provider):
    g, seen = sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url, wire), Shop())), []
    name = sdk.__name__.rpartition("shop_on_")[2]
    async for story in stories(url, stopped_chat.scenario, name, wire, provider.url, kills=kills):
        notes, where = story.before + story.after, story[2:]
        on = {"thread_id": story.thread_id, "checkpointer": story.checkpointer}
        status = (await story.checkpointer.describe(story.thread_id)).status
        assert status == ("done" if story.status_at_stop == "done" else "cancelled"), where
        texts, request = await next_turn(sdk, g, provider, on)
        payments = {note[1] for note in notes if note[0] == "began"}
        assert len(payments) == request.count("refunded") == (["finished"] in notes), where
        assert request.count("Refund it") == 1, where
        shown = "".join(note[1] for note in notes if note[0] == "token")
        assert "".join(texts) == shown, where
        seen.append(story.stopped_in)
        provider.script = following()
    assert "refund" in seen and len(seen) > 10
