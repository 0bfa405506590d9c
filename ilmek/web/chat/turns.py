"""What a chat's request asks for: a new message, answers, or only the reply under way."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ilmek
from ilmek import Pending, Thread
from ilmek.web.access import Access, no_thread
from ilmek.web.api.submitting import answers_id, find_asked, no_pause, submit_answers, submit_input
from ilmek.web.problems import Problem
from ilmek.web.public import Public


class Standing(NamedTuple):
    """Where a reply begins: after `cursor`, and with `request_id` at the first run that works for that request."""

    status: str
    cursor: int
    request_id: str | None = None


def under_way(thread: Thread[Any]) -> Standing:
    return Standing(thread.status, thread.start_cursor)


class ToolUse(NamedTuple):
    call_id: str
    tool: str
    args: Any


def tool_use_of(pause: Pending) -> ToolUse | None:
    """The call that a pause asks about, if it has the payload of a tool's approval."""
    match pause.payload:
        case {"call_id": str(call_id), "tool": str(tool), "args": args}:
            return ToolUse(call_id, tool, args)
    return None


def verdict(pause: Pending, approved: bool, reason: object = None, args: object = None) -> object:
    """The answer to a tool's approval. A hand-written agent may take a bare `bool` only, and then gets no reason."""
    takes_more = pause.answer_schema is None or pause.answer_schema.get("type") != "boolean"
    more = {"reason": reason} if reason and takes_more else {}
    if args is not None:
        return {"approve": approved, "args": args, **more}
    return {"approve": approved, **more} if more else approved


class Conversation:
    """One actor on one thread of a graph that takes chat messages."""

    def __init__(self, access: Access, graph: str, thread_id: str) -> None:
        self.graph = access.graph(graph)
        public = access.site.public.get(graph)
        if public is None or public.message is None:
            raise Problem("unknown", "This graph takes no chat messages. Serve it as Public(graph, message=...).")
        self.access = access
        self.public: Public = public
        self.thread_id = thread_id
        self._message = public.message

    async def read(self) -> Thread[Any]:
        await self.access.thread(self.thread_id)
        if (thread := await ilmek.get_thread(self.graph, **self.access.on(self.thread_id))) is None:
            raise no_thread()
        return thread

    async def say(self, text: str) -> Standing:
        """A message replaces a reply that is under way, has failed or waits for this actor, and no other work."""
        if not text.strip():
            raise Problem("invalid", "The newest message has no text.")
        # Each message has a key, by which its reply is told from the one before.
        access = replace(self.access, idempotency_key=self.access.idempotency_key or str(uuid.uuid4()))
        request_id = access.request_id("run")
        try:
            input = self._message(text)
        except ValueError as error:  # as from a model that it builds, whose field has a limit
            raise Problem("invalid", str(error) if access.actor.operator else "This message is not accepted.") from None
        try:
            result = await submit_input(access, self.graph, self.thread_id, input)
        except Problem as problem:
            if problem.reason != "busy":
                raise
            thread = await self.read()
            if thread.status == "sleeping" or not all(map(access.may_answer, thread.pending)):
                raise Problem("busy", "This conversation is waiting for someone else. Wait, or stop it.") from None
            result = await submit_input(access, self.graph, self.thread_id, input, if_busy="stop")
            return Standing(result.status, thread.cursor, request_id)
        # Only a repeated request finds it otherwise than queued, and its reply may be anywhere in the past.
        return Standing(result.status, result.cursor if result.status == "queued" else 0, request_id)

    async def stop(self) -> None:
        """The thread has been through `read`."""
        await self.access.checkpointer.stop(self.thread_id, by=self.access.actor)

    async def pause(self, token: str) -> Pending:
        """One of this thread's, open or closed."""
        pause, _ = await find_asked(self.access, token)
        if pause.thread_id != self.thread_id:
            raise no_pause()
        return pause

    async def answer(self, thread: Thread[Any], answers: Mapping[Pending, object]) -> Standing:
        """Each pause has been through `pause`. With none, it gives the reply under way."""
        if not answers:
            return under_way(thread)
        result = await submit_answers(self.access, await self.access.thread(self.thread_id), answers)
        if {each.token for each in answers}.isdisjoint(each.token for each in thread.pending):  # so it is a repeat
            return Standing(result.status, 0, answers_id(self.access, answers))
        return Standing(result.status, result.cursor)
