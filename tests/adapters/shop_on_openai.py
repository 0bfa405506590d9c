import json

import agents
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from pydantic import BaseModel

from ilmek.agents.openai import Messages, new_messages, run_agent
from tests.adapters.shop import Outcome, client_options
from tests.support.graphs import one_node

agents.set_tracing_disabled(True)
agents.set_trace_processors([])


class Chat(BaseModel):
    messages: Messages = []
    output: Outcome | None = None
    tokens: int = 0


def model_of(url, wire="responses"):
    client = AsyncOpenAI(**client_options(url))
    if wire == "chat":  # the SDK sends reasoning and signatures back only to the models that it knows to want them
        return OpenAIChatCompletionsModel("gemini-deepseek", client)
    return OpenAIResponsesModel("gpt-5-test", client)


def agent_of(model, shop, *, bare=False):
    expert = Agent("expert", instructions="You know the rules.", model=model)
    lookup, refund = function_tool(shop.lookup), function_tool(shop.refund, needs_approval=True)
    refund.tool_input_guardrails = [agents.tool_input_guardrail(lambda _: agents.ToolGuardrailFunctionOutput.allow())]
    billing = Agent("billing", model=model, tools=[expert.as_tool("ask_expert", "Ask."), refund], output_type=Outcome)
    return Agent(
        "triage", instructions="Be brief.", model=model, tools=[lookup, refund], handoffs=[billing], output_type=Outcome
    )


def graph_of(agent, **options):
    async def reply(state, ctx):
        result = await run_agent(ctx, agent, state.messages, **options)
        new, usage = new_messages(result), result.context_wrapper.usage
        return {"messages": new, "output": result.final_output, "tokens": usage.total_tokens}

    return one_node(reply, Chat)


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


async def bare_turn(agent, history, text, answers, streamed=False):
    """The history and the tokens used after a turn with no ilmek, with one answer for each approval."""

    async def run(input):
        if not streamed:
            return await Runner.run(agent, input)
        result = Runner.run_streamed(agent, input)
        async for _ in result.stream_events():
            pass
        return result

    result = await run([*history, *said(text)["messages"]])
    for answer in answers:
        state, item = result.to_state(), result.interruptions[0]
        if answer is True:
            state.approve(item)
        else:
            state.reject(item, rejection_message=answer["reason"] if answer else None)
        result = await run(state)
    return result.to_input_list(), result.context_wrapper.usage.total_tokens


def comparable(history):
    return json.dumps(history)
