"""What every request to the API passes through: who sends it and from where, its body's limits, and its errors."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ilmek import Actor, Checkpointer, StorageError
from ilmek.web.access import Access, Site
from ilmek.web.numbers import read_json
from ilmek.web.problems import Problem, problem_of

_LARGEST_BODY = 2**20
_SLOW_REQUEST, _SLOWEST_PROBE = 0.5, 2.5  # seconds


class LimitedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            declared = self.headers.get("content-length", "")
            if declared.isdecimal() and float(declared) > _LARGEST_BODY:
                raise Problem("too_large")
            body = bytearray()
            async for chunk in self.stream():
                body += chunk
                if len(body) > _LARGEST_BODY:
                    raise Problem("too_large")
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                self._json = read_json(await self.body())
            except ValueError as error:
                if "recursion limit" in str(error):
                    raise Problem("limit", "The body is nested past the limit of 100 levels.") from None
                raise Problem("malformed", f"The body is not JSON: {error}.") from None
        return self._json


class OpenRoute(APIRoute):
    """Needs no actor."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(given: Request) -> Response:
            request, actor = LimitedRequest(given.scope, given.receive), None
            site: Site = request.app.state.site
            try:
                actor = await self.identify(site, request)
                if request.method != "GET":
                    await _check_write(request)
                async with _while_database_answers(site.checkpointer):
                    return await handle(request)
            except HTTPException:
                raise
            except ClientDisconnect:
                return Problem("malformed").response()
            except Exception as error:
                return problem_of(error, for_operator=actor is not None and actor.operator).response()

        return guarded

    async def identify(self, site: Site, request: Request) -> Actor | None:
        return None


class GuardedRoute(OpenRoute):
    """The actor is known before any of the body is read."""

    async def identify(self, site: Site, request: Request) -> Actor:
        actor = await site.actor_of(request)
        request.state.ilmek_access = Access(site, actor, request.headers.get("idempotency-key") or None)
        return actor


def guarded_router(tag: str) -> APIRouter:
    return APIRouter(route_class=GuardedRoute, tags=[tag], strict_content_type=False)


def is_from_another_origin(request: Request) -> bool:
    """Only browsers say. Their own word comes first, since a proxy may have changed `Host`."""
    if (relation := request.headers.get("sec-fetch-site")) is not None:
        return relation not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower()


async def _check_write(request: Request) -> None:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # A browser lets another origin send JSON or a bearer token only if the application's CORS rules allow it.
    is_bearer = request.headers.get("authorization", "").lower().startswith("bearer ")
    if media_type != "application/json" and not is_bearer and is_from_another_origin(request):
        raise Problem("forbidden", "A page on another origin must send Content-Type: application/json.")
    if await request.body():
        if media_type not in ("application/json", ""):
            raise Problem("media_type")
        await request.json()


@asynccontextmanager
async def _while_database_answers(checkpointer: Checkpointer) -> AsyncIterator[None]:
    """A checkpointer retries for a whole lease. A request may be slow too, but not because the database is away."""

    async def watch() -> None:
        try:
            while True:
                await asyncio.sleep(_SLOW_REQUEST)
                async with asyncio.timeout(_SLOWEST_PROBE):
                    await checkpointer.describe("probe")
        except (TimeoutError, StorageError):
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise Problem("unavailable") from None
