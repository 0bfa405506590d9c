"""The AG-UI protocol, version 1.0."""

import uuid
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from ilmek import Pending
from ilmek.web import sse
from ilmek.web.access import Caller
from ilmek.web.api.bodies import REPEATABLE, Items
from ilmek.web.chat.protocol import Chunks, Ending, Protocol
from ilmek.web.chat.replies import Reply
from ilmek.web.chat.turns import Conversation, Standing, ToolUse, tool_use_of, under_way, verdict
from ilmek.web.encoding import encode
from ilmek.web.gate import guarded_router
from ilmek.web.paths import Segment

router = guarded_router("chat")


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class AgUiToolCall(_Part):
    id: str


class AgUiMessage(_Part):
    role: str
    content: Any = None
    tool_calls: Items[AgUiToolCall] | None = None
    tool_call_id: str | None = None


class AgUiResume(_Part):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class AgUiInput(_Part):
    """The protocol's RunAgentInput. Its state, tools and context are ignored, as are all but the newest message."""

    thread_id: str
    run_id: str
    messages: Items[AgUiMessage]
    resume: Items[AgUiResume] | None = None


@router.post("/ag-ui/{graph}", response_class=Response, responses=sse.DOCUMENTED, openapi_extra=REPEATABLE)
async def run_ag_ui(access: Caller, graph: Segment, body: AgUiInput) -> Response:
    """Send a message or resume from pauses, and stream the reply. With neither, follow the reply under way."""
    conversation, protocol = Conversation(access, graph, body.thread_id), AgUi(body)
    said = [message for message in body.messages if message.role in ("user", "assistant", "tool")]
    if not body.resume and said and said[-1].role == "user":
        return await Reply(conversation, protocol).response(await conversation.say(_text_of(said[-1].content)))
    standing = await _resume(conversation, body.resume or [])
    return await Reply(conversation, protocol, _open_calls(said)).response(standing)


async def _resume(conversation: Conversation, entries: list[AgUiResume]) -> Standing:
    """Cancelling a tool's approval refuses the call. No answer means that to another pause, so the thread stops."""
    thread, answers, stops = await conversation.read(), {}, False
    open_tokens = {pause.token for pause in thread.pending}
    for entry in entries:
        pause = await conversation.pause(entry.interrupt_id)
        if entry.status == "resolved":
            answers[pause] = _answer_of(pause, entry.payload)
        elif pause.token in open_tokens and tool_use_of(pause):
            answers[pause] = False
        elif pause.token in open_tokens:
            stops = True
    standing = await conversation.answer(thread, answers)
    if stops:
        await conversation.stop()
        return under_way(await conversation.read())
    return standing


def _answer_of(pause: Pending, payload: Any) -> object:
    """AG-UI's front ends commonly spell a tool's approval in their own way."""
    match payload:
        case {"approved": bool(approved), **rest} if tool_use_of(pause) and rest.keys() <= {"reason", "editedArgs"}:
            return verdict(pause, approved, rest.get("reason"), rest.get("editedArgs"))
    return payload


def _text_of(content: object) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") for part in content if isinstance(part, dict) and part.get("type") == "text")
    return "\n".join(text for text in texts if isinstance(text, str))


def _open_calls(messages: list[AgUiMessage]) -> set[str]:
    calls: set[str] = set()
    for message in messages:
        if message.role == "user":
            calls.clear()
        calls.update(call.id for call in message.tool_calls or ())
        calls.discard(message.tool_call_id or "")
    return calls


class AgUi(Protocol):
    def __init__(self, body: AgUiInput) -> None:
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}

    def opening(self) -> Chunks:
        yield {"type": "RUN_STARTED", **self._ids}

    def text_start(self, id: str) -> Chunks:
        yield {"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}

    def text(self, id: str, text: str) -> Chunks:
        yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": text}

    def text_end(self, id: str) -> Chunks:
        yield {"type": "TEXT_MESSAGE_END", "messageId": id}

    def tool_call(self, use: ToolUse) -> Chunks:
        call = {"toolCallId": use.call_id}
        yield {"type": "TOOL_CALL_START", **call, "toolCallName": use.tool}
        yield {"type": "TOOL_CALL_ARGS", **call, "delta": encode(use.args).decode()}
        yield {"type": "TOOL_CALL_END", **call}

    def tool_result(self, call_id: str, result: object) -> Chunks:
        content = result if isinstance(result, str) else encode(result).decode()
        yield {"type": "TOOL_CALL_RESULT", "messageId": str(uuid.uuid4()), "toolCallId": call_id, "content": content}

    def notice(self, name: str, payload: object) -> Chunks:
        yield {"type": "CUSTOM", "name": name, "value": payload}

    def end(self, ending: Ending) -> Chunks:
        if ending.error is not None:
            yield {"type": "RUN_ERROR", "message": ending.error}
            return
        if ending.output:
            yield {"type": "STATE_SNAPSHOT", "snapshot": ending.output}
        finished = {"type": "RUN_FINISHED", **self._ids}
        if ending.pauses:
            yield {**finished, "outcome": {"type": "interrupt", "interrupts": [*map(_interrupt, ending.pauses)]}}
        elif ending.status == "cancelled":
            yield {**finished, "outcome": {"type": "cancelled"}}
        else:
            yield {**finished, "outcome": {"type": "success"}, "result": {"status": ending.status}}


def _interrupt(pause: Pending) -> dict[str, Any]:
    use = tool_use_of(pause)
    fields = {
        "id": pause.token,
        "reason": "tool_call" if use else "input_required",
        "message": pause.payload if isinstance(pause.payload, str) else None,
        "toolCallId": use.call_id if use else None,
        "responseSchema": pause.answer_schema,
        "expiresAt": pause.deadline,
        "metadata": {"payload": pause.payload, "rejected": pause.rejected},
    }
    return {name: value for name, value in fields.items() if value is not None}  # the client refuses a null
