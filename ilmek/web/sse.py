"""Server-sent events."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from typing import Any

from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from ilmek.web.encoding import encode

DOCUMENTED: dict[int | str, dict[str, Any]] = {
    200: {"description": "Server-sent events", "content": {"text/event-stream": {"schema": {"type": "string"}}}}
}


def frame(value: object, cursor: int | None = None) -> bytes:
    return (b"" if cursor is None else b"id: %d\n" % cursor) + b"data: " + encode(value) + b"\n\n"


class EventStream(EventSourceResponse):
    """Ends when its reader leaves or uvicorn shuts down, and then closes `held`."""

    def __init__(
        self, frames: AsyncIterator[bytes], held: AsyncExitStack, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(frames, headers=headers, sep="\n")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)
