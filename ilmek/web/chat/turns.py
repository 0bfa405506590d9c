"""What a chat's request asks for: a new message, answers, or only the reply under way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ilmek
from ilmek import Pending, Result, Thread
from ilmek.web.access import Access, no_thread
from ilmek.web.api.submitting import find_asked, no_pause, submit_answers, submit_input
from ilmek.web.problems import Problem
from ilmek.web.public import Public

_LONGEST_WIND_DOWN = 30.0  # seconds

Standing = Result[Any] | Thread[Any]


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

    async def find(self) -> Thread[Any] | None:
        """`None` if there is no such thread, or it is another's."""
        info = await self.access.checkpointer.describe(self.thread_id)
        if info is None or not self.access.may_read(info):
            return None
        return await ilmek.get_thread(self.graph, **self.access.on(self.thread_id))

    async def read(self) -> Thread[Any]:
        if (thread := await self.find()) is None:
            raise no_thread()
        return thread

    async def say(self, text: str) -> Standing:
        """A message replaces a reply that is under way, has failed or waits for this actor, and no other work."""
        if not text.strip():
            raise Problem("invalid", "The newest message has no text.")
        try:
            return await self._submit(text)
        except Problem as problem:
            if problem.reason != "busy":
                raise
        thread = await self.read()
        if thread.status == "sleeping" or not all(map(self.access.may_answer, thread.pending)):
            raise Problem("busy", "This conversation is waiting for someone else. Wait for that, or stop it.")
        await self.stop()
        try:
            await ilmek.wait_thread(self.graph, timeout=_LONGEST_WIND_DOWN, **self.access.on(self.thread_id))
        except TimeoutError:
            raise Problem("busy", "The last reply is still ending. Send the message again shortly.") from None
        return await self._submit(text)

    async def stop(self) -> None:
        """The thread has been through `read`."""
        await self.access.checkpointer.stop(self.thread_id, by=self.access.actor)

    async def pause(self, token: str) -> Pending:
        """One of this thread's, open or closed."""
        pause, _ = await find_asked(self.access, token)
        if pause.thread_id != self.thread_id:
            raise no_pause()
        return pause

    async def answer(self, answers: Mapping[str, object]) -> Standing:
        """Each token has been through `pause`."""
        return await submit_answers(self.access, await self.access.thread(self.thread_id), answers)

    async def _submit(self, text: str) -> Standing:
        result = await submit_input(self.access, self.graph, self.thread_id, self._message(text))
        # Only a repeated request finds it running, and that one needs the reply from its start.
        return await self.read() if result.status == "running" else result
