"""The app on SQLite, mounted under a prefix in another application, and people who visit it."""

from contextlib import AsyncExitStack
from urllib.parse import quote, unquote

import pytest
from fastapi import FastAPI

from ilmek import Actor, resume, run
from ilmek.web import create_app
from tests.console.graphs import asking, graphs
from tests.support.browser import visitors
from tests.support.graphs import until
from tests.support.servers import serving

PREFIX = "/back office/v1"


def actor_named(name):
    return Actor(name, groups=["finance"] if name.startswith("approver") else [], operator=name.startswith("operator"))


def authenticate(request):
    return actor_named(unquote(request.cookies["user"])) if "user" in request.cookies else None


class Site:
    def __init__(self, checkpointer, stack):
        self.checkpointer, self._stack = checkpointer, stack
        self._more, self._visit = [], None

    def also_serve(self, *more):
        self._more += more

    async def _start(self):
        web = create_app([*graphs, *self._more], self.checkpointer, authenticate=authenticate)
        host = FastAPI(lifespan=lambda _: web.router.lifespan_context(web))
        host.mount(PREFIX, web)
        self.url = (await self._stack.enter_async_context(serving(host))).url + quote(PREFIX)
        self._visit = await self._stack.enter_async_context(visitors())

    def cookie(self, name):
        return {"name": "user", "value": quote(name, safe=""), "domain": "127.0.0.1", "path": "/"}

    async def visit(self, name, page="", way="desktop", **options):
        if self._visit is None:
            await self._start()
        return await self._visit(f"{self.url}#/{page}", way, [self.cookie(name)] if name else [], **options)

    def on(self, thread_id):
        return {"thread_id": thread_id, "checkpointer": self.checkpointer}

    async def ask(self, thread_id, payload=None, by="clerk", labels=None, **state):
        await run(
            asking, {"payload": payload or f"Pay {thread_id}?", **state}, by=by, labels=labels, **self.on(thread_id)
        )

    async def answer(self, thread_id, answer, by):
        await resume(asking, answer, by=actor_named(by), **self.on(thread_id))

    async def answer_to(self, thread_id):
        """What the node was given, once it has finished."""

        async def is_done():
            return (await self.checkpointer.describe(thread_id)).status == "done"

        await until(is_done)
        return (await self.checkpointer.stored_state(thread_id))["answer"]

    async def waiting(self):
        return [pause.thread_id for pause in await self.checkpointer.pending(limit=1000)]


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def site(checkpointer):
    async with AsyncExitStack() as stack:
        yield Site(checkpointer, stack)
