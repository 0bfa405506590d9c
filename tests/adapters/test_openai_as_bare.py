"""Whatever a team does with OpenAI Agents, the provider and the caller see what they would with no ilmek."""

import asyncio
import json
import threading
from dataclasses import dataclass

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, ModelSettings, RunConfig, Runner, function_tool
from agents.extensions import handoff_filters

from ilmek import resume_keyed, run
from ilmek.agents.openai import run_agent
from tests.adapters.shop import LOOKUPS, REFUND, TWO_REFUNDS, Outcome, Shop, finish, following
from tests.adapters.shop_on_openai import model_of
from tests.support.graphs import one_node
from tests.support.provider import Reply

HANDOFF, EXPERT = [("transfer_to_billing", {})], [("ask_expert", {"input": "May we?"})]
CASES = {}


class Team:
    """A case gives the starting agent, and may set the script and the run's options."""

    def __init__(self, provider, wire):
        self.provider, self.model, self.shop = provider, model_of(provider.url, wire), Shop()
        self.lookup = function_tool(self.shop.lookup)
        self.refund = function_tool(self.shop.refund, needs_approval=True)
        self.options, self.answer, self.session, self.is_ordered, self.on_end = {}, True, None, True, lambda: None

    def says(self, *stages):
        self.provider.script = following(*stages)

    def agent(self, name="triage", **fields):
        return Agent(name, **{"model": self.model, "tools": [self.lookup, self.refund], **fields})


def case(fn):
    CASES[fn.__name__] = fn
    return fn


@case
def a_handoff_with_input_and_a_filter(team):
    team.says(LOOKUPS, [("transfer_to_billing", {"note": "Angry."})], REFUND)
    filter = handoff_filters.remove_all_tools
    billing = team.agent("billing", tools=[team.refund])
    return team.agent(
        handoffs=[agents.handoff(billing, input_type=Outcome, on_handoff=lambda c, i: None, input_filter=filter)]
    )


@case
def nested_handoff_history(team):
    team.says(LOOKUPS, HANDOFF, REFUND)
    team.options["run_config"] = RunConfig(nest_handoff_history=True)
    return team.agent(handoffs=[team.agent("billing", tools=[team.refund])])


@case
def a_handoff_beside_an_approval(team):
    team.says([*REFUND, *HANDOFF, *LOOKUPS])
    return team.agent(handoffs=[team.agent("billing", tools=[])])


@case
def two_agents_of_one_name(team):
    team.says(HANDOFF, REFUND)
    return team.agent("billing", handoffs=[team.agent("billing", tools=[team.refund], instructions="Second.")])


@case
def parallel_approvals_beside_other_tools(team):
    team.says([*TWO_REFUNDS, *LOOKUPS], REFUND)
    return team.agent(output_type=Outcome)


@case
def refusals_in_the_teams_words(team):
    team.says(TWO_REFUNDS)
    team.answer = False
    team.options["run_config"] = RunConfig(tool_error_formatter=lambda args: f"No to {args.call_id}.")
    return team.agent()


@case
def an_agent_as_a_tool_that_needs_approval_itself(team):
    team.says(EXPERT, REFUND)
    expert = team.agent("expert", tools=[team.refund])
    return team.agent(tools=[expert.as_tool("ask_expert", "Ask.", needs_approval=True)])


@case
def an_agent_as_a_tool_with_typed_input_and_output(team):
    team.says([("ask_expert", {"note": "May we?"})], LOOKUPS)
    expert = team.agent("expert", output_type=Outcome)
    return team.agent(tools=[expert.as_tool("ask_expert", "Ask.", parameters=Outcome, include_input_schema=True)])


@case
def a_sub_agent_with_a_session_and_an_extractor(team):
    async def extract(result):
        return f"{result.last_agent.name}: {len(result.new_items)} {result.final_output}"

    team.says(EXPERT, REFUND)
    team.session = agents.SQLiteSession("s")
    tool = team.agent("expert").as_tool("ask_expert", "Ask.", extract, session=team.session)
    return team.agent(tools=[tool])


@case
def a_sub_agent_that_runs_out_of_turns(team):
    team.says(EXPERT, LOOKUPS)
    return team.agent(tools=[team.agent("expert").as_tool("ask_expert", "Ask.", max_turns=1)])


@case
def a_sub_agent_whose_provider_fails(team):
    script = following(EXPERT, REFUND)
    team.provider.script = lambda asked: Reply("Down.", status=500) if "lookup" in asked.tools else script(asked)
    return team.agent(tools=[team.agent("expert").as_tool("ask_expert", "Ask."), team.refund])


@case
def sub_agents_three_deep(team):
    team.says(EXPERT, [("ask_clerk", {"input": "Do."})], TWO_REFUNDS)
    expert = team.agent("expert", tools=[team.agent("clerk").as_tool("ask_clerk", "Ask.")])
    return team.agent(tools=[expert.as_tool("ask_expert", "Ask.")])


@case
def one_sub_agent_twice_at_once(team):
    team.says([*EXPERT, ("ask_expert", {"input": "Or not?"})], REFUND)
    script, team.is_ordered = team.provider.script, False

    def with_ids_of_its_own(asked):
        reply = script(asked._replace(results={id.partition(" ")[0]: "" for id in asked.results}))
        return reply._replace(calls=[call._replace(id=f"{call.id} {asked.prompts[0]}") for call in reply.calls])

    team.provider.script = with_ids_of_its_own
    return team.agent(tools=[team.agent("expert").as_tool("ask_expert", "Ask.")])


@case
def a_session_across_approvals_and_a_handoff(team):
    team.says(LOOKUPS, TWO_REFUNDS, HANDOFF)
    team.options["session"] = team.session = agents.SQLiteSession("s")
    return team.agent(handoffs=[team.agent("billing")])


def passing(*args):
    return GuardrailFunctionOutput(None, False)


def tripping(*args):
    return GuardrailFunctionOutput("Why.", True)


@case
def an_input_guardrail_that_trips(team):
    team.options["session"] = team.session = agents.SQLiteSession("s")
    return team.agent(input_guardrails=[agents.InputGuardrail(tripping, run_in_parallel=False)])


@case
def an_input_guardrail_that_trips_beside_a_slow_request(team):
    has_come, has_ended = threading.Event(), threading.Event()

    async def slow(*args):
        while not has_come.is_set():  # so it is quicker on replay
            await asyncio.sleep(0.001)
        return tripping()

    def script(asked):
        has_come.set()
        has_ended.wait(60)
        return Reply("Too late.")

    team.provider.script, team.on_end = script, has_ended.set
    return team.agent(input_guardrails=[agents.InputGuardrail(slow)])


@case
def an_output_guardrail_that_trips(team):
    team.options["session"] = team.session = agents.SQLiteSession("s")
    return team.agent(output_guardrails=[agents.OutputGuardrail(tripping)])


@case
def a_tool_guardrail_that_raises(team):
    team.says(REFUND)
    team.refund.tool_output_guardrails = [
        agents.tool_output_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.raise_exception("Why."))
    ]
    return team.agent()


@case
def too_many_turns(team):
    team.options["max_turns"] = 2
    return team.agent()


@case
def too_many_turns_with_a_handler(team):
    team.options |= {"max_turns": 2, "error_handlers": {"max_turns": lambda data: "Enough."}}
    return team.agent()


@case
def output_that_is_not_valid(team):
    team.provider.script = lambda asked: Reply("{}")
    return team.agent(output_type=Outcome)


@case
def arguments_that_are_not_valid(team):
    team.says([("lookup", {"order": "x"}), ("refund", {})], REFUND)
    return team.agent()


@case
def a_request_that_the_sdk_tries_again(team):
    script, failures = following(), [Reply("Busy.", status=503)]
    team.provider.script = lambda asked: failures.pop() if failures else script(asked)
    retry = agents.ModelRetrySettings(
        max_retries=2, backoff={"initial_delay": 0.001}, policy=agents.retry_policies.http_status([503])
    )
    return team.agent(model_settings=ModelSettings(retry=retry))


@case
def a_forced_tool_and_an_end_at_a_tool(team):
    return team.agent(
        model_settings=ModelSettings(tool_choice="required"), tool_use_behavior={"stop_at_tool_names": ["refund"]}
    )


@case
def a_conversation_that_the_provider_keeps(team):
    team.says(REFUND)
    team.provider.script = lambda asked, script=team.provider.script: script(asked._replace(prompts=["x"]))
    team.options["auto_previous_response_id"] = True
    return team.agent()


@dataclass
class Customer:
    name: str
    lock: object


@case
def a_context_with_instructions_and_tools_that_depend_on_it(team):
    team.options["context"] = Customer("customer-1", asyncio.Lock())
    team.lookup.is_enabled = lambda context, agent: context.context.name == "nobody"
    return team.agent(instructions=lambda context, agent: f"{agent.name} serves {context.context.name}.")


@case
def one_tool_at_a_time(team):
    team.options["run_config"] = RunConfig(tool_execution={"max_function_tool_concurrency": 1})
    team.says([*LOOKUPS, *TWO_REFUNDS])
    return team.agent()


@case
def a_tool_that_fails_beside_a_slower_one(team):
    @function_tool(failure_error_function=None)
    async def lookup(order: int) -> str:
        team.shop.effects.append(f"begun {order}")
        await asyncio.sleep(0.01 if order == 1 else 60)
        raise KeyError(order)

    return team.agent(tools=[lookup])


@case
def a_tool_that_runs_an_agent_streamed(team):
    @function_tool
    async def lookup(order: int) -> str:
        result = Runner.run_streamed(team.agent("judge", tools=[]), "Well?")
        return str([event.type async for event in result.stream_events()])

    team.says(LOOKUPS[:1], REFUND)
    return team.agent(tools=[lookup, team.refund])


@case
def guardrails_that_judge_otherwise_once_the_refund_is_made(team):
    def is_late():
        return "refund 1 500" in team.shop.effects

    def once(data):
        verdicts = agents.ToolGuardrailFunctionOutput
        return verdicts.reject_content("Already refunded.") if is_late() else verdicts.allow()

    team.says(REFUND, REFUND, EXPERT)
    team.refund.tool_input_guardrails = [agents.ToolInputGuardrail(once)]
    screen = agents.InputGuardrail(lambda *args: GuardrailFunctionOutput(None, is_late()))
    team.options["run_config"] = RunConfig(output_guardrails=[agents.OutputGuardrail(lambda *args: passing())])
    expert = team.agent("expert", tools=[]).as_tool("ask_expert", "Ask.")
    return team.agent(input_guardrails=[screen, agents.InputGuardrail(passing)], tools=[team.refund, expert])


@case
def a_handoff_that_changes_its_target(team):
    billing = team.agent("billing")

    def prepare(context):
        billing.instructions = "Be kind."

    return team.agent(handoffs=[agents.handoff(billing, on_handoff=prepare)])


async def bare(team, agent):
    result = await Runner.run(agent, "Help", **team.options)
    while result.interruptions:
        state = result.to_state()
        (state.approve if team.answer else state.reject)(result.interruptions[0])
        result = await Runner.run(agent, state, **team.options)
    return result


async def outcome_of(running):
    try:
        result = await running
    except Exception as error:
        assert isinstance(error, agents.AgentsException), error
        return type(error), str(error)
    return {
        "output": result.final_output,
        "history": result.to_input_list(),
        "input": result.input,
        "agent": result.last_agent.name,
        "items": [(type(item), item.agent.name) for item in result.new_items],
        "tokens": (usage := result.context_wrapper.usage).total_tokens,
        "requests": (usage.requests, len(usage.request_usage_entries)),
        "responses": [each.response_id for each in result.raw_responses],
    }


async def traces_of(team):
    """What the provider, the shop and the session were given. Whether a request is streamed is the caller's choice."""
    requests = [json.loads(each) for each in team.provider.take()]
    for each in requests:
        each.pop("stream", None), each.pop("stream_options", None)
    team.on_end()
    saved = None
    if session := team.session:
        saved = await session.get_items()
        session.close()
    return requests if team.is_ordered else sorted(map(str, requests)), sorted(team.shop.effects), saved


@pytest.mark.long
@pytest.mark.parametrize(("wire", "streamed"), [("responses", True), ("chat", False)])
@pytest.mark.parametrize("name", CASES)
async def test_a_run_and_its_replay_are_as_with_no_ilmek(name, wire, streamed, provider, on):
    team = Team(provider, wire)
    expected = await outcome_of(bare(team, CASES[name](team)))
    expected_traces = await traces_of(team)
    provider.script = following()
    agent, outcomes = CASES[name](team := Team(provider, wire)), []

    async def node(state, ctx):
        outcomes.append(await outcome_of(run_agent(ctx, agent, "Help", **team.options)))
        await ctx.interrupt("over")

    g = one_node(node)
    result = await finish(run(g, **on), streamed)
    while result.pending:
        result = await finish(resume_keyed(g, {result.pending[0].id: team.answer}, **on), streamed)
    assert outcomes == [expected, expected]
    assert await traces_of(team) == expected_traces
