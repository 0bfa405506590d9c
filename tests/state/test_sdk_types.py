from typing import Annotated

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionMessage, ChatCompletionMessageParam
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, BinaryImage, ImageUrl
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models.test import TestModel

from ilmek import Append, Lossy, SerializationError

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


async def test_an_image_that_pydantic_ai_narrows_on_load_needs_lossy(thread):
    class Relaxed(BaseModel):
        messages: Annotated[list[ModelMessage], Append, Lossy]

    update = {"messages": ModelRequest(parts=[UserPromptPart([BinaryContent(b"\x89", media_type="image/png")])])}
    with pytest.raises(SerializationError, match="BinaryContent would come back as BinaryImage"):
        await thread.after(AgentChat, update)
    assert (await thread.after(Relaxed, update)).messages[0].parts[0].content[0].data == b"\x89"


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
