"""Odd ids, bad input, other origins, prefixes and a database that is down."""

import asyncio
import base64
import contextlib
import json

import pytest
from fastapi import FastAPI

from ilmek.web import create_app
from ilmek_sql import SQLCheckpointer
from tests.web.graphs import served
from tests.web.support import authenticate, problem, segment, serving

RUNS = "/api/graphs/claim/runs"
JSON = {"Content-Type": "application/json"}
IDS = [
    *("a/b", "/", "//a/", "x/journal", "x/signals/y", ".", "..", "../me", "a.json", "-"),
    *("%", "100%", "%2F", "%252F", "%zz", "a b+c", "?id=x#y&z", "a\\b", "a\n", "\t", "'\"<b>"),
    *("sipariş/İı", "注文", "\u202eא", "🧶" * 255),
]


@pytest.fixture
def backend():
    return "memory"


@contextlib.asynccontextmanager
async def mounted(app, prefix, *, with_lifespan=True):
    host = FastAPI(lifespan=(lambda _: app.router.lifespan_context(app)) if with_lifespan else None)
    host.mount(prefix, app)
    async with serving(host, prefix) as clients:
        yield clients


@pytest.mark.parametrize("prefix", ["", "/iş akışı/v1"])
async def test_any_thread_id_works_in_a_url(prefix, checkpointer):
    app = create_app(served, checkpointer, authenticate=authenticate)
    async with mounted(app, prefix) if prefix else serving(app) as clients:
        operator = clients["operator"]
        for thread_id in IDS:
            await operator.start("talk", thread_id, prompt="listen")
            await operator.reach("sleeping", thread_id)
            path = f"/api/threads/{segment(thread_id)}"
            if prefix and "\n" in thread_id:  # no Starlette mount matches it, so `reach` has shown the only way
                continue
            assert (await operator.read(path))["thread_id"] == thread_id
            assert (await operator.read(f"{path}/journal"))["items"]
            assert (await operator.get(f"/chat/talk/{segment(thread_id)}/stream")).status_code == 204
            assert (await operator.submit(f"{path}/signals/word", {"value": 1}))["thread_id"] == thread_id
            async with operator.events(f"{path}/events") as events:
                assert (await events.next())["thread_id"] == thread_id
            await operator.reach("done", thread_id)


async def test_behind_a_proxy_that_strips_a_prefix(checkpointer):
    async with serving(create_app(served, checkpointer, authenticate=authenticate), root_path="/outer") as clients:
        await clients["starter"].start("talk", "a/b")
        assert (await clients["starter"].read("/api/threads/a%2Fb"))["thread_id"] == "a/b"


@pytest.mark.parametrize("with_lifespan", [True, False])
async def test_a_mounted_app_runs_its_work_and_describes_itself(checkpointer, with_lifespan):
    before = asyncio.all_tasks()
    app = create_app(served, checkpointer, authenticate=authenticate)
    async with mounted(app, "/flows", with_lifespan=with_lifespan) as clients:
        starter = clients["starter"]
        await starter.start("claim", amount=1, then="x")
        await starter.reach("done")
        assert (await starter.read("/openapi.json"))["servers"] == [{"url": "/flows"}]
        assert (await starter.get("/")).status_code == 200
        problem(await starter.get("/api/nothing"), 404, "unknown")
        problem(await starter.delete("/api/threads/t"), 405, "method")
    workers = [task for task in asyncio.all_tasks() - before if task.get_coro().__qualname__ == "AppWorker._serve"]
    assert len(workers) == (0 if with_lifespan else 1)


async def test_without_its_worker_the_app_runs_nothing(checkpointer):
    async with mounted(create_app(served, checkpointer, authenticate=authenticate, worker=False), "/a") as clients:
        await clients["starter"].start("talk")
        await asyncio.sleep(0.3)
        assert (await clients["starter"].read("/api/threads/t"))["status"] == "queued"


async def test_the_openapi_document_is_whole(operator):
    document = await operator.read("/openapi.json")
    text, schemas = json.dumps(document), document["components"]["schemas"]
    assert {part.partition('"')[0] for part in text.split("#/components/schemas/")[1:]} == set(schemas)
    assert "HTTPValidationError" not in schemas
    await operator.start("claim", amount=1)
    thread = await operator.reach("interrupted")
    replies = {
        "ThreadView": thread,
        "Pause": thread["pending"][0],
        "PauseOutcome": await operator.read(f"/api/pending/{thread['pending'][0]['token']}"),
        "ThreadSummary": (await operator.read("/api/threads"))["items"][0],
        "SnapshotView": (await operator.read("/api/threads/t/history"))["items"][0],
    }
    assert {name: set(reply) for name, reply in replies.items()} == {n: set(schemas[n]["properties"]) for n in replies}


def nested(depth):
    return b'{"input": {"amount": 1, "items": ' + b"[" * depth + b"]" * depth + b"}}"


BAD_BODIES = [
    (b'{"input": ', 422, "malformed"),
    (b"\xff\xfe", 422, "malformed"),
    (b'{"input": {"amount": NaN}}', 422, "malformed"),
    (b'{"thread_id": "\\ud800"}', 422, "malformed"),
    (b'{"input": {"amount": ' + b"9" * 100_000 + b"}}", 422, "malformed"),
    (b'{"input": {"amount": 1e999}}', 422, "invalid"),
    (b"[]", 422, "invalid"),
    (b'{"input": "text"}', 422, "invalid"),
    (b'{"input": {"amount": 1}, "threadId": "t"}', 422, "invalid"),
    (b'{"input": {"amount": 1}, "if_busy": "wait"}', 422, "invalid"),
    (b'{"input": {"amount": 1}, "thread_id": 7}', 422, "invalid"),
    (b'{"input": {"amount": 1}, "thread_id": ""}', 422, "limit"),
    (b'{"input": {"amount": 1}, "thread_id": "a\\u0000"}', 422, "limit"),
    (b'{"input": {"amount": 1}, "thread_id": "' + b"t" * 256 + b'"}', 422, "limit"),
    (b'{"input": {"amount": 1, "items": [' + b"1," * 60_000 + b"1]}}", 422, "invalid"),
    (nested(101), 422, "limit"),
    (nested(400_000), 422, "limit"),
    (b" " * 2**20 + b"{}", 413, "too_large"),
]


@pytest.mark.parametrize("role", ["operator", "starter"])
async def test_a_bad_body_gets_a_short_problem_and_stores_nothing(clients, checkpointer, role):
    for body, status, reason in BAD_BODIES:
        response = await clients[role].post(RUNS, content=body, headers=JSON)
        problem(response, status, reason)
        assert len(response.content) < 10_000
    problem(await clients[role].post(RUNS, data={"input": "{}"}), 415, "media_type")
    assert await checkpointer.threads() == []
    largest = b'{"input": {"amount": 1}}'.ljust(2**20)
    assert (await clients[role].post(RUNS, content=largest)).status_code == 202


async def test_every_route_with_a_body_refuses_a_bad_one(operator, checkpointer):
    await operator.start("claim", amount=1)
    token = (await operator.reach("interrupted"))["pending"][1]["token"]
    before = await checkpointer.describe("t")
    paths = [f"/api/threads/t/{end}" for end in ("signals/n", "fork", "steps/set", "steps/forget")]
    for path in [*paths, f"/api/pending/{token}", "/chat/talk", "/ag-ui/talk"]:
        problem(await operator.post(path, content=b"{", headers=JSON), 422, "malformed")
        problem(await operator.post(path, json={}), 422, "invalid")
        problem(await operator.post(path), 422, "invalid")
    for path, name in [(paths[0], "value"), (f"/api/pending/{token}", "answer")]:
        deep, infinite = f'{{"{name}": {"[" * 150}{"]" * 150}}}', f'{{"{name}": 1e999}}'
        problem(await operator.post(path, content=deep, headers=JSON), 422, "limit")
        problem(await operator.post(path, content=infinite, headers=JSON), 422, "invalid")
    assert await checkpointer.describe("t") == before


@pytest.mark.parametrize("framing", [b"Content-Length: 9999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n"])
async def test_an_endless_body_is_refused_before_its_end(operator, framing):
    reader, writer = await asyncio.open_connection(operator.base_url.host, operator.base_url.port)
    writer.write(b"POST /chat/talk HTTP/1.1\r\nHost: app\r\nX-Role: starter\r\n" + framing)
    if b"chunked" in framing:
        writer.write((b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 17)
    assert b" 413 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_a_bad_cursor_or_filter_gets_a_problem(operator):
    await operator.start("claim", amount=1, then="x")
    await operator.reach("done")
    made_up = [b"1e99", b"-1", b"[]", b'["2020-01-01T00:00:00", "t"]', b'["2020-01-01T00:00:00Z", "\\u0000"]', b"\xff"]
    for path in ("/api/threads", "/api/pending", "/api/threads/t/journal", "/api/threads/t/history"):
        for after in ["x", "ş", "", *(base64.urlsafe_b64encode(each).decode() for each in made_up)]:
            problem(await operator.get(path, params={"after": after}), 422, "invalid")
        for limit in ("0", "1001", "many"):
            problem(await operator.get(path, params={"limit": limit}), 422, "invalid")
    for query in ("status=Done", "label=tenant", "label=a=1&label=a=2"):
        problem(await operator.get(f"/api/threads?{query}"), 422, "invalid")
    for path in ("/api/threads?graph=%00", "/api/threads/%00", "/api/pending?actor="):
        problem(await operator.get(path), 422, "limit")
    problem(await operator.get("/api/pending/%00"), 404, "unknown")
    for query in ("after=x", "after=-1", f"after={2**63}", "type=tokens"):
        problem(await operator.get(f"/api/threads/t/events?{query}"), 422, "invalid")
    problem(await operator.get("/api/threads/t/events", headers={"Last-Event-ID": "x"}), 422, "invalid")
    problem(await operator.get(f"/api/threads/t/events?after={2**62}"), 410, "cursor")


async def test_another_origin_can_send_only_what_a_browser_would_ask_about_first(starter):
    await starter.start("claim", amount=1)
    await starter.reach("interrupted")
    for origin in ({"Origin": "https://elsewhere.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        for kind in ({}, {"Content-Type": "text/plain; application/json"}, {"Authorization": "Basic YTpi"}):
            problem(await starter.post("/api/threads/t/stop", headers=origin | kind), 403, "forbidden")
    preflight = {"Origin": "https://elsewhere.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in (await starter.options(RUNS, headers=preflight)).headers
    assert (await starter.read("/api/threads/t"))["status"] == "interrupted"
    await starter.submit("/api/threads/t/stop", headers={"Origin": str(starter.base_url).rstrip("/")})


@pytest.mark.long
async def test_a_database_that_is_down_gets_a_problem_long_before_the_checkpointer_gives_up(own_postgres_server):
    """With this lease the checkpointer would retry for an hour, so any reply at all is a quick one."""
    server = own_postgres_server
    async with (
        SQLCheckpointer(server.create_database(), lease=3600) as checkpointer,
        serving(create_app(served, checkpointer, authenticate=authenticate)) as clients,
    ):
        starter, assignee = clients["starter"], clients["assignee"]
        await starter.start("claim", amount=1, then="vote")
        cursor = (await starter.reach("interrupted"))["cursor"]
        path = f"/api/pending/{(await assignee.read('/api/pending'))['items'][0]['token']}"
        async with starter.events(f"/api/threads/t/events?after={cursor}") as events:
            await asyncio.to_thread(server.stop)
            try:
                replies = await asyncio.gather(
                    starter.post(RUNS, json={"input": {"amount": 1}}),
                    starter.post("/api/threads/t/stop"),
                    starter.post("/chat/talk", json={"id": "c"}),
                    assignee.post(path, json={"answer": "lost"}),
                    *(starter.get(f"/api/{end}") for end in ("threads", "pending", "threads/t", "threads/t/events")),
                )
            finally:
                await asyncio.to_thread(server.start)
            for reply in replies:
                assert "127.0.0.1" not in problem(reply, 503, "unavailable")["detail"]
            assert [(each.thread_id, each.status) for each in await checkpointer.threads()] == [("t", "interrupted")]
            await assignee.submit(path, {"answer": "kept"})
            assert (await events.through("run_end"))[-1]["status"] == "done"
        assert (await starter.read("/api/threads/t"))["state"] == {"outcome": "kept"}
