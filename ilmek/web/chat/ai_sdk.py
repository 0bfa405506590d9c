"""The UI message stream of the Vercel AI SDK."""

from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field, StrictBool

from ilmek.web import sse
from ilmek.web.access import Caller
from ilmek.web.api.bodies import REPEATABLE, Items
from ilmek.web.chat.protocol import Chunks, Ending, Protocol
from ilmek.web.chat.replies import Reply
from ilmek.web.chat.turns import Conversation, ToolUse, tool_use_of, under_way, verdict
from ilmek.web.gate import guarded_router
from ilmek.web.paths import Segment, ThreadId

router = guarded_router("chat")


class ChatApproval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class ChatPart(BaseModel):
    type: str
    text: str | None = None
    state: str | None = None
    tool_call_id: str | None = Field(default=None, alias="toolCallId")
    approval: ChatApproval | None = None


class ChatMessage(BaseModel):
    role: str
    parts: Items[ChatPart] = []


class ChatRequest(BaseModel):
    """Only the newest message is read. `answers` are for `data-pause` parts, by their tokens."""

    id: str
    messages: Items[ChatMessage] = []
    answers: dict[str, Any] = {}


@router.post("/chat/{graph}", response_class=Response, responses=sse.DOCUMENTED, openapi_extra=REPEATABLE)
async def send_chat(access: Caller, graph: Segment, body: ChatRequest) -> Response:
    """Send a message, approvals or answers, and stream the reply. With none, follow the reply under way."""
    conversation = Conversation(access, graph, body.id)
    newest = next((each for each in reversed(body.messages) if each.role in ("user", "assistant")), None)
    if newest is not None and newest.role == "user" and not body.answers:
        text = "\n".join(part.text for part in newest.parts if part.type == "text" and part.text)
        return await Reply(conversation, AiSdk()).response(await conversation.say(text))
    thread, parts = await conversation.read(), newest.parts if newest else []
    responses = [part.approval for part in parts if part.state == "approval-responded" and part.approval]
    # A client sends a response again until it gets that call's result.
    open_tokens = {pause.token for pause in thread.pending}
    fresh = [each for each in responses if each.id in open_tokens]
    answers = {await conversation.pause(token): answer for token, answer in body.answers.items()}
    denied = []
    for response in fresh if fresh or answers else responses:
        pause = await conversation.pause(response.id)
        answers[pause] = verdict(pause, bool(response.approved), response.reason)
        if not response.approved and (use := tool_use_of(pause)):
            denied.append(use.call_id)
    standing = await conversation.answer(thread, answers)
    shown = [part.tool_call_id for part in parts if part.tool_call_id and not (part.state or "").startswith("output")]
    protocol = AiSdk(continues=newest is not None and newest.role == "assistant", denied=denied)
    return await Reply(conversation, protocol, shown).response(standing)


@router.get(
    "/chat/{graph}/{id}/stream",
    response_class=Response,
    responses={**sse.DOCUMENTED, 204: {"description": "No reply is under way"}},
)
async def rejoin_chat(access: Caller, graph: Segment, thread_id: ThreadId) -> Response:
    """The reply under way, from its beginning."""
    conversation = Conversation(access, graph, thread_id)
    reply = Reply(conversation, AiSdk())
    # A client asks this for a new chat too, so an unknown thread is no error.
    if await access.checkpointer.describe(thread_id) is not None:
        thread = await conversation.read()
        if await reply.goes_on(thread.status):
            return await reply.response(under_way(thread), from_start=True)
    return Response(status_code=204)


class AiSdk(Protocol):
    headers = {"x-vercel-ai-ui-message-stream": "v1"}
    trailer = b"data: [DONE]\n\n"

    def __init__(self, *, continues: bool = False, denied: list[str] | None = None) -> None:
        self._continues = continues  # the client's last message, which keeps its id
        self._denied = denied or []

    def begin(self, reply_id: str) -> Chunks:
        yield {"type": "start"} if self._continues else {"type": "start", "messageId": reply_id}
        for call_id in self._denied:
            yield {"type": "tool-output-denied", "toolCallId": call_id}
        yield {"type": "start-step"}  # or the client would send the approvals of the last step again

    def text_start(self, id: str) -> Chunks:
        yield {"type": "text-start", "id": id}

    def text(self, id: str, text: str) -> Chunks:
        yield {"type": "text-delta", "id": id, "delta": text}

    def text_end(self, id: str) -> Chunks:
        yield {"type": "text-end", "id": id}

    def tool_call(self, use: ToolUse) -> Chunks:
        # `providerExecuted` keeps the client from trying to run the tool itself.
        call = {"toolCallId": use.call_id, "toolName": use.tool, "input": use.args, "providerExecuted": True}
        yield {"type": "tool-input-available", **call}

    def tool_result(self, call_id: str, result: object) -> Chunks:
        if call_id in self._denied:
            self._denied.remove(call_id)
        else:
            yield {"type": "tool-output-available", "toolCallId": call_id, "output": result}

    def notice(self, name: str, payload: object) -> Chunks:
        yield {"type": f"data-{name}", "data": payload}

    def end(self, ending: Ending) -> Chunks:
        for pause in ending.pauses:
            if use := tool_use_of(pause):
                yield {"type": "tool-approval-request", "approvalId": pause.token, "toolCallId": use.call_id}
            else:
                yield {"type": "data-pause", "id": pause.token, "data": dict(pause)}
        if ending.output:
            yield {"type": "data-state", "data": ending.output, "transient": True}
        yield {"type": "finish-step"}
        if ending.error is not None:
            yield {"type": "error", "errorText": ending.error}
        elif ending.status == "cancelled":
            yield {"type": "abort"}
        usual = "tool-calls" if any(map(tool_use_of, ending.pauses)) else "other"
        reason = "error" if ending.error else "stop" if ending.status == "done" else usual
        yield {"type": "finish", "finishReason": reason, "messageMetadata": {"status": ending.status}}
