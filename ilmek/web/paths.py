"""Any text as one segment of a path. A server decodes `%2F` before routing, and that would split it in two."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Path, Query
from pydantic import AfterValidator
from starlette.types import ASGIApp, Receive, Scope, Send

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\n": "%0A"})

Segment = Annotated[str, Path(), AfterValidator(unquote)]


async def _thread_id(
    id: Segment,
    instead: Annotated[str | None, Query(alias="id", description="The thread's id, in place of the path's.")] = None,
) -> str:
    """Clients fold the segments `.` and `..` away, and some proxies decode a slash, so a query can name it too."""
    return id if instead is None else instead


ThreadId = Annotated[str, Depends(_thread_id)]


class WholeSegments:
    """Middleware that leaves the path's segments as the client divided them. `Segment` undoes its escapes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path, root = scope["path"], scope.get("root_path", "")
            prefix = root if path.startswith(f"{root}/") else ""
            segments = _segments(path.removeprefix(prefix), scope.get("raw_path") or b"")
            scope["path"] = prefix + "".join(f"/{each.translate(_ESCAPES)}" for each in segments)
        await self._app(scope, receive, send)


def _segments(route: str, raw_path: bytes) -> list[str]:
    """The last segments of the raw path, as many as make up the route."""
    segments, length = [], 0
    for raw in reversed(raw_path.partition(b"?")[0].split(b"/")):
        if length >= len(route):
            break
        segments.append(unquote(raw))
        length += 1 + len(segments[-1])
    segments.reverse()
    return segments if "/".join(["", *segments]) == route else route.split("/")[1:]
