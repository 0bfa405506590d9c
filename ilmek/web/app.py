"""Putting the app together."""

from collections.abc import Awaitable, Callable, Iterable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from ilmek import Actor, Checkpointer, Worker
from ilmek.web.access import Served, Site
from ilmek.web.api import events, graphs, pauses, repairs, threads
from ilmek.web.chat import ag_ui, ai_sdk
from ilmek.web.console import add_console
from ilmek.web.paths import WholeSegments
from ilmek.web.problems import MEDIA_TYPE, ProblemDocument, answer_http_error
from ilmek.web.working import AppWorker

_ROUTERS = [module.router for module in (graphs, threads, events, repairs, pauses, ag_ui, ai_sdk)]
_PROBLEM = {
    "description": "An RFC 9457 document",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDocument"}}},
}


def create_app(
    graphs: Served | Iterable[Served],
    checkpointer: Checkpointer,
    *,
    authenticate: Callable[[Request], Actor | Awaitable[Actor | None] | None],
    deps: Any = None,
    worker: bool = True,
) -> FastAPI:
    """An ASGI app for these graphs, to run alone or to mount under any prefix.

    `authenticate(request)`, sync or async, gives the `Actor`, or `None` for a 401. Requests only submit work. With
    `worker`, the app's lifespan runs a `Worker` with `deps`; if it is mounted and gets no lifespan, its first request
    starts that. The checkpointer stays the caller's to close.
    """
    site = Site(graphs, checkpointer, authenticate)
    working = AppWorker(Worker(site.graphs.values(), checkpointer, deps)) if worker else None
    app = FastAPI(
        title="ilmek",
        version=version("ilmek"),
        lifespan=working.lifespan if working else None,
        docs_url=None,  # these two pages load scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: answer_http_error},
        responses={"default": {"model": ProblemDocument, **_PROBLEM}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.site, app.state.deps = site, deps
    for router in _ROUTERS:
        app.include_router(router)
    add_console(app)
    app.add_middleware(WholeSegments)
    if working:
        app.add_middleware(working.when_mounted)
    return app
