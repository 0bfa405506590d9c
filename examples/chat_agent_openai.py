"""An OpenAI Agents chat that streams its replies and asks before it sends an email.

    python examples/chat_agent_openai.py
    python examples/chat_agent_openai.py --db sqlite:///chat.db --model gpt-5

It needs `pip install ".[openai-agents]"`. Without --model it uses an offline script, which calls the tool on the first
turn. With --db, leave at the question with Ctrl-D: the next start asks it again.
"""

import asyncio

from agents import Agent, Model, RunConfig, function_tool
from agents.items import TResponseOutputItem
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call
from pydantic import BaseModel
from terminal_chat import converse, read_arguments

from ilmek import START, Context, Update, graph
from ilmek.agents.openai import Messages, new_messages, run_agent


@function_tool(needs_approval=True)
async def send_email(to: str, body: str) -> str:
    """Send an email."""
    print(f"[email sent to {to!r}]")  # a mail provider would be given `ilmek.idempotency_key()` too
    return "Sent."


agent = Agent("assistant", instructions="Be brief.", tools=[send_email])


class Chat(BaseModel):
    messages: Messages = []


async def reply(state: Chat, ctx: Context[Model | str]) -> Update[Chat]:
    result = await run_agent(ctx, agent, state.messages, run_config=RunConfig(model=ctx.deps, tracing_disabled=True))
    return Update(Chat, messages=new_messages(result))


chat = graph("openai_chat", Chat).node("reply", reply).edge(START, "reply").compile()


def offline_model() -> Model:
    def respond(call: ModelCall) -> list[TResponseOutputItem]:
        model.enqueue(ModelStep.respond(respond))
        if len(call.input) == 1:
            return [function_call("send_email", {"to": "shop@example.com", "body": "Hello"}, call_id="call_1")]
        return [assistant_message("That is dealt with. What next?")]

    model = ScriptedModel([ModelStep.respond(respond)])
    return model


if __name__ == "__main__":
    args = read_arguments(__doc__)
    model = args.model or offline_model()
    asyncio.run(converse(chat, lambda text: {"messages": [{"role": "user", "content": text}]}, model, args.db))
