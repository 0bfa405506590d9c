"""Conversations on OpenAI Agents: what a turn leaves for the next, and what its reader sees."""

import asyncio
import json
import threading

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunConfig, Runner, function_tool
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStreamableHttp

from ilmek import recover, resume, resume_keyed, run
from ilmek.agents.openai import run_agent
from ilmek.agents.recording import NOT_RUN
from tests.adapters.histories import check_request
from tests.adapters.shop import LOOKUPS, REFUND, TWO_REFUNDS, Outcome, Shop, following
from tests.adapters.shop_on_openai import graph_of, model_of, said
from tests.adapters.test_both import no_replay_is_doubted
from tests.flow.helpers import events_of
from tests.support.graphs import one_node

__all__ = ["no_replay_is_doubted"]

HANDOFF = [("transfer_to_billing", {})]


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def agent(provider, shop):
    """Makes one with both of the shop's tools."""
    tools = [function_tool(shop.lookup), function_tool(shop.refund, needs_approval=True)]
    usual = {"model": model_of(provider.url), "tools": tools, "output_type": Outcome}
    return lambda name="triage", **fields: Agent(name, **usual | fields)


@pytest.mark.parametrize(
    ("way", "stages"),
    [("filter", [LOOKUPS, HANDOFF]), ("nesting", [LOOKUPS, HANDOFF]), ("nesting", [LOOKUPS + HANDOFF])],
)
async def test_a_handoff_that_rewrites_the_input_loses_none_of_the_history(agent, provider, on, way, stages):
    provider.script = following(*stages)
    billing = agents.handoff(agent("billing", tools=[]), input_filter=remove_all_tools if way == "filter" else None)
    g = graph_of(agent(handoffs=[billing]), run_config=RunConfig(nest_handoff_history=way == "nesting"))
    first = (await run(g, said("Look"), **on)).state.messages
    both = (await run(g, said("Again"), **on)).state.messages
    assert [item.get("type") for item in both] == [item.get("type") for item in first] * 2
    assert [json.dumps(both).count(text) for text in ("One moment.", "number=1", "number=2", "Done.")] == [2] * 4
    check_request(json.dumps({"input": both}))


async def test_a_stop_during_a_guardrails_own_agent_gives_the_history_of_the_guarded_one(
    agent, provider, on, checkpointer
):
    judge, script = agent("judge", tools=[]), following(LOOKUPS)
    is_judging, is_over = threading.Event(), threading.Event()

    def slow_to_judge(asked):
        if not asked.tools:
            is_judging.set()
            is_over.wait(60)
        return script(asked)

    @agents.output_guardrail
    async def screen(*args):
        return GuardrailFunctionOutput((await Runner.run(judge, "Is it polite?")).final_output, False)

    provider.script = slow_to_judge
    running = asyncio.ensure_future(run(graph_of(agent(output_guardrails=[screen])), said("Look"), **on))
    await asyncio.to_thread(is_judging.wait, 60)
    await checkpointer.stop("t")
    result = await running
    is_over.set()
    history = json.dumps(result.state.messages)
    assert (result.status, history.count("function_call_output"), "polite" in history) == ("cancelled", 2, False)


async def test_a_session_that_was_stopped_between_two_answers_is_accepted_on_the_next_turn(
    agent, provider, shop, on, checkpointer
):
    provider.script, session = following(LOOKUPS, TWO_REFUNDS), agents.SQLiteSession("t")

    async def node(state, ctx):
        await run_agent(ctx, agent(), "Refund both", session=session)

    g = one_node(node)
    _, second = (await run(g, **on)).pending
    await resume_keyed(g, {second.token: {"approve": True, "args": {"order": 2, "cents": 9}}}, **on)
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "cancelled"
    provider.script = following([("no such tool", {})])
    await run(g, **on)
    session.close()
    check_request(request := provider.take()[-1])
    assert [request.decode().count(text) for text in ("Refund both", "refunded", NOT_RUN)] == [2, 1, 1]
    assert sorted(shop.effects) == ["lookup 1", "lookup 2", "refund 2 9"]


async def test_edited_arguments_reach_an_mcp_server_and_a_sub_agent(agent, provider, shop, on):
    from tests.adapters.mcp_server import serving

    provider.script = following(REFUND, [("ask_expert", {"input": "May we?"})])
    expert = agent("expert", tools=[]).as_tool("ask_expert", "Ask.", needs_approval=True)
    with serving(shop.refund) as (_, url):
        async with MCPServerStreamableHttp({"url": url}, require_approval="always") as server:
            g = graph_of(agent(tools=[expert], mcp_servers=[server]))
            await run(g, said("Refund"), **on)
            await resume(g, {"approve": True, "args": {"order": 1, "cents": 9}}, **on)
            result = await resume(g, {"approve": True, "args": {"input": "Must we?"}}, **on)
    assert (result.status, shop.effects) == ("done", ["refund 1 9"])
    assert json.loads(provider.take()[2])["input"] == said("Must we?")["messages"]


async def test_each_call_that_a_reader_sees_gets_one_result(agent, provider, on):
    expert = agent("expert").as_tool("ask_expert", "Ask.")
    g = graph_of(agent(tools=[expert], handoffs=[agent("billing", tools=[])]))
    provider.script = following([("ask_expert", {"input": "May we?"})], HANDOFF, LOOKUPS, TWO_REFUNDS)
    events = await events_of(run(g, said("Refund"), **on))
    for answer in (False, True):
        events += await events_of(resume_keyed(g, {events[-1].result.pending[0].token: answer}, **on))
    fresh = [event for event in events if event.type in ("tool_call", "tool_result") and not event.replayed]
    calls, results = ([each.call_id for each in fresh if each.type == kind] for kind in ("tool_call", "tool_result"))
    assert (events[-1].status, len(set(calls)), sorted(calls)) == ("done", 6, sorted(results))
