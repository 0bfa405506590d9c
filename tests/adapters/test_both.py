"""What holds for both adapters, with each SDK's real client."""

import asyncio
import logging
import subprocess
import sys

import pytest

from ilmek import (
    Actor,
    ArgumentError,
    InvalidAnswerError,
    NondeterminismError,
    ResumeError,
    current_context,
    get_thread,
    recover,
    resume,
    resume_keyed,
    run,
)
from tests.adapters.shop import LOOKUPS, REFUND, TWO_REFUNDS, Outcome, Shop, finish, following
from tests.flow.helpers import events_of
from tests.support.graphs import Gate, one_node
from tests.support.provider import Reply

WIRES = [("pydantic_ai", wire) for wire in ("chat", "responses", "anthropic")]
WIRES += [("openai", wire) for wire in ("chat", "responses")]


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def agent(sdk, provider, shop):
    return sdk.agent_of(sdk.model_of(provider.url), shop)


@pytest.fixture(autouse=True)
def no_replay_is_doubted(caplog):
    yield
    warnings = [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert [each.getMessage() for each in warnings if each.name.startswith(("ilmek", "asyncio"))] == []


@pytest.mark.parametrize(("streamed", "backend"), [(False, "sqlite"), (True, "postgres")])
@pytest.mark.parametrize(("sdk", "wire"), WIRES, indirect=["sdk"])
async def test_after_each_reload_the_next_request_is_what_it_would_have_been(
    sdk, wire, streamed, provider, shop, make_checkpointer
):
    model, history = sdk.model_of(provider.url, wire), []
    for text in ("Refund it", "And again"):
        history, tokens = await sdk.bare_turn(sdk.agent_of(model, Shop(), bare=True), history, text, [True], streamed)
    expected = provider.take()
    assert b"signed_1_0" in expected[-1] or (wire == "chat" and b"Let me see" in expected[-1])

    def afresh(call, value):  # another graph and checkpointer find nothing cached
        g = sdk.graph_of(sdk.agent_of(model, shop))
        return finish(call(g, value, thread_id="t", checkpointer=make_checkpointer()), streamed)

    for text in ("Refund it", "And again"):
        await afresh(run, sdk.said(text))
        state = (await afresh(resume, True)).state
    assert provider.take() == expected
    assert (state.output, state.tokens) == (Outcome(note="Done."), tokens)
    assert sorted(shop.effects) == sorted(["lookup 1", "lookup 2", "refund 1 500"] * 2)


@pytest.mark.parametrize("answer", [False, {"approve": False, "reason": "Too late."}], ids=["false", "reason"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("sdk", "wire"), WIRES, indirect=["sdk"])
async def test_a_refusal_reaches_the_model_as_its_sdk_sends_it(sdk, wire, streamed, provider, shop, on, answer):
    agent = sdk.agent_of(sdk.model_of(provider.url, wire), shop)
    provider.script = following(REFUND)
    await sdk.bare_turn(agent, [], "Refund it", [answer], streamed)
    expected, g = provider.take(), sdk.graph_of(agent)
    [pause] = (await finish(run(g, sdk.said("Refund it"), **on), streamed)).pending
    assert pause.payload == {"tool": "refund", "args": {"order": 1, "cents": 500}, "call_id": "call_1_0_0"}
    if streamed:
        [result] = await events_of(resume(g, answer, **on), "tool_result")
        assert result.result == provider.asked[0].results["call_1_0_0"]
    else:
        await resume(g, answer, **on)
    assert provider.take() == expected
    assert (b"Too late." in expected[-1], shop.effects) == (bool(answer), [])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("sdk", "wire"), WIRES, indirect=["sdk"])
async def test_edited_arguments_are_the_ones_that_run_and_the_model_hears_their_result(
    sdk, wire, streamed, provider, shop, on
):
    agent = sdk.agent_of(sdk.model_of(provider.url, wire), shop)
    provider.script, g = following(REFUND), sdk.graph_of(agent)
    await sdk.bare_turn(agent, [], "Refund it", [True], streamed)
    expected = (
        provider.take()[-1]
        .replace(b'refunded\\":500', b'refunded\\":120')
        .replace(b"refunded': 500", b"refunded': 120")
    )
    await finish(run(g, sdk.said("Refund it"), **on), streamed)
    await finish(resume(g, {"approve": True, "args": {"order": 1, "cents": 120}}, **on), streamed)
    assert provider.take()[-1] == expected
    assert shop.effects == ["refund 1 500", "refund 1 120"]


@pytest.mark.parametrize("calls", [REFUND, TWO_REFUNDS], ids=["alone", "early"])
async def test_edited_arguments_are_validated(sdk, agent, provider, shop, on, calls):
    provider.script, g = following(calls), sdk.graph_of(agent)
    first, *rest = (await run(g, sdk.said("Refund it"), **on)).pending
    result = await resume_keyed(g, {first.token: {"approve": True, "args": {"order": 1, "cents": "all"}}}, **on)
    result = await resume(g, False, **on) if rest else result
    assert (result.status, shop.effects) == ("done", [])


async def test_an_answer_that_is_no_decision_is_refused(sdk, agent, provider, shop, on):
    provider.script, g = following(REFUND), sdk.graph_of(agent)
    await run(g, sdk.said("Refund it"), **on)
    for answer in ("no", 1, None, {}, {"approve": "no"}, {"approve": True, "arg": {}}, {"approve": True, "args": "{}"}):
        with pytest.raises(InvalidAnswerError):
            await resume(g, answer, **on)
    assert shop.effects == []


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_approved_call_runs_at_once_while_another_stays_open(sdk, agent, provider, shop, on, streamed):
    provider.script, g = following(TWO_REFUNDS), sdk.graph_of(agent)
    first, second = (await finish(run(g, sdk.said("Refund both"), **on), not streamed)).pending
    result = await finish(resume_keyed(g, {second.token: True}, **on), streamed)
    assert ([pause.token for pause in result.pending], shop.effects) == ([first.token], ["refund 2 700"])
    result = await finish(resume_keyed(g, {first.token: True}, **on), not streamed)
    assert (result.status, shop.effects, len(provider.take())) == ("done", ["refund 2 700", "refund 1 500"], 2)
    assert ["refunded" in text for text in provider.asked[0].results.values()] == [True, True]


async def test_an_answer_that_comes_while_an_approved_tool_runs_is_taken(sdk, provider, on):
    gate = Gate()

    class SlowShop(Shop):
        async def refund(self, order: int, cents: int) -> dict:
            await gate.wait()
            return await super().refund(order, cents)

    provider.script, shop = following(TWO_REFUNDS), SlowShop()
    g = sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url), shop))
    first, second = (await run(g, sdk.said("Refund both"), **on)).pending
    running = await gate.hold(resume_keyed(g, {first.token: True}, **on))
    await resume_keyed(g, {second.token: True}, **on).submit()
    gate.opened.set()
    assert ((await running).status, sorted(shop.effects)) == ("done", ["refund 1 500", "refund 2 700"])


async def test_a_reader_gets_text_and_tools_once_across_a_pause(sdk, agent, provider, on):
    def news(events):
        return [(each.type, getattr(each, "call_id", None) or each.text) for each in events if not each.replayed]

    g, types = sdk.graph_of(agent), ("token", "tool_call", "tool_result")
    before = await events_of(run(g, sdk.said("Refund it"), **on), *types)
    after = await events_of(resume(g, True, **on), *types)
    assert news(before)[:2] == [("token", "One m"), ("token", "oment.")] and before[0].step == "agent:model#0"
    assert (before[2].tool, before[2].args) == ("lookup", {"order": 1})
    assert {"number": 1, "placed": "2030-01-01"} in [each.result for each in before if each.type == "tool_result"]
    assert "".join(each.text for each in before if each.type == "token") == "One moment."  # none of the expert's
    assert (news(before)[-1], news(after)[0]) == (("tool_call", "call_1_3_0"), ("tool_result", "call_1_3_0"))
    calls, results = ([id for type, id in news(before + after) if type == each] for each in types[1:])
    assert sorted(calls) == sorted(results) == sorted(set(calls)) and len(calls) >= 4


async def test_an_agent_in_a_subgraph_pauses_its_parent_and_repeats_nothing(sdk, agent, provider, shop, on):
    provider.script, inner = following(LOOKUPS, REFUND), sdk.graph_of(agent)

    async def node(state, ctx):
        return {"log": [(await ctx.call("chat", inner, sdk.said("Refund it"))).output.note]}

    g = one_node(node)
    [pause] = (await run(g, **on)).pending
    assert (pause.payload["tool"], (await resume(g, True, **on)).state.log) == ("refund", ["Done."])
    assert (sorted(shop.effects), len(provider.take())) == (["lookup 1", "lookup 2", "refund 1 500"], 3)


async def test_a_tool_has_an_idempotency_key_and_the_nodes_context(sdk, provider, on):
    seen = {}
    shop = Shop(lambda effect, key: seen.update({key: current_context().deps}))
    provider.script = following(LOOKUPS)
    await run(sdk.graph_of(sdk.agent_of(sdk.model_of(provider.url), shop)), sdk.said("Look"), deps="ours", **on)
    assert None not in seen and list(seen.values()) == ["ours", "ours"]


async def test_after_a_providers_error_recover_asks_only_what_is_missing(sdk, agent, provider, shop, on):
    script = following(LOOKUPS)
    provider.script, g = (
        lambda asked: Reply("Overloaded", status=529) if asked.results else script(asked),
        sdk.graph_of(agent),
    )
    with pytest.raises(Exception, match="Overloaded"):
        await run(g, sdk.said("Look"), **on)
    failed, provider.script = provider.take()[-1], script
    assert (await recover(g, **on)).status == "done"
    assert (provider.take(), len(shop.effects)) == ([failed], 2)


async def test_runs_in_one_node_keep_apart_in_a_row_and_at_once_even_with_one_prompt(sdk, agent, provider, shop, on):
    async def node(state, ctx):
        await sdk.run_agent(ctx, agent, "Refund it")
        await asyncio.gather(*(sdk.run_agent(ctx, agent, text) for text in ("Refund it", "Refund it", "Mine too")))

    provider.script, g, refunds = following(LOOKUPS, REFUND), one_node(node), 0
    result = await run(g, **on)
    while result.pending:
        assert (len(result.pending), len(provider.requests)) == [(1, 2), (3, 9), (2, 10), (1, 11)][refunds]
        result = await finish(resume_keyed(g, {result.pending[-1].token: True}, **on), refunds % 2)
        refunds += 1
    assert (result.status, refunds, len(shop.effects), len(provider.take())) == ("done", 4, 4 * 3, 4 * 3)


async def test_a_timer_beside_an_agent_neither_halts_it_nor_outlives_it(sdk, agent, provider, shop, on, clock):
    async def node(state, ctx):
        winner, _ = await ctx.first({"late": ctx.sleep("deadline", 3600), "agent": sdk.run_agent(ctx, agent, "Hi")})
        return {"log": winner}

    provider.script, g = following(LOOKUPS), one_node(node)
    assert (await run(g, **on)).state.log == ["agent"]
    provider.script = following(LOOKUPS, REFUND)
    assert len((await run(g, **on)).pending) == 1
    clock.advance(3601)
    result = await recover(g, **on)
    assert (result.state.log, result.pending, len(shop.effects)) == (["agent", "late"], [], 4)


async def test_a_deploy_that_gives_a_runs_number_to_another_stops_before_any_repeat(
    sdk, agent, provider, shop, on, caplog
):
    async def old(state, ctx):
        await sdk.run_agent(ctx, agent, "Look")
        await ctx.interrupt()

    async def new(state, ctx):
        await sdk.run_agent(ctx, agent, "First, this")
        await sdk.run_agent(ctx, agent, "Look")
        await ctx.interrupt()

    provider.script = following(LOOKUPS)
    await run(one_node(old), **on)
    with caplog.at_level(logging.ERROR, "ilmek"), pytest.raises(NondeterminismError, match=r"agent\.2:model#0"):
        await resume(one_node(new), True, **on)
    assert (len(shop.effects), len(provider.take())) == (2, 2)
    assert (await recover(one_node(old), **on)).status == "done"


async def test_a_calls_id_may_hold_anything(sdk, agent, provider, shop, on):
    script = following(LOOKUPS[:1], REFUND)

    def odd(asked):
        known = {id.partition("|")[0]: text for id, text in asked.results.items()}
        reply = script(asked._replace(results=known))
        return reply._replace(calls=tuple(call._replace(id=f"{call.id}|#/\u00e7{'x' * 2000}") for call in reply.calls))

    provider.script, g = odd, sdk.graph_of(agent)
    await run(g, sdk.said("Refund it"), **on)
    await resume(g, True, **on)
    assert ((await get_thread(g, **on)).status, shop.effects) == ("done", ["lookup 1", "refund 1 500"])


async def test_slips_name_their_fix(sdk, agent):
    with pytest.raises(ArgumentError, match="ctx first"):
        await sdk.run_agent(None, agent, "Hi")
    with pytest.raises(ArgumentError, match="has the one for"):
        await sdk.run_agent(None, Shop(), "Hi")


@pytest.mark.long
def test_no_sdk_is_imported_before_its_adapter_and_a_missing_one_names_the_extra():
    code = """
import sys, ilmek, ilmek.agents, ilmek_sql
assert not {"agents", "openai", "pydantic_ai"} & set(sys.modules)
sys.modules.update(agents=None, pydantic_ai=None)
for name in ("openai", "pydantic_ai"):
    try:
        __import__("ilmek.agents." + name)
    except ModuleNotFoundError as error:
        print(error.__notes__)
"""
    printed = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=True).stdout
    assert "ilmek[openai-agents]" in printed and "ilmek[pydantic-ai]" in printed


async def test_only_assignees_may_approve(sdk, provider, agent, shop, on):
    provider.script, g = following(REFUND), sdk.graph_of(agent, assignees=["finance"])
    [pause] = (await run(g, sdk.said("Refund it"), **on)).pending
    assert list(pause.assignees) == ["finance"]
    with pytest.raises(ResumeError) as refusal:
        await resume(g, True, by="clerk-1", **on)
    assert (refusal.value.reason, shop.effects) == ("forbidden", [])
    await resume(g, True, by=Actor("approver-1", groups=["finance"]), **on)
    assert shop.effects == ["refund 1 500"]


@pytest.mark.parametrize("assignees", [[], 5, [None]])
async def test_bad_assignees_are_refused_before_any_request(sdk, provider, agent, on, assignees):
    with pytest.raises(ArgumentError, match="assignees is a list"):
        await run(sdk.graph_of(agent, assignees=assignees), sdk.said("Refund it"), **on)
    assert provider.take() == []
