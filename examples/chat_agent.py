"""A pydantic-ai chat that streams its replies and asks before it sends an email.

    python examples/chat_agent.py
    python examples/chat_agent.py --db sqlite:///chat.db --model openai:gpt-5

It needs `pip install "pydantic-ai-slim[openai]"`. Without --model it uses pydantic-ai's offline test model, which calls
the tool on the first turn. With --db, leave at the question with Ctrl-D: the next start asks it again.
"""

import argparse
import asyncio
import json
from contextlib import nullcontext, suppress
from typing import Annotated

from pydantic import BaseModel, ValidationError
from pydantic_ai import Agent, AgentRunResultEvent, DeferredToolRequests, ExternalToolset, ToolDefinition
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.test import TestModel

import ilmek
from ilmek import END, START, Append, Checkpointer, Context, Lossy, Pending, Run, RunOptions, Send, Update
from ilmek_sql import SQLCheckpointer

THREAD = "chat"


class Email(BaseModel):
    to: str
    body: str


async def send_email(email: Email) -> str:
    """Stands in for a mail provider, which would be given `ilmek.idempotency_key()` too."""
    print(f"[email sent to {email.to!r}]")
    return "Sent."


# The tool is external to the agent: the graph runs it, so that it is approved first and recorded as a step of its own.
tool = ToolDefinition(name="send_email", description="Send an email.", parameters_json_schema=Email.model_json_schema())
agent = Agent(instructions="Be brief.", toolsets=[ExternalToolset([tool])], output_type=[str, DeferredToolRequests])


class Chat(BaseModel):
    messages: Annotated[list[ModelMessage], Append] = []


# Lossy, because providers put a datetime in the untyped `provider_details`, and it comes back from JSON as text.
async def ask_model(messages: list[ModelMessage], ctx: Context[Model]) -> Annotated[ModelResponse, Lossy]:
    async with agent.run_stream_events(message_history=messages, model=ctx.deps) as events:
        async for event in events:
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    ctx.emit_token(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    ctx.emit_token(text)
                case AgentRunResultEvent(result=result):
                    response = result.response
    return response


async def reply(state: Chat, ctx: Context[Model]) -> Update[Chat]:
    return Update(Chat, messages=[await ctx.step("ask_model", ask_model, state.messages, ctx)])


def each_tool_call(state: Chat) -> list[Send] | str:
    return [Send("use_tool", part) for part in state.messages[-1].parts if isinstance(part, ToolCallPart)] or END


async def use_tool(call: ToolCallPart, ctx: Context[Model]) -> Update[Chat]:
    try:
        email = Email.model_validate_json(call.args_as_json_str())
    except ValidationError as error:
        outcome = f"Not sent. Fix the arguments: {error}"
    else:
        approved = await ctx.interrupt(email, answer_type=bool)
        outcome = await ctx.step("send", send_email, email) if approved else "The user declined."
    return Update(Chat, messages=[ModelRequest([ToolReturnPart(call.tool_name, outcome, call.tool_call_id)])])


chat = (
    ilmek.graph("chat", Chat)
    .node("reply", reply)
    .node("use_tool", use_tool)
    .edge(START, "reply")
    .router("reply", each_tool_call, targets=["use_tool", END])
    .edge("use_tool", "reply")
    .compile()
)


async def show(call: Run[Chat]) -> list[Pending]:
    """Print the reply as it comes, and give the questions that the run ended on."""
    pending = []
    async with call.stream("token", "interrupt") as events:
        async for event in events:
            if event.type == "token":
                print(event.text, end="", flush=True)
            elif event.type == "interrupt":
                pending = event.pending
    print()
    return pending


async def converse(model: Model, checkpointer: Checkpointer) -> None:
    options = RunOptions(thread_id=THREAD, checkpointer=checkpointer, deps=model)
    thread = await ilmek.get_thread(chat, thread_id=THREAD, checkpointer=checkpointer)
    # A turn that was cut short is finished first, so that no tool call is left without its result.
    pending = (await ilmek.recover(chat, **options)).pending if thread else []
    while True:
        # Blocking on input is harmless here: nothing runs, and nothing is held, between two calls.
        if pending:
            answers = {each.token: confirm(f"Send {json.dumps(each.payload, ensure_ascii=False)}?") for each in pending}
            pending = await show(ilmek.resume_keyed(chat, answers, **options))
        elif text := input("you> ").strip():
            pending = await show(ilmek.run(chat, {"messages": ModelRequest.user_text_prompt(text)}, **options))


def confirm(question: str) -> bool:
    return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a pydantic-ai model name")
    parser.add_argument("--db", help="a SQLite or PostgreSQL URL; without one the chat is kept in memory")
    args = parser.parse_args()
    model = infer_model(args.model) if args.model else TestModel(custom_output_text="That is dealt with. What next?")
    print("Ask for an email to be sent. Ctrl-D leaves.")
    async with SQLCheckpointer(args.db) if args.db else nullcontext(ilmek.InMemoryCheckpointer()) as checkpointer:
        with suppress(EOFError):
            await converse(model, checkpointer)


if __name__ == "__main__":
    asyncio.run(main())
