"""The many shapes of an unchanged agent of OpenAI Agents."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date

import agents
import pytest
from agents import Agent, RunConfig, Runner, ToolGuardrailFunctionOutput, function_tool
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI

from ilmek import ArgumentError, recover, resume, run
from ilmek.agents.openai import run_agent
from tests.adapters.shop import EXPERT_SAYS, LOOKUPS, REFUND, Order, Outcome, Shop, client_options, finish, following
from tests.adapters.shop_on_openai import graph_of, model_of, said
from tests.flow.helpers import Flaky, events_of
from tests.support.graphs import one_node


@pytest.fixture
def model(provider):
    provider.script = following(LOOKUPS)
    return model_of(provider.url)


async def first_and_replayed(on, agent, streamed=False, **options):
    """The results of a run and of its replay. Only one of them is streamed, if any."""
    results = []

    async def node(state, ctx):
        results.append(await run_agent(ctx, agent, "Look", **options))
        await ctx.interrupt()

    g = one_node(node)
    await finish(run(g, **on), streamed)
    await resume(g, None, **on)
    first, replayed = results
    assert (first.final_output, first.to_input_list()) == (replayed.final_output, replayed.to_input_list())
    return results


@pytest.mark.parametrize("way", ["default", "by name", "for the run"])
async def test_requests_are_recorded_with_their_settings_however_the_model_is_chosen(model, provider, on, way):
    models = agents.OpenAIProvider(openai_client=AsyncOpenAI(**client_options(provider.url)))
    config = {"model_provider": models, "model": model if way == "for the run" else None}
    agent = Agent("a", model="gpt-5-mini" if way == "by name" else None)
    await Runner.run(agent, "Look", run_config=RunConfig(**config))
    expected = provider.take()
    await first_and_replayed(on, agent, run_config=config if way == "default" else RunConfig(**config))
    assert provider.take() == expected


async def test_agents_that_hand_off_in_a_ring_stay_as_they_were_and_are_those_of_the_result(model, provider, on):
    provider.script, lookup = following([("transfer_to_billing", {})], LOOKUPS), function_tool((shop := Shop()).lookup)
    billing = Agent("billing", model=model, tools=[lookup])
    triage = Agent("triage", model=model, handoffs=[agents.handoff(billing)])
    billing.handoffs.append(triage)
    before = [dict(vars(each)) for each in (billing, triage, lookup)]
    _, result = await first_and_replayed(on, triage)
    assert result.last_agent is billing and result.new_items[0].agent is triage
    assert [vars(each) for each in (billing, triage, lookup)] == before
    assert (len(provider.take()), len(shop.effects)) == (3, 2)


@dataclass
class Unknown:
    ratio: float


IMAGE = agents.ToolOutputImage(image_url="data:image/png;base64,iQ==")
RETURNS = [
    None,
    "\0é",
    {1: {2}},
    {"a": [1.0, 10**30]},
    (1,),
    float("nan"),
    Unknown(0.5),
    IMAGE,
    [IMAGE, IMAGE],
    KeyError(),
]


async def test_whatever_a_tool_returns_reaches_the_model_unchanged(model, provider, on):
    @function_tool
    async def lookup(order: int):
        if isinstance(RETURNS[order], Exception):
            raise RETURNS[order]
        return RETURNS[order]

    provider.script = following([("lookup", {"order": n}) for n in range(len(RETURNS))])
    agent = Agent("a", model=model, tools=[lookup])
    await Runner.run(agent, "Look")
    expected = provider.take()
    await first_and_replayed(on, agent)
    assert provider.take() == expected


async def test_a_tools_output_keeps_its_declared_type(model, on):
    agent = Agent(
        "a",
        model=model,
        tools=[function_tool(Shop().lookup)],
        output_type=Order,
        tool_use_behavior="stop_on_first_tool",
    )
    assert (await first_and_replayed(on, agent))[1].final_output == Order(number=1, placed=date(2030, 1, 1))


async def test_a_timeout_and_a_failure_are_recorded_as_the_text_that_the_model_got(model, provider, on):
    calls = []

    @function_tool(timeout=0.01, output_type=Order)
    async def lookup(order: int) -> Order:
        calls.append(order)
        await asyncio.sleep(60 if order == 1 else 0)
        raise KeyError

    await first_and_replayed(on, Agent("a", model=model, tools=[lookup]))
    timed_out, failed = provider.asked[0].results.values()
    assert "timed out" in timed_out and "error occurred" in failed and sorted(calls) == [1, 2]


async def test_a_failure_that_the_sdk_lets_through_is_tried_again_on_recover(model, provider, on):
    provider.script, flaky = following([("do", {})]), Flaky(1)
    g = graph_of(
        Agent("a", model=model, tools=[function_tool(flaky.do, failure_error_function=None)], output_type=Outcome)
    )
    with pytest.raises(agents.UserError, match="failure 1"):
        await run(g, said("Do"), **on)
    assert ((await recover(g, **on)).status, flaky.calls, len(provider.take())) == ("done", 2, 2)


@pytest.mark.parametrize("on_stream", [None, lambda event: None], ids=["awaited", "streamed"])
async def test_a_sub_agents_tool_can_wait_for_approval(model, provider, on, on_stream):
    provider.script, shop = following([("ask_expert", {"input": "Refund"})], LOOKUPS, REFUND), Shop()
    expert = Agent(
        "expert", model=model, tools=[function_tool(shop.lookup), function_tool(shop.refund, needs_approval=True)]
    )
    g = graph_of(
        Agent("a", model=model, tools=[expert.as_tool("ask_expert", "Ask.", on_stream=on_stream)], output_type=Outcome)
    )
    assert (await run(g, said("Refund"), **on)).pending[0].payload["tool"] == "refund"
    state = (await resume(g, {"approve": True, "args": {"order": 1, "cents": 9}}, **on)).state
    assert (sorted(shop.effects), len(provider.take())) == (["lookup 1", "lookup 2", "refund 1 9"], 5)
    assert (list(provider.asked[0].results.values()), state.tokens) == ([EXPERT_SAYS], 5 * 18)


async def test_agents_that_a_guardrail_or_a_tool_runs_are_paid_for_once_and_not_shown(model, provider, on):
    judge = Agent("judge", model=model, output_type=Outcome)

    @agents.input_guardrail
    async def screen(context, agent, input):
        return agents.GuardrailFunctionOutput((await Runner.run(judge, input)).final_output, False)

    @function_tool
    async def lookup(order: int) -> str:
        return (await Runner.run(judge, "Well?")).final_output.note

    agent = Agent("a", model=model, tools=[lookup], input_guardrails=[screen])
    _, result = await first_and_replayed(on, agent, streamed=True)
    assert result.input_guardrail_results[0].output.output_info == Outcome(note="Done.")
    assert [json.loads(each).get("stream", False) for each in provider.take()].count(False) == 3
    assert len([entry for entry in await on["checkpointer"].journal("t") if ":model" in entry.key]) == 3


async def test_an_approval_policy_decides_once_and_still_asks_about_what_it_cannot_see(model, provider, on):
    asked, shop = [], Shop()

    async def policy(context, args, call_id):
        asked.append(args["order"])
        return isinstance(args["cents"], int) and args["cents"] > 100

    provider.script = following([("refund", {"order": 1, "cents": 5})], [("refund", {"order": 2, "cents": "999"})])
    g = graph_of(
        Agent("a", model=model, tools=[function_tool(shop.refund, needs_approval=policy)], output_type=Outcome)
    )
    assert [pause.payload["args"]["order"] for pause in (await run(g, said("Refund"), **on)).pending] == [2]
    await resume(g, False, **on)
    assert (asked, shop.effects) == ([1], ["refund 1 5"])


async def test_guardrails_judge_edited_arguments_and_what_they_hold_back_is_not_streamed(model, provider, on):
    seen = []

    @agents.tool_input_guardrail
    def look(data):
        seen.append(json.loads(data.context.tool_arguments))
        return ToolGuardrailFunctionOutput.allow()

    hide = agents.tool_output_guardrail(lambda data: ToolGuardrailFunctionOutput.reject_content("Hidden."))
    tool = function_tool(
        Shop().refund, needs_approval=True, tool_input_guardrails=[look], tool_output_guardrails=[hide]
    )
    provider.script, g = following(REFUND), graph_of(Agent("a", model=model, tools=[tool], output_type=Outcome))
    await run(g, said("Refund"), **on)
    [shown] = await events_of(resume(g, {"approve": True, "args": {"order": 1, "cents": 9}}, **on), "tool_result")
    assert (seen, shown.result) == ([{"order": 1, "cents": 9}], "Hidden.")


@pytest.mark.parametrize("kind", ["input", "output"])
async def test_a_guardrail_that_failed_the_node_is_asked_again_on_recover(model, on, kind):
    verdicts = [False, True]
    guard = getattr(agents, f"{kind}_guardrail")(lambda *args: agents.GuardrailFunctionOutput(None, verdicts.pop()))
    g = graph_of(Agent("a", model=model, output_type=Outcome, **{f"{kind}_guardrails": [guard]}))
    with pytest.raises(agents.AgentsException, match="tripwire"):
        await run(g, said("Look"), **on)
    assert (await recover(g, **on)).state.output == Outcome(note="Done.")


@pytest.mark.parametrize("kind", ["input", "output", "tool_input", "tool_output"])
async def test_a_tripwire_names_the_guardrail_that_was_given(model, on, kind):
    tool = function_tool(Shop().lookup)
    agent, is_for_tools = Agent("a", model=model, tools=[tool]), kind.startswith("tool")
    verdict = ToolGuardrailFunctionOutput.raise_exception() if is_for_tools else agents.GuardrailFunctionOutput(1, True)
    guard = getattr(agents, f"{kind}_guardrail")(lambda *args: verdict)
    setattr(tool if is_for_tools else agent, f"{kind}_guardrails", [guard])
    with pytest.raises(agents.AgentsException) as caught:
        await run(graph_of(agent), said("Look"), **on)
    assert getattr(caught.value, "guardrail_result", caught.value).guardrail == guard


async def test_a_guardrail_with_a_run_of_its_own_has_its_verdict_recorded(model, on):
    verdicts = [True, False]

    class Screen(agents.InputGuardrail):
        async def run(self, agent, input, context):
            return agents.InputGuardrailResult(self, agents.GuardrailFunctionOutput(None, verdicts.pop()))

    guard = Screen(None, name="screen")
    _, result = await first_and_replayed(on, Agent("a", model=model, input_guardrails=[guard]))
    [judged] = result.input_guardrail_results
    assert judged.guardrail is guard and not judged.output.tripwire_triggered and not verdicts


async def test_a_session_is_read_and_written_once(model, on):
    session, agent = agents.SQLiteSession("s"), Agent("a", model=model, tools=[function_tool(Shop().lookup)])
    _, result = await first_and_replayed(on, agent, session=session)
    assert await session.get_items() == result.to_input_list()
    session.close()


class Editor:
    def __init__(self, do):
        self.create_file = self.update_file = self.delete_file = lambda operation: agents.ApplyPatchResult(
            "completed", do()
        )


@pytest.mark.parametrize("kind", ["custom", "shell", "apply_patch"])
async def test_other_local_tools_are_steps_and_their_approvals_take_no_edit(model, provider, on, kind):
    done = []

    def do(*_):
        done.append(kind)
        return "did it"

    tool, call = {
        "custom": (
            agents.CustomTool("sql", "Run.", do),
            {"type": "custom_tool_call", "name": "sql", "input": "select"},
        ),
        "shell": (agents.ShellTool(do), {"type": "shell_call", "action": {"commands": ["ls"]}}),
        "apply_patch": (
            agents.ApplyPatchTool(Editor(do)),
            {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "x"}},
        ),
    }[kind]
    tool.needs_approval, provider.script = True, following([(None, call)], [(None, call)])
    g = graph_of(Agent("a", model=model, tools=[tool], output_type=Outcome))
    [pause] = (await run(g, said("Do"), **on)).pending
    assert pause.payload["args"].items() < call.items() and '"args"' not in json.dumps(pause.answer_schema)
    await resume(g, True, **on)
    assert ((await resume(g, False, **on)).status, done) == ("done", [kind])
    assert b"did it" in provider.take()[-1]


async def test_a_computer_is_refused_before_any_request(model, provider, on):
    with pytest.raises(ArgumentError, match="ComputerTool"):
        await first_and_replayed(on, Agent("a", model=model, tools=[agents.ComputerTool(lambda **_: None)]))
    assert provider.take() == []


async def test_an_mcp_servers_calls_are_recorded(model, provider, on):
    from tests.adapters.mcp_server import serving  # here, since every process would import it in collecting this file

    provider.script, shop = following(LOOKUPS, REFUND), Shop()
    with serving(shop.lookup, shop.refund) as (_, url):
        async with MCPServerStreamableHttp({"url": url}, require_approval={"refund": "always"}) as server:
            g = graph_of(Agent("a", model=model, mcp_servers=[server], output_type=Outcome))
            assert (await run(g, said("Refund"), **on)).pending[0].payload["tool"] == "refund"
            assert (await resume(g, True, **on)).state.output == Outcome(note="Done.")
    assert (sorted(shop.effects), len(provider.take())) == (["lookup 1", "lookup 2", "refund 1 500"], 3)
    assert "2030-01-02" in json.dumps(provider.asked[0].results)
