"""Following one reply through as many runs as it takes, in whatever processes, and telling a protocol its parts."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from typing import Any

from ilmek import Pending
from ilmek.events import Event
from ilmek.web import sse
from ilmek.web.chat.protocol import Chunks, Ending, Protocol
from ilmek.web.chat.texts import Texts
from ilmek.web.chat.turns import Conversation, Standing, ToolUse, tool_use_of
from ilmek.web.encoding import state_as_json
from ilmek.web.problems import logger, problem_of

UNDER_WAY = ("queued", "running", "stalled")
_FAILED = ("error", "aborted")
_WAITING = {"interrupted": "This is waiting for someone else to answer.", "sleeping": "This will go on later."}
_FOR_OPERATORS = (
    'a chat on graph "%s" waits for an operator, since its pause has no assignees; to ask the person in the chat, pass '
    "assignees=[ctx.started_by] to ctx.interrupt or run_agent"
)
_SHORT_SLEEP = timedelta(minutes=1)  # a reply stays open through a timer that is due within this
_FIRST_LOOK, _RAREST_LOOK = 0.1, 2.0  # seconds without an event, after which the thread itself is read


class Reply:
    """`shown` has the ids of the tool calls that the client already has, and awaits the results of."""

    def __init__(self, conversation: Conversation, protocol: Protocol, shown: Collection[str] = ()) -> None:
        self._conversation = conversation
        self._protocol = protocol
        self._limits = conversation.access.limits(conversation.graph.name)
        self._shown = set(shown)
        self._calls: dict[str, ToolUse] = {}
        self._texts = Texts(protocol)
        self._pauses: list[Pending] = []
        self._has_begun = False

    async def response(self, standing: Standing, *, from_start: bool = False) -> sse.EventStream:
        """The work under way; with `from_start`, also the runs before it that paused, which are of the same reply."""
        conversation, held, events = self._conversation, AsyncExitStack(), None
        if conversation.graph.publish and (standing.request_id or await self.goes_on(standing.status)):
            after = 0 if from_start else standing.cursor
            subscription = conversation.access.checkpointer.subscribe(conversation.thread_id, after=after)
            events = await held.enter_async_context(subscription)
        return sse.EventStream(self._frames(events, standing), held, self._protocol.headers)

    async def goes_on(self, status: str) -> bool:
        if status != "sleeping":
            return status in UNDER_WAY
        info = await self._conversation.access.thread(self._conversation.thread_id)
        return info.status != "sleeping" or (info.due_at is not None and info.due_at - datetime.now(UTC) < _SHORT_SLEEP)

    async def _frames(self, events: AsyncIterator[Event] | None, standing: Standing) -> AsyncIterator[bytes]:
        for chunk in self._protocol.opening():
            yield sse.frame(chunk)
        try:
            status = None
            async for event in self._events(events, standing):
                status = event.status if event.type == "run_end" else None
                if chunks := list(self._tell(event)):
                    yield b"".join(map(sse.frame, chunks))
            ending = await self._ending(status)
        except Exception as error:
            ending = Ending("error", [], {}, problem_of(error, for_operator=self._limits is None).detail)
        yield b"".join(map(sse.frame, self._end(ending))) + self._protocol.trailer

    async def _events(self, events: AsyncIterator[Event] | None, standing: Standing) -> AsyncIterator[Event]:
        """Up to the reply's end. Those up to the cursor are held back until it is known which reply they are of."""
        earlier: list[Event] = []
        awaited = standing.request_id
        gap, is_over = _FIRST_LOOK, False
        while True:
            if (event := await _next_event(events, gap)) is None:
                # A thread that is cancelled between runs gives no event. Others commit theirs with their status.
                if is_over:
                    return
                info = await self._conversation.access.thread(self._conversation.thread_id)
                is_over = not await self.goes_on(info.status)
                if is_over and events is None:
                    return
                gap = _RAREST_LOOK if is_over else min(gap * 2, _RAREST_LOOK)
            elif awaited and not (event.type == "run_start" and event.request_id == awaited):
                continue
            elif event.cursor <= standing.cursor:
                earlier.append(event)
                if event.type == "run_end" and event.status not in _WAITING:
                    earlier.clear()
            else:
                awaited = None
                for each in (*earlier, event):
                    yield each
                earlier.clear()
                if event.type == "run_end" and not await self.goes_on(event.status):
                    return

    def _tell(self, event: Event) -> Iterator[dict[str, Any]]:
        protocol = self._protocol
        yield from self._begin(event.run_id)
        if event.type == "token" and self._may_see("token") and event.text and not event.replayed:
            yield from self._texts.add(event)
        elif event.type == "custom" and self._may_see("custom") and not event.replayed:
            yield from protocol.notice("custom", event.payload)
        elif event.type == "tool_call" and self._may_see("tool_call"):
            self._calls[event.call_id] = ToolUse(event.call_id, event.tool, event.args)
            if not event.replayed:
                yield from self._texts.end_resting(event.ns, event.task)
                yield from self._texts.end(event.ns, event.task, None)
                yield from self._show(self._calls[event.call_id])
        elif event.type == "tool_result" and not event.replayed:
            if use := self._calls.pop(event.call_id, None):
                yield from self._show(use)
            if event.call_id in self._shown:  # its reader must learn that it is over, if not how
                self._shown.remove(event.call_id)
                yield from protocol.tool_result(event.call_id, event.result if self._may_see("tool_result") else None)
        elif event.type == "step_start":
            yield from self._texts.begin_step(event.ns, event.task, event.key)
        elif event.type == "step_end":
            self._texts.end_step(event.ns, event.task, event.key)
        elif event.type == "node_end":
            yield from self._texts.end(event.ns, event.task)
        elif event.type == "node_retry" or event.type == "node_start":
            yield from self._texts.end(event.ns, event.task, None)
        elif event.type == "interrupt":
            self._pauses = event.pending
        elif event.type == "run_start":
            self._pauses = []

    async def _ending(self, status: str | None) -> Ending:
        """`status` is that of the run that ended the reply. The thread may have gone on since."""
        conversation, thread = self._conversation, await self._conversation.read()
        if status is None or status in UNDER_WAY:
            status, self._pauses = thread.status, thread.pending
        error = None
        if status in _FAILED:
            error = thread.error if self._limits is None and thread.error else "The reply failed."
        access = conversation.access
        pauses = [access.shown(pause) for pause in self._pauses if access.may_answer(pause) and not error]
        if self._limits is not None and any(not pause.assignees for pause in self._pauses):
            logger.warning(_FOR_OPERATORS, conversation.graph.name)
        return Ending(status, pauses, state_as_json(thread.state, conversation.public.output), error)

    def _end(self, ending: Ending) -> Iterator[dict[str, Any]]:
        yield from self._begin(str(uuid.uuid4()))
        yield from self._texts.end()
        for use in filter(None, map(tool_use_of, ending.pauses)):
            yield from self._show(use)
        for call_id in sorted(self._shown) if ending.status == "done" else ():  # no event has told of their results
            yield from self._protocol.tool_result(call_id, None)
        if ending.status in _WAITING and not ending.pauses:
            yield from self._protocol.notice("waiting", {"status": ending.status, "message": _WAITING[ending.status]})
        yield from self._protocol.end(ending)

    def _begin(self, reply_id: str) -> Chunks:
        if not self._has_begun:
            self._has_begun = True
            yield from self._protocol.begin(reply_id)

    def _show(self, use: ToolUse) -> Chunks:
        if use.call_id not in self._shown:
            self._shown.add(use.call_id)
            yield from self._protocol.tool_call(use)

    def _may_see(self, type: str) -> bool:
        return self._limits is None or type in self._limits.events


async def _next_event(events: AsyncIterator[Event] | None, seconds: float) -> Event | None:
    if events is None:
        await asyncio.sleep(seconds)
        return None
    try:
        async with asyncio.timeout(seconds):
            return await anext(events)
    except TimeoutError:
        return None
