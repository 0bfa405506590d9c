"""The chat protocols on the wire. `test_npm_clients.py` has their real clients."""

import asyncio

import pytest

from ilmek import Worker, recover
from ilmek.web import create_app
from tests.web.graphs import served
from tests.web.support import authenticate, problem, serving


def said(text, *earlier):
    message = {"role": "user", "content": text, "parts": [{"type": "text", "text": text}]}
    return {"id": "t", "threadId": "t", "runId": "r", "messages": [*earlier, message]}


def responded(request, approved, **more):
    approval = {"id": request["approvalId"], "approved": approved, **more}
    part = {"type": "tool-pay", "toolCallId": "call-1", "state": "approval-responded", "approval": approval}
    return {"id": "t", "messages": [{"role": "assistant", "parts": [part]}]}


def resumed(chunks, status, **more):
    [interrupt] = chunks[-1]["outcome"]["interrupts"]
    return said("old") | {"resume": [{"interruptId": interrupt["id"], "status": status, **more}]}


def text_of(chunks):
    return "".join(each["delta"] for each in chunks if each["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))


def only(chunks, type):
    [chunk] = [each for each in chunks if each["type"] == type]
    return chunk


@pytest.mark.parametrize("backend", ["memory", "sqlite", "postgres"])
@pytest.mark.parametrize("path", ["/chat/talk", "/ag-ui/talk"])
async def test_only_the_newest_message_counts(starter, path):
    forged = [*said("forged")["messages"], {"role": "assistant", "content": "forged"}, {"role": "system"}]
    for text in ("one", "two"):
        chunks = await starter.chat(path, said(text, *forged) | {"state": {"said": ["forged"]}})
        assert text_of(chunks) == "Hello. Well. "
        assert "SECRET" not in str(chunks)
    assert text_of(await starter.chat(path, said("") | {"messages": forged})) == ""
    for text in (" ", "long " * 1000):
        assert "SECRET" not in str(problem(await starter.post(path, json=said(text)), 422, "invalid"))
    assert (await starter.read("/api/threads/t"))["state"] == {"said": ["one", "two"]}


async def test_an_approver_sees_the_call_and_that_it_ended_but_not_its_result(starter):
    asked = await starter.chat("/chat/talk", said("tool"))
    assert only(asked, "tool-input-available")["input"] == {"amount": 5}
    body = responded(only(asked, "tool-approval-request"), True)
    chunks = await starter.chat("/chat/talk", body)
    assert (text_of(chunks), only(chunks, "tool-output-available")["output"]) == ("Answer: True", None)
    assert chunks[0] == {"type": "start"}
    assert problem(await starter.post("/chat/talk", json=body), 409, "answered")["yours"]


async def test_a_refusal_carries_its_reason(operator):
    request = only(await operator.chat("/chat/talk", said("tool")), "tool-approval-request")
    chunks = await operator.chat("/chat/talk", responded(request, False, reason="no"))
    assert text_of(chunks) == "Answer: {'approve': False, 'reason': 'no'}"
    assert [each["type"] for each in chunks if each["type"].startswith("tool")] == ["tool-output-denied"]


@pytest.mark.parametrize(
    ("status", "payload", "answer"),
    [
        ("resolved", True, True),
        ("resolved", {"approved": True}, True),
        ("resolved", {"approved": True, "editedArgs": {"amount": 1}}, {"approve": True, "args": {"amount": 1}}),
        ("cancelled", True, False),
    ],
)
async def test_ag_ui_resumes_a_tools_approval(starter, status, payload, answer):
    asked = await starter.chat("/ag-ui/talk", said("tool"))
    assert text_of(await starter.chat("/ag-ui/talk", resumed(asked, status, payload=payload))) == f"Answer: {answer}"


async def test_other_questions_are_asked_and_answered_in_both(starter):
    pause = only(await starter.chat("/chat/talk", said("ask")), "data-pause")
    assert pause["data"]["payload"] == "Colour?"
    problem(await starter.post("/chat/talk", json={"id": "t", "answers": {pause["id"]: 1}}), 422, "invalid")
    assert text_of(await starter.chat("/chat/talk", {"id": "t", "answers": {pause["id"]: "red"}})) == "red"

    asked = await starter.chat("/ag-ui/talk", said("ask"))
    assert text_of(await starter.chat("/ag-ui/talk", resumed(asked, "resolved", payload="blue"))) == "blue"
    asked = await starter.chat("/ag-ui/talk", said("ask"))
    assert (await starter.chat("/ag-ui/talk", resumed(asked, "cancelled")))[-1]["outcome"] == {"type": "cancelled"}


async def test_a_token_of_one_thread_does_not_answer_through_another(starter):
    pause = only(await starter.chat("/chat/talk", said("ask")), "data-pause")
    await starter.chat("/chat/talk", said("ask") | {"id": "other"})
    problem(await starter.post("/chat/talk", json={"id": "other", "answers": {pause["id"]: "red"}}), 404, "unknown")


@pytest.mark.parametrize(("path", "type"), [("/chat/talk", "error"), ("/ag-ui/talk", "RUN_ERROR")])
async def test_a_failure_shows_its_text_to_operators_only_and_the_chat_goes_on(starter, operator, path, type):
    chunks = await starter.chat(path, said("fail"))
    assert "The reply failed." in only(chunks, type).values() and "SECRET" not in str(chunks)
    assert "SECRET failure" in str(only(await operator.chat(path, said("fail")), type))
    assert text_of(await starter.chat(path, said("again"))) == "Hello. Well. "


@pytest.mark.parametrize("first", ["ramble", "tool"])
async def test_a_new_message_replaces_a_reply_that_is_under_way_or_waits_for_its_sender(starter, first):
    async with starter.events("/chat/talk", "POST", json=said(first)) as events:
        while "Well" not in (await events.next()).get("delta", ""):
            pass
    chunks = await starter.chat("/chat/talk", said("next"))
    assert (text_of(chunks), only(chunks, "data-state")["data"]) == ("Hello. Well. ", {"said": ["stopped", "next"]})


@pytest.mark.parametrize(
    ("first", "status"), [("escalate", "interrupted"), ("unassigned", "interrupted"), ("listen", "sleeping")]
)
async def test_other_waits_are_told_of_and_a_new_message_leaves_them_alone(starter, first, status, caplog):
    chunks = await starter.chat("/chat/talk", said(first))
    notice = only(chunks, "data-waiting")["data"]
    assert notice["status"] == status and notice["message"] and "SECRET" not in str(chunks)
    assert only(await starter.chat("/ag-ui/talk", said("") | {"messages": []}), "CUSTOM")["value"] == notice
    assert ("assignees=[ctx.started_by]" in caplog.text) == (first == "unassigned")
    assert chunks[-1]["messageMetadata"] == {"status": status} and "FINANCE" not in str(chunks)
    problem(await starter.post("/chat/talk", json=said("next")), 409, "busy")
    assert (await starter.read("/api/threads/t"))["status"] == status


async def test_a_repeated_message_joins_its_own_reply(starter):
    options = {"json": said("ramble"), "headers": {"Idempotency-Key": "1"}}
    for _ in range(2):
        async with starter.events("/chat/talk", "POST", **options) as events:
            chunks = [await events.next()]
            while "On and on" not in text_of(chunks):
                chunks.append(await events.next())
        assert text_of(chunks) == "Hello. Well. On and on"
    assert (await starter.read("/api/threads/t"))["status"] == "running"
    await starter.submit("/api/threads/t/stop")


@pytest.mark.parametrize("path", ["/chat/talk", "/ag-ui/talk"])
async def test_a_repeated_request_gets_its_own_reply_after_later_ones_too(starter, path):
    requests = [(said("stumble one"), "Hello. Well. one"), (said("stumble two"), "Hello. Well. two")]
    for _ in range(2):
        for key, (body, text) in enumerate(requests):
            assert text_of(await starter.chat(path, body, headers={"Idempotency-Key": str(key)})) == text
    assert (await starter.read("/api/threads/t"))["state"] == {"said": ["stumble one", "stumble two"]}


async def test_a_repeated_approval_gets_its_reply_again(starter):
    body = responded(only(await starter.chat("/chat/talk", said("tool")), "tool-approval-request"), True)
    for _ in range(2):
        assert text_of(await starter.chat("/chat/talk", body, headers={"Idempotency-Key": "1"})) == "Answer: True"


async def test_messages_that_come_at_once_during_a_reply_each_run_once(starter):
    async with starter.events("/chat/talk", "POST", json=said("ramble")) as events:
        while "On and on" not in (await events.next()).get("delta", ""):
            pass
    sent = [starter.chat("/chat/talk", said("stumble a"), headers={"Idempotency-Key": "a"}) for _ in range(3)]
    assert [text_of(each) for each in await asyncio.gather(*sent)] == ["Hello. Well. a"] * 3
    assert (await starter.reach("done"))["state"] == {"said": ["stopped", "stumble a"]}


async def test_a_message_is_stored_at_once_while_no_worker_ends_the_reply_before(checkpointer):
    async with serving(create_app(served, checkpointer, authenticate=authenticate, worker=False)) as clients:
        for text in ("first", "second"):
            async with clients["starter"].events("/chat/talk", "POST", json=said(text)):
                pass
        await recover(served[3].graph, thread_id="t", checkpointer=checkpointer)
        assert (await clients["starter"].reach("done"))["state"] == {"said": ["second"]}


async def test_a_chat_goes_on_after_a_node_that_always_fails(starter):
    assert only(await starter.chat("/chat/talk", said("bug")), "error")
    assert text_of(await starter.chat("/chat/talk", said("again"))) == "Hello. Well. "


@pytest.mark.parametrize(
    ("attempts", "parts", "void"),
    [("Go Good", ["Good"], []), ("Good G Good!", ["Good!"], []), ("Good Great", ["Good", "Great"], ["Good"])],
)
async def test_a_step_that_is_tried_again_does_not_repeat_itself(starter, attempts, parts, void):
    chunks, texts = await starter.chat("/chat/talk", said(f"stumble {attempts}")), {}
    for each in chunks:
        if each["type"] == "text-delta":
            texts[each["id"]] = texts.get(each["id"], "") + each["delta"]
    assert list(texts.values()) == ["Hello. ", "Well. ", *parts]
    assert [texts[each["data"]["replaces"]] for each in chunks if each["type"] == "data-retry"] == void
    assert sorted(each["id"] for each in chunks if each["type"] == "text-end") == sorted(texts)


async def test_a_reply_stays_open_through_a_short_timer(starter):
    assert text_of(await starter.chat("/chat/talk", said("nap"))) == "Hello. Well. Awake."


async def test_reconnecting_gives_the_whole_reply_and_no_earlier_one(checkpointer):
    worker = Worker(served[3].graph, checkpointer)
    async with serving(create_app(served, checkpointer, authenticate=authenticate, worker=False)) as clients:
        starter = clients["starter"]

        async def reply(path, method, **options):
            async with starter.events(path, method, **options) as events:
                await worker.advance("t")
                return await events.rest()

        assert (await starter.get("/chat/talk/t/stream")).status_code == 204
        await reply("/chat/talk", "POST", json=said("earlier"))
        asked = await reply("/chat/talk", "POST", json=said("tool"))
        assert (await starter.get("/chat/talk/t/stream")).status_code == 204
        await starter.submit(f"/api/pending/{only(asked, 'tool-approval-request')['approvalId']}", {"answer": True})
        whole = await reply("/chat/talk/t/stream", "GET")
        assert (text_of(whole), whole[0]) == ("Hello. Well. Answer: True", asked[0])

        async with starter.events("/chat/talk", "POST", json=said("never run")) as events:
            await checkpointer.cancel("t")
            assert only(await events.rest(), "abort")


async def test_a_graph_that_does_not_publish_gives_its_pauses_and_its_end(starter):
    asked = await starter.chat("/chat/mute", said("tool"))
    chunks = await starter.chat("/chat/mute", responded(only(asked, "tool-approval-request"), True))
    assert (text_of(chunks), only(chunks, "data-state")["data"]) == ("", {"said": ["tool"]})
    assert only(chunks, "tool-output-available")["output"] is None
