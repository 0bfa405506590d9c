"""The routes under /api, as their users use them."""

import asyncio
from typing import Any

import pytest
from pydantic import BaseModel

import ilmek
from ilmek import ArgumentError, InMemoryCheckpointer
from ilmek.web import Public, create_app
from tests.support.graphs import one_node, until
from tests.web.graphs import claim, claims
from tests.web.support import authenticate, problem, segment, serving

RUNS = "/api/graphs/claim/runs"
on_every_backend = pytest.mark.parametrize("backend", ["memory", "sqlite", "postgres"])


async def asked(client, thread_id="t"):
    async def first():
        return (await client.read("/api/pending", thread_id=thread_id))["items"]

    return f"/api/pending/{(await until(first))[0]['token']}"


@on_every_backend
async def test_a_claim_is_started_approved_and_read(starter, assignee, operator):
    started = await starter.start("claim", amount=5)
    assert (started["thread_id"], started["status"]) == ("t", "queued")
    async with starter.events(f"/api/threads/t/events?after={started['cursor']}") as events:
        assert [each["type"] for each in await events.through("run_end")] == ["token", "run_end"]
        await assignee.submit(await asked(assignee), {"answer": {"approve": True}})
        await operator.submit(await asked(operator), {"answer": None})
        assert (await events.through("run_end"))[-1]["status"] == "done"
    assert (await starter.read("/api/threads/t"))["state"] == {"outcome": "paid"}
    thread = await operator.read("/api/threads/t")
    assert (thread["started_by"], thread["labels"], thread["state"]["amount"]) == ("starter", {"of": "SECRET"}, 5)
    journal = (await operator.read("/api/threads/t/journal"))["items"]
    assert [(each["kind"], each["by"]) for each in journal if each["by"]] == [
        ("run", "starter"),
        ("answer", "approver-1"),
        ("answer", "operator"),
    ]


async def test_graphs_are_described_as_far_as_the_reader_may_know_them(starter, operator):
    whole = {each["name"]: each for each in (await operator.read("/api/graphs"))["items"]}["claim"]
    assert whole["nodes"] == ["decide", "file"]
    assert [tuple(each.values()) for each in whole["edges"]] == [
        ("__start__", "decide", False),
        ("decide", "file", True),
        ("file", None, True),
    ]
    assert "score" in whole["input_schema"]["properties"]
    public = {each["name"]: each for each in (await starter.read("/api/graphs"))["items"]}
    assert [(name, each["chat"]) for name, each in public.items()][1:3] == [("quiet", False), ("talk", True)]
    schema = public["claim"]["input_schema"]
    assert (list(schema["properties"]), list(schema["$defs"])) == (["amount", "items", "then"], ["Item"])


async def test_a_repeated_run_starts_one_thread_for_each_actor(clients, checkpointer):
    body, key = {"input": {"amount": 5}}, {"Idempotency-Key": "1"}
    repeats = await asyncio.gather(*(clients["starter"].submit(RUNS, body, headers=key) for _ in range(5)))
    other = await clients["stranger"].submit(RUNS, body, headers=key)
    threads = {info.thread_id: info.started_by for info in await checkpointer.threads()}
    assert threads == {each["thread_id"]: "starter" for each in repeats} | {other["thread_id"]: "stranger"}
    assert len(threads) == 2


async def test_one_actors_key_does_not_swallow_anothers_request(starter, operator):
    key = {"Idempotency-Key": "1"}
    for client, then in [(starter, "first"), (starter, "repeat"), (operator, "second")]:
        await client.submit(RUNS, {"thread_id": "t", "input": {"amount": 5, "then": then}}, headers=key)
        assert (await operator.reach("done"))["state"]["outcome"] == then.replace("repeat", "first")


async def test_a_repeat_a_lost_race_and_a_withdrawal_are_told_apart(clients, starter, assignee, operator):
    await starter.start("claim", amount=5, then="vote")
    path, key = await asked(assignee), {"Idempotency-Key": "1"}
    assert (await assignee.read(path))["state"] == "open"
    for _ in range(2):
        await assignee.submit(path, {"answer": "yes"}, headers=key)
    assert problem(await assignee.post(path, json={"answer": "no"}), 409, "answered")["yours"]
    lost = problem(await clients["colleague"].post(path, json={"answer": "no"}, headers=key), 409, "answered")
    assert (lost["yours"], lost["answered_by"]) == (False, None)
    await starter.reach("done")
    outcomes = [await client.read(path) for client in (assignee, operator, clients["colleague"])]
    assert [(each["state"], each["answer"], each["answered_by"], each["can_answer"]) for each in outcomes] == [
        *[("answered", "yes", "approver-1", False)] * 2,
        ("answered", None, None, False),
    ]

    await starter.start("claim", then="vote")
    again = await asked(assignee)
    await operator.submit("/api/threads/t/cancel")
    problem(await assignee.post(again, json={"answer": "yes"}), 409, "withdrawn")
    await starter.start("claim", then="vote")
    await assignee.submit(await asked(assignee), {"answer": "later"}, headers=key)
    assert (await starter.reach("done"))["state"] == {"outcome": "later"}
    assert (await assignee.read(again))["state"] == "withdrawn"


async def test_a_late_answer_has_expired(starter, assignee, clock):
    await starter.start("claim", amount=5, then="hurry")
    path = await asked(assignee)
    clock.advance(3601)
    problem(await assignee.post(path, json={"answer": "yes"}), 409, "expired")
    await starter.reach("error")
    assert (await assignee.read(path))["state"] == "expired"


async def test_what_does_not_fit_is_named_by_its_place(starter, assignee, operator, checkpointer):
    body = {"input": {"amount": 13, "items": [{"sku": "a", "count": 0}]}}
    errors = problem(await starter.post(RUNS, json=body), 422, "invalid")["errors"]
    assert errors == [
        {"path": ["amount"], "message": "this value is not accepted"},
        {"path": ["items", 0, "count"], "message": "Input should be greater than 0"},
    ]
    assert "SECRET rule" in problem(await operator.post(RUNS, json=body), 422, "invalid")["detail"]
    assert problem(await starter.post(RUNS), 422, "invalid")["errors"][0]["path"] == ["amount"]
    assert await checkpointer.threads() == []

    await starter.start("claim", amount=5)
    path, answer = await asked(assignee), {"approve": True, "limit": -1, "note": "much too long"}
    errors = problem(await assignee.post(path, json={"answer": answer}), 422, "invalid")["errors"]
    assert [each["path"] for each in errors] == [["limit"], ["note"]]
    assert (await assignee.read(path))["state"] == "open"


async def test_a_second_input_is_refused_or_waits_or_stops_the_first(starter, assignee):
    def second(then, **more):
        return starter.post(RUNS, json={"thread_id": "t", "input": {"then": then}, **more})

    await starter.start("claim", amount=5, then="vote")
    path = await asked(assignee)
    problem(await second("refused"), 409, "busy")
    assert (await second("vote", if_busy="enqueue")).status_code == 202
    await assignee.submit(path, {"answer": "yes"})
    assert await asked(assignee) != path
    assert (await second("last", if_busy="stop")).status_code == 202
    assert (await starter.reach("done"))["state"] == {"outcome": "last"}


async def test_input_never_lands_on_a_thread_that_another_made_and_finished_meanwhile(
    starter, checkpointer, monkeypatch
):
    describe, on = checkpointer.describe, {"thread_id": "t", "checkpointer": checkpointer}

    async def then_another_comes(thread_id):
        if (found := await describe(thread_id)) is None and thread_id == "t":
            await ilmek.run(claim, {"amount": 1, "then": "theirs"}, by="stranger", **on)
        return found

    monkeypatch.setattr(checkpointer, "describe", then_another_comes)
    problem(await starter.post(RUNS, json={"thread_id": "t", "input": {"amount": 999}}), 404, "unknown")
    thread = await ilmek.get_thread(claim, **on)
    assert (thread.status, thread.state.amount) == ("done", 1)


async def test_a_stream_ends_when_its_reader_is_signed_out_or_loses_a_right(checkpointer, monkeypatch):
    monkeypatch.setattr("ilmek.web.api.events.TRUSTED_FOR", 0)
    session = {}
    async with serving(create_app(claim, checkpointer, authenticate=lambda _: session["actor"])) as clients:
        for thread_id, later in (("a", None), ("b", ilmek.Actor("me"))):
            on, session["actor"] = {"thread_id": thread_id, "checkpointer": checkpointer}, ilmek.Actor("me", (), True)
            await ilmek.run(claim, {"amount": 1, "then": "x"}, **on)
            async with clients["nobody"].events(f"/api/threads/{thread_id}/events") as events:
                await events.through("run_end")
                session["actor"] = later
                await ilmek.run(claim, **on)
                assert await events.next() is None


async def test_of_two_people_who_race_for_an_id_one_gets_the_thread(clients, checkpointer):
    for number in range(10):
        body = {"thread_id": f"t{number}", "input": {"amount": 5, "then": "vote"}, "if_busy": "stop"}
        replies = await asyncio.gather(*(clients[role].post(RUNS, json=body) for role in ("starter", "stranger")))
        assert sorted(each.status_code for each in replies) == [202, 404]
        await clients["operator"].reach("interrupted", f"t{number}")
        assert [each.kind for each in await checkpointer.journal(f"t{number}")] == ["run", "step"]


@pytest.mark.parametrize("newest_first", [False, True])
async def test_every_list_is_reached_page_by_page(starter, assignee, operator, checkpointer, newest_first):
    async def pages(client, path, key, **params):
        page = await client.read(path, limit=2, newest_first=newest_first, **params)
        items = page["items"]
        while page["next"]:
            page = await client.read(path, limit=2, newest_first=newest_first, after=page["next"], **params)
            assert page["items"]
            items += page["items"]
        return [each[key] for each in items][:: -1 if newest_first else 1]

    for number in range(12):  # the starter's, among others on a graph that is not public or not even served
        graph = [claim, claims("internal"), claims("elsewhere")][number % 3]
        options = {"thread_id": f"t{number}", "by": "starter", "labels": {"half": f"={number % 2}"}}
        await ilmek.run(graph, {"amount": 1, "then": "vote"}, checkpointer=checkpointer, **options)
    ids = [f"t{number}" for number in range(12)]
    assert await pages(operator, "/api/threads", "thread_id") == ids
    assert await pages(operator, "/api/threads", "thread_id", label="half==1", graph="claim") == ["t3", "t9"]
    assert await pages(operator, "/api/pending", "thread_id", actor="finance") == ids
    assert await pages(operator, "/api/pending", "thread_id", mine=True) == []
    assert await pages(starter, "/api/threads", "thread_id") == ids[::3]
    assert await pages(assignee, "/api/pending", "thread_id") == [each for each in ids if each not in ids[2::3]]

    await operator.submit("/api/threads/t0/cancel")
    for _ in range(2):
        await ilmek.run(claim, {"then": "x"}, thread_id="t0", checkpointer=checkpointer, by="starter")
    assert await pages(operator, "/api/threads/t0/journal", "kind") == ["run", "step", "cancel", *["run", "step"] * 2]
    history = [each.checkpoint_id for each in await ilmek.history(claim, thread_id="t0", checkpointer=checkpointer)]
    assert await pages(operator, "/api/threads/t0/history", "checkpoint_id") == history[:: -1 if newest_first else 1]


async def test_an_operator_repairs_a_failed_thread(operator):
    await operator.start("internal", amount=5, then="fail")
    failed = await operator.reach("error")
    assert (failed["next"], failed["failure"]["step"]) == (["decide"], "charge#0")
    assert "SECRET failure" in failed["failure"]["traceback"]
    problem(await operator.post("/api/threads/t/steps/set", json={"key": "charge#0", "value": "x"}), 422, "invalid")
    await operator.submit("/api/threads/t/steps/forget", {"key": "look_up#0"})
    await operator.submit("/api/threads/t/steps/set", {"key": "charge#0", "value": 7})
    assert (await operator.submit("/api/threads/t/recover"))["status"] == "queued"
    assert (await operator.reach("done"))["state"]["outcome"] == "charged 7"
    journal = (await operator.read("/api/threads/t/journal"))["items"]
    assert {"forgotten", "step", "recover"} <= {each["kind"] for each in journal if each["by"] == "operator"}


async def test_an_operator_forks_from_each_kind_of_checkpoint(checkpointer):
    async def ask(state, ctx):
        return {"log": [str(await ctx.interrupt("?"))]}

    async with serving(create_app(one_node(ask), checkpointer, authenticate=authenticate)) as clients:
        operator = clients["operator"]

        def fork(snapshot, **more):
            return operator.post("/api/threads/t/fork", json={"checkpoint_id": snapshot["checkpoint_id"], **more})

        await operator.start("g")
        await operator.submit(await asked(operator), {"answer": 1})
        await operator.reach("done")
        done, paused, begun = (await operator.read("/api/threads/t/history"))["items"]
        assert (await operator.read("/api/threads/t/history", state=False))["items"][0] == done | {"state": None}
        assert "`answers`" in problem(await fork(paused), 409, "state")["detail"]
        assert "`input`" in problem(await fork(done), 409, "state")["detail"]
        assert (await fork(paused, answers={paused["pending"][0]["id"]: 2})).status_code == 202
        assert (await operator.reach("done"))["state"]["log"] == ["2"]
        assert (await fork(done, input={"n": 1})).status_code == 202
        assert (await operator.reach("interrupted"))["state"] == {"log": ["1"], "n": 1}
        assert (await fork(begun)).status_code == 202
        assert (await operator.reach("interrupted"))["state"] == {"log": [], "n": 0}


async def test_a_signal_may_come_before_its_thread_and_counts_once(operator):
    path = f"/api/threads/t/signals/{segment('a/b %2F')}"
    for _ in range(2):
        assert (await operator.submit(path, {"value": 2**70}, headers={"Idempotency-Key": "1"}))["status"] is None
    await operator.start("internal", amount=5, then="receive")
    assert (await operator.reach("done"))["state"]["outcome"] == str(2**70)
    await operator.start("internal")
    await operator.reach("sleeping")


async def test_the_journal_names_who_signalled_stopped_and_cancelled(starter, operator):
    for then, client, action, body, status in [
        ("receive", operator, f"signals/{segment('a/b %2F')}", {"value": 1}, "done"),
        ("vote", starter, "stop", None, "cancelled"),
        ("vote", operator, "cancel", None, "cancelled"),
    ]:
        await starter.start("claim", amount=5, then=then)
        await starter.reach("interrupted" if then == "vote" else "sleeping")
        await client.submit(f"/api/threads/t/{action}", body)
        await starter.reach(status)
    journal = (await operator.read("/api/threads/t/journal"))["items"]
    signed = [(each["kind"], each["by"]) for each in journal if each["by"] and each["kind"] != "run"]
    assert signed == [("signal", "operator"), ("stop", "starter"), ("cancel", "operator")]


async def test_a_thread_of_another_application_can_be_read_and_cancelled(operator, checkpointer):
    await ilmek.run(claims("elsewhere"), {"amount": 5, "then": "vote"}, thread_id="t", checkpointer=checkpointer)
    thread = await operator.read("/api/threads/t")
    assert "elsewhere" in thread["unloadable"]
    assert (thread["state"]["amount"], thread["pending"][0]["can_answer"]) == (5, False)
    problem(await operator.post("/api/threads/t/recover"), 409, "incompatible")
    assert (await operator.submit("/api/threads/t/cancel"))["status"] == "cancelled"


async def test_any_stored_value_can_be_read(checkpointer):
    class Odd(BaseModel):
        text: str = ""
        data: bytes = b""
        extra: Any = None

    async def write(state, ctx):
        ctx.emit_token("\ud800")
        return {"text": "a\ud800", "data": b"\xff", "extra": {"k": [1]}}

    g = ilmek.graph("g", Odd, publish=True).node("a", write).edge(ilmek.START, "a").compile()
    app = create_app(Public(g, output=["text"]), checkpointer, authenticate=authenticate)
    async with serving(app) as clients:
        await clients["starter"].start("g")
        assert (await clients["starter"].reach("done"))["state"] == {"text": "a\ud800"}
        assert (await clients["operator"].reach("done"))["state"]["data"] == "_w=="
        assert len((await clients["operator"].read("/api/threads/t/history"))["items"]) == 2
        async with clients["starter"].events("/api/threads/t/events") as events:
            assert (await events.next())["text"] == "\ud800"


@on_every_backend
async def test_a_stream_goes_on_from_the_last_event_id(operator):
    await operator.start("internal", amount=5, then="x")
    async with operator.events("/api/threads/t/events") as events:
        whole = await events.through("run_end")
    assert [each["sse_id"] for each in whole] == sorted({each["cursor"] for each in whole})
    third = str(whole[2]["cursor"])
    for options in ({"params": {"after": third}}, {"params": {"after": 0}, "headers": {"Last-Event-ID": third}}):
        async with operator.events("/api/threads/t/events", **options) as events:
            assert await events.through("run_end") == whole[3:]
    async with operator.events("/api/threads/t/events?type=custom&type=run_end") as events:
        assert [each["type"] for each in await events.through("run_end")] == ["custom", "run_end"]


async def test_a_cursor_whose_events_were_dropped_is_gone(operator, checkpointer, clock):
    started = await operator.start("internal", amount=5, then="x")
    await operator.reach("done")
    clock.advance(2 * 86_400)
    await checkpointer.prune()
    problem(await operator.get(f"/api/threads/t/events?after={started['cursor'] + 1}"), 410, "cursor")


async def test_a_graph_that_does_not_publish_streams_its_status(starter, assignee):
    await starter.start("quiet", amount=5, then="vote")
    path = await asked(assignee)
    async with starter.events("/api/threads/t/events") as events:
        assert await events.next() == {"type": "status", "thread_id": "t", "status": "interrupted"}
        await assignee.submit(path, {"answer": "yes"})
        while (await events.next())["status"] != "done":
            pass


@pytest.mark.parametrize("graph", ["claim", "quiet"])
async def test_a_stream_ends_with_its_thread_and_shows_nothing_of_the_next(clients, starter, checkpointer, graph):
    await starter.start(graph, amount=5, then="x")
    cursor = (await starter.reach("done"))["cursor"]
    async with starter.events(f"/api/threads/t/events?after={cursor}") as events:
        await checkpointer.delete_thread("t")
        await clients["stranger"].start(graph, amount=5, then="vote")
        assert [each.get("status") for each in await events.rest()] in ([], ["done"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda store: Public(claim, input=["amonut"]), "input= names 'amonut'"),
        (lambda store: Public(claim, output="outcomes"), "output= names 'outcomes'"),
        (lambda store: Public(claim, events=["state"]), "events= names 'state'"),
        (lambda store: Public(claim, message="prompt"), "must be a function"),
        (lambda store: create_app([claim, Public(claim)], store, authenticate=authenticate), "two graphs"),
        (lambda store: create_app([], store, authenticate=authenticate), "at least one"),
        (lambda store: create_app(claim, store, authenticate=None), "authenticate="),
        (lambda store: create_app(claim, "sqlite://", authenticate=authenticate), "Checkpointer"),
    ],
)
def test_a_wrong_argument_is_named(make, words):
    with pytest.raises(ArgumentError, match=words):
        make(InMemoryCheckpointer())
