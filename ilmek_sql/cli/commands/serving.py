"""`serve`, which runs the HTTP API and the console."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import webbrowser
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote

import click

from ilmek_sql.cli.application import find
from ilmek_sql.cli.command import Invocation, command
from ilmek_sql.cli.failures import Failure

_TOKEN_VARIABLE = "ILMEK_TOKEN"
_REQUESTS_GRACE = 5  # seconds


@command(app=True, deps=True, log_level=logging.INFO)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="0 takes any that is free.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="Another name that the server answers to.")
@click.option("--auth", metavar="MODULE:NAME", help="A function from a request to an Actor, in place of the token.")
@click.option("--by", "operator", default="operator", metavar="ID", help="Who the token's holder is.")
@click.option("--worker/--no-worker", default=True, help="Also run the threads that are due.")
@click.option("--open", "opens", is_flag=True, help="Open the console in a browser.")
async def serve(
    invocation: Invocation,
    port: int,
    host: str,
    names: tuple[str, ...],
    auth: str | None,
    operator: str,
    worker: bool,
    opens: bool,
) -> None:
    """Serve the HTTP API and the console.

    Without --auth it is for one operator, whose token it prints, or reads from $ILMEK_TOKEN.
    """
    if not all(map(find_spec, ("fastapi", "sse_starlette", "uvicorn"))):
        raise Failure('serve needs the extra "web"; run pip install "ilmek[web]"')
    from ilmek.web import create_app
    from ilmek.web.local import OwnPagesOnly, TokenSession

    given = os.environ.get(_TOKEN_VARIABLE, "").strip()
    if not given.isascii() and auth is None:
        raise Failure(f"${_TOKEN_VARIABLE} is sent in a header, so it may hold only ASCII; change it or unset it")
    token = given or secrets.token_urlsafe(32)
    session, application = TokenSession(token, operator), invocation.application
    authenticate = session.authenticate if auth is None else find("--auth", auth)
    async with invocation.checkpointer() as checkpointer, application.deps() as deps:
        app = create_app(application.members, checkpointer, authenticate=authenticate, deps=deps, worker=worker)
        if auth is None:
            session.add_routes(app)
        name = f"[{host}]" if ":" in host else host
        app.add_middleware(OwnPagesOnly, hosts=[name, *names])
        with _listening(host, port) as listener:
            url = f"http://{name}:{listener.getsockname()[1]}/"
            link = url if auth else f"{url}#token={quote(token, safe='')}"  # a fragment reaches no server's log
            _announce(invocation, url, link, None if auth or given else token, has_auth=auth is not None)
            if opens:
                asyncio.get_running_loop().run_in_executor(None, webbrowser.open, link)
            await _run(app, listener)


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror}; pass another --port or --host") from error


def _announce(invocation: Invocation, url: str, link: str, token: str | None, *, has_auth: bool) -> None:
    if token is not None:
        text = f"Serving at {link}"
    else:
        text = f"Serving at {url}" + ("" if has_auth else f" with the token in ${_TOKEN_VARIABLE}")
    invocation.output.result(text, url=url, token=token)


async def _run(app: Any, listener: socket.socket) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        def capture_signals(self) -> Any:
            return nullcontext()  # every command turns a signal into a cancellation

    # No access log: a path may hold a pause's token, or whatever a client has put there by mistake.
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_REQUESTS_GRACE)
    server = Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.wait([serving])
    except asyncio.CancelledError:
        server.handle_exit(signal.SIGTERM, None)  # this also ends the event streams
    with suppress(asyncio.CancelledError):  # a second signal ends the worker's grace
        await serving
