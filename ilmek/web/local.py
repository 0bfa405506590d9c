"""What `ilmek serve` adds to the app: one operator's token, and a guard for a server that any web page can address."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from ilmek import Actor
from ilmek.web.gate import OpenRoute, is_from_another_origin
from ilmek.web.problems import Problem

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class SignIn(BaseModel):
    token: str


class TokenSession:
    """The cookie is derived from the token, so it outlives a restart with the same token and does not give it away."""

    def __init__(self, token: str, operator: str) -> None:
        self._token = _digest(token)
        self._cookie = hmac.new(self._token, b"ilmek session", "sha256").hexdigest()
        self._operator = Actor(operator, operator=True)

    async def authenticate(self, request: Request) -> Actor:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            self._check(given.strip(), self._token)
        else:
            self._check(request.cookies.get(_cookie_name(request), ""), _digest(self._cookie))
            request.state.ilmek_session = True
        return self._operator

    def add_routes(self, app: FastAPI) -> None:
        router = APIRouter(route_class=OpenRoute, tags=["session"], strict_content_type=False)

        @router.post("/api/session", status_code=204)
        async def sign_in(body: SignIn, request: Request) -> Response:
            """Exchange the token for a cookie."""
            self._check(body.token.strip(), self._token)
            response, is_secure = Response(status_code=204), request.scope["scheme"] == "https"
            response.set_cookie(_cookie_name(request), self._cookie, httponly=True, samesite="strict", secure=is_secure)
            return response

        @router.delete("/api/session", status_code=204)
        async def sign_out(request: Request) -> Response:
            """Remove the cookie."""
            response = Response(status_code=204)
            response.delete_cookie(_cookie_name(request), httponly=True, samesite="strict")
            return response

        app.include_router(router)

    def _check(self, given: str, wanted: bytes) -> None:
        if not hmac.compare_digest(_digest(given), wanted):
            raise Problem("token")


def _digest(text: str) -> bytes:
    """Digests are compared, so that the time tells nothing of the length either."""
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, so two servers would sign each other out."""
    return f"ilmek_{(request.scope.get('server') or ('', ''))[1]}"


class OwnPagesOnly:
    """Middleware. A page elsewhere can point a name of its own at the loopback address, or send a form to it."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str] = ()) -> None:
        self._app = app
        self._hosts = {*_LOOPBACK, *map(_without_port, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else Problem("forbidden", refusal).response())(scope, receive, send)

    def _refusal(self, request: Request) -> str | None:
        if _without_port(request.headers.get("host", "")) not in self._hosts:
            return "This server does not answer to that Host. If the name is yours, pass it as --allow-host."
        is_link = request.method == "GET" and request.scope["path"] == "/"
        if is_from_another_origin(request) and not is_link:
            return "A page on another origin may not use this server."
        return None


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())
