"""Who may do what, on every route, and that nobody is shown more."""

import asyncio
import contextlib

import pytest
from fastapi import HTTPException

import ilmek
from ilmek import Actor, InMemoryCheckpointer
from ilmek.web import Public, create_app
from ilmek.web.local import TokenSession
from ilmek.web.public import EVENT_TYPES
from tests.web.graphs import claim, internal, served
from tests.web.support import authenticate, problem, serving

ROLES = ("operator", "starter", "assignee", "stranger", "nobody")
MESSAGE = {"id": "1", "role": "user", "content": "hi", "parts": [{"type": "text", "text": "hi"}]}
CHAT = {"id": "{id}", "threadId": "{id}", "runId": "1", "messages": [MESSAGE]}

# The route, the starter's thread that it is tried on, its body, and the status for each role.
TABLE = [
    ("GET /api/me", "paused", None, (200, 200, 200, 200, 401)),
    ("GET /api/graphs", "paused", None, (200, 200, 200, 200, 401)),
    ("GET /api/stats", "paused", None, (200, 403, 403, 403, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"input": {"amount": 1}}, (202, 202, 202, 202, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"thread_id": "{id}"}, (202, 202, 404, 404, 401)),
    ("POST /api/graphs/{graph}/runs", "paused", {"thread_id": "{id}"}, (409, 409, 404, 404, 401)),
    ("POST /api/graphs/{graph}/runs", "failed", {"thread_id": "{id}"}, (409, 409, 404, 404, 401)),
    ("POST /api/graphs/{graph}/runs", "paused", {"thread_id": "{id}", "if_busy": "stop"}, (202, 202, 404, 404, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"input": {"amount": 1, "outcome": "x"}}, (202, 403, 403, 403, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"input": {"amount": 1, "typo": 1}}, (422, 403, 403, 403, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"input": {"amount": 13}}, (422, 422, 422, 422, 401)),
    ("POST /api/graphs/{graph}/runs", "done", {"input": {"amount": 1}, "labels": {"a": ""}}, (202, 403, 403, 403, 401)),
    ("POST /api/graphs/{graph}/runs", "internal", {"input": {"amount": 1}}, (202, 404, 404, 404, 401)),
    ("GET /api/threads", "failed", None, (200, 200, 200, 200, 401)),
    ("GET /api/threads/{id}", "paused", None, (200, 200, 404, 404, 401)),
    ("GET /api/threads/{id}", "done", None, (200, 200, 404, 404, 401)),
    ("GET /api/threads/{id}", "failed", None, (200, 200, 404, 404, 401)),
    ("GET /api/threads/{id}", "internal", None, (200, 404, 404, 404, 401)),
    ("GET /api/threads/{id}/journal", "paused", None, (200, 403, 404, 404, 401)),
    ("GET /api/threads/{id}/history", "paused", None, (200, 403, 404, 404, 401)),
    ("GET /api/threads/{id}/events", "paused", None, (200, 200, 404, 404, 401)),
    ("GET /api/threads/{id}/events", "failed", None, (200, 200, 404, 404, 401)),
    ("GET /api/threads/{id}/events", "internal", None, (200, 404, 404, 404, 401)),
    ("POST /api/threads/{id}/signals/{name}", "paused", {"value": 1}, (202, 403, 404, 404, 401)),
    ("POST /api/threads/{id}/stop", "paused", None, (202, 202, 404, 404, 401)),
    ("POST /api/threads/{id}/stop", "internal", None, (202, 404, 404, 404, 401)),
    ("POST /api/threads/{id}/cancel", "paused", None, (202, 403, 404, 404, 401)),
    ("POST /api/threads/{id}/recover", "failed", None, (202, 403, 404, 404, 401)),
    ("POST /api/threads/{id}/fork", "done", {"checkpoint_id": "{head}", "input": {}}, (202, 403, 404, 404, 401)),
    ("POST /api/threads/{id}/steps/set", "failed", {"key": "charge#0", "value": 1}, (202, 403, 404, 404, 401)),
    ("POST /api/threads/{id}/steps/forget", "failed", {"key": "look_up#0"}, (202, 403, 404, 404, 401)),
    ("GET /api/pending", "paused", None, (200, 200, 200, 200, 401)),
    ("GET /api/pending/{token}", "paused", None, (200, 404, 200, 404, 401)),
    ("GET /api/pending/{token}", "internal", None, (200, 404, 200, 404, 401)),
    ("GET /api/pending/{token}", "unassigned", None, (200, 404, 404, 404, 401)),
    ("POST /api/pending/{token}", "paused", {"answer": {"approve": True}}, (403, 404, 202, 404, 401)),
    ("POST /api/pending/{token}", "paused", {"answer": 1}, (403, 404, 422, 404, 401)),
    ("POST /api/pending/{token}", "unassigned", {"answer": 1}, (202, 404, 404, 404, 401)),
    ("POST /ag-ui/{graph}", "chat", CHAT, (200, 200, 404, 404, 401)),
    ("POST /ag-ui/{graph}", "chat", CHAT | {"messages": []}, (200, 200, 404, 404, 401)),
    ("POST /ag-ui/{graph}", "internal", CHAT, (404, 404, 404, 404, 401)),
    ("POST /ag-ui/{graph}", "escalated", CHAT, (409, 409, 404, 404, 401)),
    (
        "POST /ag-ui/{graph}",
        "escalated",
        CHAT | {"resume": [{"interruptId": "{token}", "status": "resolved"}]},
        (403, 404, 404, 404, 401),
    ),
    ("POST /chat/{graph}", "chat", CHAT, (200, 200, 404, 404, 401)),
    ("POST /chat/{graph}", "escalated", CHAT | {"messages": []}, (200, 200, 404, 404, 401)),
    ("POST /chat/{graph}", "escalated", CHAT | {"answers": {"{token}": 1}}, (403, 404, 404, 404, 401)),
    ("GET /chat/{graph}/{id}/stream", "chat", None, (204, 204, 404, 404, 401)),
    ("POST /api/session", "done", {"token": "wrong"}, (401, 401, 401, 401, 401)),
    ("DELETE /api/session", "done", None, (204, 204, 204, 204, 204)),
    ("GET /openapi.json", "done", None, (200, 200, 200, 200, 200)),
    ("GET /", "done", None, (200, 200, 200, 200, 200)),
    ("GET /console/index.html", "done", None, (200, 200, 200, 200, 200)),
]
TALK = served[3].graph
THREADS = {
    "done": (claim, {"amount": 1, "then": "x"}),
    "paused": (claim, {"amount": 1}),
    "unassigned": (claim, {"amount": 1}),
    "failed": (claim, {"amount": 1, "then": "fail"}),
    "internal": (internal, {"amount": 1}),
    "chat": (TALK, {}),
    "escalated": (TALK, {"prompt": "escalate"}),
}


@pytest.fixture
def backend():
    return "memory"


def whole_app(checkpointer, **options):
    app = create_app(served, checkpointer, authenticate=authenticate, **options)
    TokenSession("right", "operator").add_routes(app)
    return app


def routes_of(app):
    """Those in the OpenAPI document or not."""

    def walk(routes):
        for route in routes:
            if router := getattr(route, "original_router", None):
                yield from walk(router.routes)
            else:
                yield from (f"{each} {route.path}" for each in getattr(route, "methods", ["MOUNT"]) if each != "HEAD")

    return set(walk(app.routes))


def test_every_route_has_a_row():
    app = whole_app(InMemoryCheckpointer())
    rows = {route.replace("GET /console/index.html", "MOUNT /console") for route, *_ in TABLE}
    assert routes_of(app) == rows
    documented = {f"{method.upper()} {path}" for path, methods in app.openapi()["paths"].items() for method in methods}
    assert rows - documented == {"GET /", "GET /openapi.json", "MOUNT /console"}


async def make_thread(checkpointer, kind, thread_id):
    graph, input = THREADS[kind]
    on = {"thread_id": thread_id, "checkpointer": checkpointer}
    with contextlib.suppress(RuntimeError):
        await ilmek.run(graph, input, by="starter", labels={"of": "SECRET"}, **on)
    thread = await ilmek.get_thread(graph, **on)
    token = thread.pending[kind == "unassigned"].token if thread.pending else ""
    return {"id": thread_id, "graph": graph.name, "name": "n", "token": token, "head": thread.checkpoint_id}


def filled(value, names):
    if isinstance(value, dict):
        return {filled(key, names): filled(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, names) for item in value]
    return value.format(**names) if isinstance(value, str) else value


async def try_route(client, route, body, names):
    method, path = filled(route, names).split()
    async with client.stream(method, path, json=filled(body, names)) as response:
        text = str(response.headers)
        async for chunk in response.aiter_text():
            if "run_end" in (text := text + chunk):
                break
        return response.status_code, text


@pytest.mark.parametrize("role", ROLES)
async def test_a_role_may_do_what_the_table_says_and_sees_no_more(role, checkpointer):
    hidden = {"operator": [], "assignee": ["SECRET"]}.get(role, ["SECRET", "FINANCE"])
    statuses, seen = [], ""
    async with serving(whole_app(checkpointer)) as clients:
        for number, (route, kind, body, _) in enumerate(TABLE):
            names = await make_thread(checkpointer, kind, f"t{number}")
            before = await checkpointer.describe(names["id"])
            status, text = await try_route(clients[role], route, body, names)
            statuses.append((route, kind, status))
            assert [word for word in hidden if word in text] == [], (route, text)
            if status >= 400:
                assert await checkpointer.describe(names["id"]) == before, route
            seen += text
    assert statuses == [(route, kind, wanted[ROLES.index(role)]) for route, kind, _, wanted in TABLE]
    if role == "operator":  # so the secrets are really there to leak
        for secret in (
            "default",
            "written",
            "step result",
            "failure",
            "custom",
            "args",
            "question",
            "docstring",
            "rule",
        ):
            assert f"SECRET {secret}" in seen


async def test_what_is_not_yours_looks_just_like_what_does_not_exist(clients, checkpointer):
    names = await make_thread(checkpointer, "paused", "t")
    absent = names | {"id": "absent", "token": "0" * 56}
    for route, _, body, _ in TABLE:
        if "/api/" in route and ("{id}" in route or "{token}" in route):
            replies = [
                await clients["stranger"].request(*filled(route, each).split(), json=filled(body, each))
                for each in (names, absent)
            ]
            assert problem(replies[0], 404, "unknown") == replies[1].json()


async def test_lists_hold_only_what_is_theirs_whatever_the_filter(clients, checkpointer):
    await make_thread(checkpointer, "paused", "t")
    for query in ({}, {"started_by": "starter"}, {"graph": "claim"}):
        assert (await clients["stranger"].read("/api/threads", **query))["items"] == []
    for role in ("starter", "stranger", "colleague"):
        for query in ({}, {"actor": "finance"}, {"thread_id": "t"}):
            assert (await clients[role].read("/api/pending", **query))["items"] == []


async def test_an_excluded_assignee_is_refused_even_as_an_operator(checkpointer):
    names = await make_thread(checkpointer, "paused", "t")
    for is_operator in (False, True):
        actor = Actor("approver-2", groups=["finance"], operator=is_operator)
        async with serving(create_app(served, checkpointer, authenticate=lambda _, actor=actor: actor)) as clients:
            refused = await clients["nobody"].post(f"/api/pending/{names['token']}", json={"answer": {"approve": True}})
            problem(refused, 403, "forbidden")


async def test_events_of_every_type_carry_no_error_and_no_pause_of_others(checkpointer):
    public = Public(claim, events=set(EVENT_TYPES) - {"custom", "tool_call", "tool_result"})
    async with serving(create_app(public, checkpointer, authenticate=authenticate)) as clients:
        types = set()
        for kind in ("paused", "failed", "done"):
            await make_thread(checkpointer, kind, kind)
            async with clients["starter"].events(f"/api/threads/{kind}/events") as events:
                seen = await events.through("run_end")
            assert "SECRET" not in str(seen) and "FINANCE" not in str(seen)
            types |= {each["type"] for each in seen}
    assert types == set(public.events) - {"interrupt"}


async def test_a_sync_authenticate_may_block_and_its_faults_let_nobody_in(checkpointer, caplog):
    loop = asyncio.get_running_loop()

    def blocking(request):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)
        if (role := request.headers.get("x-role")) == "starter":
            raise HTTPException(429, "Slow down.")
        return {"operator": Actor("me"), "assignee": "me", "stranger": True}[role]

    async with serving(create_app(served, checkpointer, authenticate=blocking)) as clients:
        assert (await clients["operator"].read("/api/me"))["id"] == "me"
        assert problem(await clients["starter"].get("/api/me"), 429, "refused")["detail"] == "Slow down."
        for role in ("assignee", "stranger", "nobody"):
            response = await clients[role].get("/api/me")
            assert "KeyError" not in problem(response, 500, "internal")["detail"]
    assert "authenticate must give an Actor or None, not a str" in caplog.text
