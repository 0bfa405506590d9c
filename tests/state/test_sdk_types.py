"""What real SDK clients produce, against a transport that stands in for the provider, is stored with no `Lossy`."""

import json
from datetime import date
from typing import Annotated, Any

import anthropic
import httpx2
import openai
import pytest
from anthropic.types import Message, MessageParam
from openai.types.chat import ChatCompletion, ChatCompletionMessage, ChatCompletionMessageParam
from openai.types.responses import ParsedResponse, ResponseInputItemParam
from pydantic import BaseModel, Field, create_model
from pydantic_ai import Agent, BinaryContent, BinaryImage, ImageUrl
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider
from typing_extensions import TypedDict

from ilmek import START, Append, InvalidUpdateError, graph, resume, run
from ilmek.state import codec_for
from tests.state.threads import Thread

HELLO = [{"role": "user", "content": "hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}


class AgentChat(BaseModel):
    messages: Annotated[list[ModelMessage], Append]


async def test_pydantic_ai_messages_come_back_whole(thread):
    agent = Agent(TestModel(), instructions="Be brief.")

    @agent.tool_plain
    def weather(city: str) -> dict:
        return {"city": city, "degrees": [1, 2.5, None]}

    document = BinaryContent(b"\xff\x00", media_type="application/pdf", identifier="invoice")
    prompt = ["Look", document, BinaryImage(b"\x89", media_type="image/png"), ImageUrl("https://example.com/a.png")]
    first = await agent.run(prompt)
    state = await thread.after(AgentChat, {"messages": first.new_messages()})
    assert state.messages == first.all_messages()
    assert state.messages[0].parts[0].content[1].identifier == "invoice"

    second = await agent.run("Again", message_history=state.messages)
    assert (await thread.after(AgentChat, {"messages": second.new_messages()})).messages == second.all_messages()


async def test_an_image_comes_back_as_the_class_that_pydantic_ai_narrows_it_to(thread):
    update = {"messages": ModelRequest(parts=[UserPromptPart([BinaryContent(b"\x89", media_type="image/png")])])}
    [image] = (await thread.after(AgentChat, update)).messages[0].parts[0].content
    assert (type(image), image.data) == (BinaryImage, b"\x89")


async def test_openai_messages_and_responses_come_back_whole(thread):
    class Chat(BaseModel):
        messages: Annotated[list[ChatCompletionMessageParam], Append]
        completion: ChatCompletion | None = None
        reply: ChatCompletionMessage | None = None

    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    choice = {"index": 0, "finish_reason": "tool_calls", "message": messages[1] | {"reasoning": "It may rain."}}
    completion = ChatCompletion.construct(id="c", object="chat.completion", created=1, model="m", choices=[choice])
    state = await thread.after(
        Chat, {"messages": messages}, {"completion": completion, "reply": completion.choices[0].message}
    )
    assert (state.messages, state.completion) == (messages, completion)
    assert (state.reply.reasoning, state.reply.tool_calls[0].function.name) == ("It may rain.", "weather")


class Provider:
    """Gives each reply in turn, a list as server-sent events, and keeps the body of each request."""

    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    def __call__(self, request):
        self.requests.append(request.content)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, dict):
            return httpx2.Response(200, text=json.dumps(reply), headers={"content-type": "application/json"})
        events = "".join(f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n" for event in reply)
        return httpx2.Response(200, text=events, headers={"content-type": "text/event-stream"})

    def client(self, cls, http=httpx2.Client):
        transport = httpx2.MockTransport(self)
        return cls(api_key="none", base_url="https://llm.invalid", http_client=http(transport=transport))


def completion(finish_reason="stop", part="message", **message):
    choice = {"index": 0, "finish_reason": finish_reason, part: {"role": "assistant", "content": "hello"} | message}
    kind = "chat.completion" if part == "message" else "chat.completion.chunk"
    return {"id": "c1", "object": kind, "created": 1, "model": "m", "choices": [choice]}


async def first_and_replayed(thread, fn):
    """What the function returned, and what its step gives before a pause and after it."""
    seen = []

    def effect():
        seen.append(fn())
        return seen[0]

    async def node(state, ctx):
        seen.append(await ctx.step("ask", effect, returns=fn.__annotations__["return"]))
        await ctx.interrupt()

    compiled = graph("g", AgentChat).node("a", node).edge(START, "a").compile()
    await run(compiled, **thread.options)
    await resume(compiled, True, **thread.options)
    assert len(seen) == 3
    return seen


def assert_alike(original, *others):
    for other in others:
        assert type(other).__name__.partition("[")[0] == type(original).__name__.partition("[")[0]
        assert other == original
        assert other.to_json(warnings=False) == original.to_json(warnings=False)


@pytest.mark.parametrize(
    "reply",
    [
        completion(reasoning_content="two and two", tool_calls=[CALL | {"thought_signature": "c2ln"}]),
        completion("eos"),
        completion(None, role="model", tool_calls=[{"type": "builtin", "function": {"name": "f"}}]),
        completion() | {"created": "1", "usage": {"total_tokens": 1}},
        {"choices": None, "error": {"code": 502}},
    ],
    ids=["extra keys", "unknown literal", "unknown union member", "wrong and missing fields", "an error"],
)
async def test_a_reply_that_openai_built_without_validating_comes_back_as_it_was(thread, reply):
    def ask() -> ChatCompletion:
        return Provider(reply).client(openai.OpenAI).chat.completions.create(model="m", messages=HELLO)

    assert_alike(*await first_and_replayed(thread, ask))


async def test_the_final_reply_of_a_stream_comes_back_as_the_sdks_subclass(thread):
    def ask_openai() -> ChatCompletion:
        chunks = [completion("tool_calls", "delta", tool_calls=[CALL | {"index": 0}])]
        with Provider(chunks).client(openai.OpenAI).chat.completions.stream(model="m", messages=HELLO) as stream:
            return stream.get_final_completion()

    assert_alike(*await first_and_replayed(thread, ask_openai))


async def test_a_streamed_anthropic_reply_is_sent_back_as_it_would_have_been(thread, checkpointer):
    start = {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": {"input_tokens": 1},
    }
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "c2ln"}, {"type": "text", "text": "hello"}]
    events = [{"type": "message_start", "message": start}]
    events += [{"type": "content_block_start", "index": n, "content_block": block} for n, block in enumerate(blocks)]
    provider = Provider([*events, {"type": "message_stop"}])

    def ask(messages=HELLO) -> Message:
        with provider.client(anthropic.Anthropic).messages.stream(model="m", max_tokens=9, messages=messages) as stream:
            return stream.get_final_message()

    original, *stored = await first_and_replayed(thread, ask)
    assert_alike(original, *stored)
    history = [{"role": "assistant", "content": original.content, "cache": True}]
    ask(history)
    chat = create_model("State", x=(Annotated[list[MessageParam], Append], ...))
    ask((await Thread(checkpointer).after(chat, {"x": history})).x)
    assert provider.requests[-1] == provider.requests[-2]


async def test_openai_messages_are_sent_back_byte_for_byte(thread):
    class Chat(BaseModel):
        params: Annotated[list[ChatCompletionMessageParam], Append]
        replies: Annotated[list[ChatCompletionMessage], Append]
        items: Annotated[list[ResponseInputItemParam], Append]

    provider = Provider(completion(reasoning_content="two and two"))
    create = provider.client(openai.OpenAI).chat.completions.create
    replies = [create(model="m", messages=HELLO).choices[0].message]
    call = {"extra_content": {"google": {"thought_signature": "c2ln"}}, **dict(reversed(CALL.items()))}
    params = [{"tool_calls": [call], "reasoning_content": "hm", "role": "assistant"}, {"content": "a", "role": "user"}]
    items = [{"summary": [], "type": "reasoning", "id": "r", "provider_data": {"model": "m"}}, *HELLO]
    state = await thread.after(Chat, {"params": [*params, *replies], "replies": replies, "items": items})
    create(model="m", messages=[*params, *replies, *replies])
    create(model="m", messages=[*state.params, *state.replies])
    assert provider.requests[-1] == provider.requests[-2]
    assert json.dumps(state.items) == json.dumps(items)
    with pytest.raises(InvalidUpdateError, match=r"at \[0\]\.ChatCompletion\w+\.role"):
        await thread.after(Chat, {"params": {"role": "nobody", "content": ""}})


async def test_a_pydantic_ai_history_from_openai_is_sent_back_byte_for_byte(thread):
    class Aliased(BaseModel):
        day: date = Field(serialization_alias="Day")

    def weather() -> list[Any]:
        return [Aliased(day=date(2030, 1, 31)), {1: (date(2030, 1, 31), {2})}]

    provider = Provider(completion("tool_calls", tool_calls=[CALL]), completion())
    client = provider.client(openai.AsyncOpenAI, httpx2.AsyncClient)
    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)), tools=[weather])
    messages = (await agent.run("hi")).all_messages()
    stored = (await thread.after(AgentChat, {"messages": messages})).messages
    assert [ours == theirs for ours, theirs in zip(stored, messages, strict=True)] == [True, True, False, True]
    assert stored[2].parts[0].content[0] == {"Day": "2030-01-31"}
    for history in (messages, stored):
        await agent.run("again", message_history=history)
    assert provider.requests[-1] == provider.requests[-2]


class Delivery(BaseModel):
    day: date


Parsed = ParsedResponse[Delivery]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The SDK's own, as it parses.
async def test_a_parsed_reply_keeps_its_output_even_if_the_rest_would_not_validate(thread):
    part = {"type": "output_text", "text": '{"day": "2030-01-31"}'}
    provider = Provider({"id": "r", "output": [{"type": "message", "content": [part]}, {"type": "brand new"}]})

    def ask() -> Parsed:
        return provider.client(openai.OpenAI).responses.parse(model="m", input="hi", text_format=Delivery)

    original, *stored = await first_and_replayed(thread, ask)
    assert_alike(original, *stored)
    assert [reply.output_parsed for reply in stored] == [Delivery(day=date(2030, 1, 31))] * 2


def test_stored_data_can_name_only_a_class_that_the_declared_type_reaches():
    reply = ChatCompletion.construct(**completion("eos"))
    text, _ = codec_for(ChatCompletion, "it").encode(reply, "it")
    assert "ChatCompletion" in text
    assert codec_for(dict[str, Any], "it").decode(text, "it") == reply.model_dump(warnings=False)


def test_an_sdks_typed_dict_keeps_its_keys_inside_a_model_such_as_a_state_that_is_sent():
    chat = create_model("Chat", messages=(list[ChatCompletionMessageParam], ...))
    messages = [{"tool_calls": [CALL | {"thought_signature": "c2ln"}], "role": "assistant", "reasoning_content": "hm"}]
    for value in ({"messages": messages}, chat.model_construct(messages=messages)):
        assert repr(codec_for(chat, "it").encode(value, "it")[1].messages) == repr(messages)


def test_a_typed_dict_of_litellm_keeps_its_extra_keys():
    class Turn(TypedDict):
        role: str

    Turn.__module__ = "litellm.types.llms.openai"  # an SDK's class is known by its module alone
    turns = [{"thinking_blocks": [{"signature": "c2ln"}], "role": "assistant"}]
    assert repr(codec_for(list[Turn], "it").encode(turns, "it")[1]) == repr(turns)


def test_bytes_beside_an_sdks_typed_dict_are_stored_as_the_first_release_stored_them():
    class Blob(TypedDict):
        data: bytes

    chat = create_model("Chat", messages=(list[ChatCompletionMessageParam], []), blob=(Blob, ...))
    assert codec_for(chat, "it").decode('{"blob":{"data":"text"}}', "it").blob == {"data": b"text"}
