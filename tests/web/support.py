"""Real servers on loopback ports, and clients that act as one person each."""

import contextlib
import json
import os
import subprocess
from urllib.parse import quote

import httpx

from ilmek import Actor
from ilmek_sql import SQLCheckpointer
from tests.support import servers
from tests.support.graphs import until
from tests.support.processes import python

ACTORS = {
    "operator": Actor("operator", operator=True),
    "starter": Actor("starter"),
    "assignee": Actor("approver-1", groups=["finance"]),
    "colleague": Actor("approver-2", groups=["finance"]),
    "stranger": Actor("stranger", groups=["sales"]),
}


async def authenticate(request):
    return ACTORS.get(request.headers.get("x-role"))


class Client(httpx.AsyncClient):
    def __init__(self, url, role=None, **options):
        headers = {"x-role": role} if role else {}
        options = {"headers": headers, "timeout": 60, "limits": httpx.Limits(max_connections=None), **options}
        super().__init__(base_url=url, trust_env=False, verify=False, **options)

    async def read(self, path, **params):
        response = await self.get(path, params=params or None)
        assert response.status_code == 200, response.text
        return response.json()

    async def submit(self, path, body=None, **options):
        response = await self.post(path, json=body, **options)
        assert response.status_code == 202, response.text
        return response.json()

    async def start(self, graph, thread_id="t", /, **input):
        return await self.submit(f"/api/graphs/{graph}/runs", {"thread_id": thread_id, "input": input})

    async def reach(self, status, thread_id="t"):
        """Wait until the thread has this status, and give it."""

        async def reached():
            thread = await self.read("/api/threads/-", id=thread_id)
            return thread if thread["status"] == status else None

        return await until(reached)

    @contextlib.asynccontextmanager
    async def events(self, path, method="GET", **options):
        async with self.stream(method, path, **options) as response:
            assert response.status_code == 200, await response.aread()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield Events(response)

    async def chat(self, path, body, **options):
        async with self.events(path, "POST", json=body, **options) as events:
            return await events.rest()


class Events:
    """Each event's JSON, with the stream's `id` as "sse_id" if it has one."""

    def __init__(self, response):
        self._lines = response.aiter_lines()

    async def next(self):
        extra = {}
        async for line in self._lines:
            if line.startswith("id: "):
                extra["sse_id"] = int(line[4:])
            elif line.startswith("data: ") and line != "data: [DONE]":
                return json.loads(line[6:]) | extra
        return None

    async def through(self, type):
        events = [await self.next()]
        while events[-1]["type"] != type:
            events.append(await self.next())
        return events

    async def rest(self):
        events = []
        while (event := await self.next()) is not None:
            events.append(event)
        return events


def problem(response, status, reason):
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert (response.status_code, document["status"], document["reason"]) == (status, status, reason), document
    assert document["title"] and document["detail"] and document["type"]
    return document


def segment(text):
    return quote(text, safe="").replace(".", "%2E")


@contextlib.asynccontextmanager
async def serving(app, prefix="", **settings):
    """Gives a client for each role, and one for "nobody"."""
    async with contextlib.AsyncExitStack() as stack:
        url = (await stack.enter_async_context(servers.serving(app, timeout_graceful_shutdown=1, **settings))).url
        yield {role: await stack.enter_async_context(Client(url + prefix, role)) for role in [*ACTORS, "nobody"]}


async def migrated(url):
    async with SQLCheckpointer(url):
        return url


@contextlib.asynccontextmanager
async def ilmek_serve(url, *options, app="tests.web.graphs:served", token=None, **streams):
    """`ilmek serve` in a process of its own. Gives the process, and the JSON that it announced itself with."""
    env = {name: value for name, value in os.environ.items() if name != "ILMEK_TOKEN"}
    env |= {} if token is None else {"ILMEK_TOKEN": token}
    arguments = ["serve", "--app", app, "--url", await migrated(url), "--port", "0", "--json", *options]
    async with python("-m", "ilmek_sql.cli", *arguments, env=env, stdout=subprocess.PIPE, **streams) as process:
        yield process, json.loads(await process.line())
