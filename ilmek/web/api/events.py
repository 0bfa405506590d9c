"""A thread's events, live."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Annotated

from fastapi import Header, Query, Request, Response

import ilmek
from ilmek import ThreadInfo
from ilmek.events import Event
from ilmek.web import sse
from ilmek.web.access import Access, Caller
from ilmek.web.api.views import event_view
from ilmek.web.gate import guarded_router
from ilmek.web.paths import ThreadId
from ilmek.web.problems import Problem
from ilmek.web.public import EVENT_TYPES

router = guarded_router("threads")

_FIRST_POLL, _RAREST_POLL = 0.1, 2.0  # seconds
TRUSTED_FOR = 5.0  # seconds after which `authenticate` is asked again, before anything more is sent


@router.get("/api/threads/{id}/events", response_class=Response, responses=sse.DOCUMENTED)
async def stream_events(
    access: Caller,
    request: Request,
    thread_id: ThreadId,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63, description="It wins over `after`.")] = None,
    types: Annotated[list[str] | None, Query(alias="type", description="Only events of these types.")] = None,
) -> Response:
    """The stored events after a cursor, and then the live ones. A graph that does not publish gives `status` only."""
    info, held = await access.thread(thread_id), AsyncExitStack()
    if not set(EVENT_TYPES).issuperset(types or ()):
        raise Problem("invalid", f"`type` takes one of {', '.join(EVENT_TYPES)}.")
    if (graph := access.site.graphs.get(info.graph)) is None or not graph.publish:
        return sse.EventStream(_while_signed_in(access, request, _status_frames(access, info)), held)
    cursor = after if last_event_id is None else last_event_id
    try:
        events = await held.enter_async_context(access.checkpointer.subscribe(thread_id, *types or (), after=cursor))
    except ilmek.LimitError:
        raise Problem("cursor") from None
    return sse.EventStream(_while_signed_in(access, request, _event_frames(access, events, info.graph)), held)


async def _while_signed_in(access: Access, request: Request, frames: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A stream may outlive a session, or a right. Its client then reconnects, as whoever it is now."""
    checked_at = time.monotonic()
    async for frame in frames:
        if time.monotonic() - checked_at >= TRUSTED_FOR:
            try:
                if await access.site.actor_of(request) != access.actor:
                    return
            except Exception:  # the next request meets it too, and is answered for it
                return
            checked_at = time.monotonic()
        yield frame


async def _event_frames(access: Access, events: AsyncIterator[Event], graph: str) -> AsyncIterator[bytes]:
    with suppress(ilmek.IlmekError):  # the client reconnects, and is then told why
        async for event in events:
            if (view := event_view(access, event, graph)) is not None:
                yield sse.frame(view, event.cursor)


async def _status_frames(access: Access, first: ThreadInfo) -> AsyncIterator[bytes]:
    info: ThreadInfo | None = first
    sent, gap = None, _FIRST_POLL
    with suppress(ilmek.IlmekError):
        while info is not None and info.created_at == first.created_at:  # else it was deleted
            if sent != (info.status, info.updated_at):
                sent, gap = (info.status, info.updated_at), _FIRST_POLL
                yield sse.frame({"type": "status", "thread_id": info.thread_id, "status": info.status})
            await asyncio.sleep(gap)
            gap = min(gap * 2, _RAREST_POLL)
            info = await access.checkpointer.describe(first.thread_id)
