"""The service over real HTTP, with a payment provider that the test controls."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import httpx
import pytest
import sqlalchemy as sa

from examples.refunds.payments import create_engine
from examples.refunds.people import SignIn
from examples.refunds.service import create_service
from examples.refunds.workflow import Deps
from ilmek_sql import SQLCheckpointer
from tests.support.clock import lapse
from tests.support.graphs import until
from tests.support.processes import child
from tests.support.servers import serving

CLAIM = {"order_id": "A-1", "amount": "19.99", "reason": "Broken"}
SIGN_IN = SignIn("secret")


class Provider:
    def __init__(self):
        self.keys, self.failures = [], 0
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def pay_out(self, order_id, amount, *, idempotency_key):
        self.keys.append(idempotency_key)
        await self.may_answer.wait()
        if len(self.keys) <= self.failures:
            raise ConnectionError("the reply was lost")
        return "receipt-1"


class Client:
    def __init__(self, server, http):
        self.server, self.http = server, http

    async def call(self, path, body=None, user="support-1", key=None):
        headers = {"cookie": f"refunds={SIGN_IN.codes.get(user, user)}"} | ({"idempotency-key": key} if key else {})
        return await self.http.request(
            "GET" if body is None else "POST", f"/refunds/api/{path}", json=body, headers=headers
        )

    async def claim(self, user="support-1", key=None, thread_id="r", **changes):
        return await self.call(
            "graphs/refund/runs", {"input": {"claim": CLAIM | changes}, "thread_id": thread_id}, user, key
        )

    async def question(self):
        async def inbox():
            return (await self.call("pending", user="operator")).json()["items"]

        [question] = await until(inbox)
        return question

    async def answer(self, question, user, approve=True, key=None):
        return (
            await self.call(f"pending/{question['token']}", {"answer": {"approve": approve}}, user, key)
        ).status_code

    async def approve_twice(self):
        await self.claim()
        for user in ("approver-1", "approver-2"):
            assert await self.answer(await self.question(), user) == 202

    async def ending(self):
        """The state, as the requester sees it."""

        async def ended():
            thread = (await self.call("threads/r")).json()
            return thread["status"] in ("done", "cancelled") and thread["state"]

        return await until(ended)


@asynccontextmanager
async def service(database_url, provider, time_allowed=timedelta(hours=1)):
    async with (
        serving(create_service(database_url, Deps(provider, time_allowed), SIGN_IN)) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        yield Client(server, http)


@pytest.fixture
async def provider():
    return Provider()


@pytest.fixture
async def client(database_url, provider):
    async with service(database_url, provider) as client:
        yield client
        provider.may_answer.set()


async def test_repeats_make_one_refund_one_approval_and_one_payout(client, provider, payouts):
    replies = await asyncio.gather(*(client.claim(key="claim") for _ in range(5)))
    assert [reply.status_code for reply in replies] == [202] * 5
    first = await client.question()
    assert await asyncio.gather(*(client.answer(first, "approver-1", key="yes") for _ in range(5))) == [202] * 5
    second = await client.question()
    assert abs(datetime.fromisoformat(second["deadline"]) - datetime.fromisoformat(first["deadline"])) < timedelta(
        minutes=1
    )
    assert await client.answer(first, "approver-2") == 409
    assert [await client.answer(second, user) for user in ("approver-1", "support-1", "operator")] == [403, 404, 403]
    assert provider.keys == []

    assert await client.answer(second, "approver-2") == 202
    assert (await client.ending())["outcome"] == "Paid 19.99"
    assert (len(provider.keys), payouts()) == (1, [("A-1", 1999)])


async def test_nobody_approves_their_own_claim(client):
    await client.claim("approver-1")
    assert await client.answer(await client.question(), "approver-1") == 403


async def test_more_input_neither_changes_a_claim_nor_pays_it_again(client, provider, payouts):
    await client.approve_twice()
    paid = await client.ending()
    assert (await client.claim(amount="5000")).status_code == 422
    assert (await client.call("graphs/refund/runs", {"thread_id": "r"})).status_code == 202
    assert await client.ending() == paid
    assert (len(provider.keys), payouts()) == (1, [("A-1", 1999)])


async def test_one_rejection_ends_it(client, provider, payouts):
    await client.claim()
    await client.answer(await client.question(), "approver-1")
    await client.answer(await client.question(), "approver-2", approve=False)
    state = await client.ending()
    assert (state["progress"], state["outcome"]) == (["Approved by approver-1"], "Rejected by approver-2")
    assert provider.keys == payouts() == []


async def test_a_refund_expires(database_url, provider, payouts):
    async with service(database_url, provider, timedelta(milliseconds=50)) as client:
        await client.claim()
        assert (await client.ending())["outcome"] == "Expired before two people approved"
    assert provider.keys == payouts() == []


async def test_the_requester_can_withdraw_a_claim(client, provider):
    await client.claim()
    await client.question()
    await client.call("threads/r/stop", {})
    assert (await client.ending())["outcome"] == "Withdrawn"
    assert provider.keys == []


@pytest.mark.parametrize("lost_replies", [0, 1])
async def test_money_that_has_gone_is_booked_though_the_claim_is_withdrawn(client, provider, payouts, lost_replies):
    provider.failures = lost_replies
    provider.may_answer.clear()
    await client.approve_twice()
    await until(lambda: provider.keys)
    await client.call("threads/r/stop", {})
    provider.may_answer.set()
    assert (await client.ending())["outcome"] == "Paid 19.99"
    assert (len(set(provider.keys)), payouts()) == (1, [("A-1", 1999)])


async def test_a_shutdown_waits_for_the_payout_under_way(database_url, provider, payouts):
    provider.may_answer.clear()
    async with service(database_url, provider) as client:
        await client.approve_twice()
        await until(lambda: provider.keys)
        client.server.should_exit = True
        await until(lambda: any(task.cancelling() for task in asyncio.all_tasks() if "Worker" in repr(task.get_coro())))
        provider.may_answer.set()
    assert (len(provider.keys), payouts()) == (1, [("A-1", 1999)])


async def pay_and_die(database_url, moment):
    def reached(now):
        if now == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    class Paying:
        async def pay_out(self, order_id, amount, *, idempotency_key):
            print(idempotency_key)
            reached("sending")
            return "receipt-1"

    @sa.event.listens_for(sa.Engine, "after_cursor_execute")
    def after_statement(connection, cursor, statement, *rest):
        if statement.startswith("INSERT INTO payouts"):
            reached("booking")

    async with service(database_url, Paying()) as client:
        await client.approve_twice()
        await asyncio.Event().wait()


@pytest.mark.long
@pytest.mark.parametrize("moment", ["sending", "booking"])
async def test_a_hard_kill_in_the_middle_of_the_payout_pays_and_books_once(database_url, provider, payouts, moment):
    async with child(pay_and_die, database_url, moment) as process:
        key = await process.line()
        assert await process.wait() == -signal.SIGKILL
    assert payouts() == []
    async with SQLCheckpointer(database_url) as checkpointer:
        await lapse(checkpointer, "r")
    async with service(database_url, provider) as client:
        assert (await client.ending())["outcome"] == "Paid 19.99"
    assert provider.keys == ([key] if moment == "sending" else [])  # a call in flight repeats, with its first key
    assert payouts() == [("A-1", 1999)]


async def test_a_lost_reply_is_retried_with_the_same_key(client, provider, payouts):
    provider.failures = 1
    await client.approve_twice()
    assert (await client.ending())["receipt"] == "receipt-1"
    first, second = provider.keys
    assert first == second
    assert payouts() == [("A-1", 1999)]


async def test_bad_requests_store_nothing(client):
    for change in [
        {"amount": "0"},
        {"amount": "1.001"},
        {"amount": "NaN"},
        {"amount": "1e30"},
        {"order_id": "A\0"},
        {"reason": ""},
        {"reason": "x" * 2001},
    ]:
        assert (await client.claim(**change)).status_code == 422, change
    approved = {"input": {"claim": CLAIM, "approvers": ["approver-1"]}}
    assert (await client.call("graphs/refund/runs", approved)).status_code == 403
    assert (await client.claim("not-a-code")).status_code == 401
    assert (await client.http.get("/sign-in/approver-1")).status_code == 401
    assert (await client.call("threads", user="operator")).json()["items"] == []


def test_a_hosted_databases_url_is_understood():
    url = create_engine("postgres://shop@localhost/refunds?sslmode=require").url
    assert (url.drivername, dict(url.query)) == ("postgresql+asyncpg", {"ssl": "require"})
