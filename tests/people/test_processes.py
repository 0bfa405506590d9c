"""People in processes of their own race for a four-eyes approval."""

import json
import random
import sys
import time
from contextlib import AsyncExitStack

import pytest

from ilmek import Actor, ResumeError, resume_keyed, run
from ilmek_sql import SQLCheckpointer
from tests.people.payments import FOUR_EYES, ONE, TWO
from tests.sql.conftest import pooled_url, shared_pooler  # noqa: F401  fixtures
from tests.support.processes import child

ROUNDS = 15


async def approver(url, payments):
    """Each line has a name, a token, and the instant at which to answer it. The reply is "taken", or why not."""

    def pay(thread_id: str) -> None:
        with open(payments, "a") as file:
            print(thread_id, file=file)

    async with SQLCheckpointer(url) as checkpointer:
        print("ready", flush=True)
        while line := sys.stdin.readline():
            name, token, instant = json.loads(line)
            on = {"thread_id": (await checkpointer.find_pause(token)).thread_id, "checkpointer": checkpointer}
            time.sleep(max(instant - time.time(), 0))
            try:
                await resume_keyed(FOUR_EYES, {token: True}, by=Actor(name, ["finance"]), deps=pay, **on)
                print("taken", flush=True)
            except ResumeError as error:
                print(error.reason, flush=True)


@pytest.mark.parametrize("database", ["sqlite", "postgres", "pooled"])
async def test_two_people_racing_and_one_person_trying_twice(database, request, tmp_path):
    url, payments, chance = request.getfixturevalue(f"{database}_url"), tmp_path / "payments", random.Random(0)
    async with AsyncExitStack() as stack:
        checkpointer = await stack.enter_async_context(SQLCheckpointer(url))
        processes = [await stack.enter_async_context(child(approver, url, payments)) for _ in range(3)]
        for process in processes:
            await process.expect("ready")

        async def at_once(pause, *names):
            start = time.time() + 0.01
            for process, name in zip(processes, names, strict=True):
                process.tell(json.dumps([name, pause.token, start + chance.choice([0, 0, 0.002])]))
            return [await process.line() for process in processes]

        for number in range(ROUNDS):
            [first] = (await run(FOUR_EYES, by="clerk", thread_id=str(number), checkpointer=checkpointer)).pending
            names = chance.sample([ONE.id, ONE.id, TWO.id], 3)
            replies = await at_once(first, *names)
            assert sorted(replies) == ["answered", "answered", "taken"]
            winner, other = (ONE, TWO) if names[replies.index("taken")] == ONE.id else (TWO, ONE)

            assert await checkpointer.pending(actor=winner) == []
            [second] = await checkpointer.pending(actor=other)
            assert await at_once(second, winner.id, winner.id, "clerk") == ["forbidden"] * 3
            again, *replies = await at_once(second, winner.id, other.id, other.id)
            assert again in ("forbidden", "answered") and sorted(replies) == ["answered", "taken"]

            assert (await checkpointer.stored_state(str(number)))["log"] == [winner.id, other.id]
            assert [entry.by for entry in await checkpointer.journal(str(number))] == [
                "clerk",
                winner.id,
                other.id,
                None,
            ]
    assert payments.read_text().split() == [str(number) for number in range(ROUNDS)]
