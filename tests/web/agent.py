"""A Pydantic AI agent with a scripted, streaming model. The file that $GATE names lets a held reply go on."""

import os
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from ilmek import START, graph
from ilmek.agents.pydantic_ai import Messages, run_agent
from ilmek.web import Public
from tests.support.graphs import until


async def respond(messages, info):
    parts = [part for message in messages for part in message.parts]
    prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
    result = parts[-1].content if isinstance(parts[-1], ToolReturnPart) else None
    if "pay" in prompts[-1] and result is None:
        yield "Let me pay."
        yield {0: DeltaToolCall("pay", '{"amount": 5}', tool_call_id=f"call-{len(prompts)}")}
    elif "wait" in prompts[-1]:
        yield "Before the gate. "
        await until(Path(os.environ["GATE"]).exists, 300)
        yield "After it."
    else:
        for word in ["The tool said: ", result] if result else ["Message ", f"{len(prompts)} was ", f"{prompts[-1]}."]:
            yield word


agent = Agent(FunctionModel(stream_function=respond))
payments = []


@agent.tool_plain(requires_approval=True)
async def pay(amount: int) -> str:
    payments.append(amount)
    return f"Paid {amount}."


class Chat(BaseModel):
    prompt: str = ""
    messages: Messages = []


async def reply(state, ctx):
    result = await run_agent(ctx, agent, state.prompt, message_history=state.messages, assignees=[ctx.started_by])
    return {"messages": result.new_messages()}


chat = graph("agent", Chat, publish=True).node("reply", reply).edge(START, "reply").compile()
public = Public(chat, output=["prompt"], events=["token", "tool_call", "tool_result"], message=lambda t: {"prompt": t})
