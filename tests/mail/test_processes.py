"""Signals, second messages and children across real processes, some of which are killed.

`ILMEK_TEST_SCALE=0.1` runs a tenth of the threads and children.
"""

import asyncio
import contextlib
import itertools
import os
import random
from collections import Counter

import pytest
from procrastinate.schema import SchemaManager

from ilmek import get_thread, run
from ilmek_sql import SQLCheckpointer
from tests.chaos.ledger import Ledger
from tests.mail import programs
from tests.stopping.driving import url
from tests.support.databases import query
from tests.support.graphs import until
from tests.support.processes import child

__all__ = ["url"]

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

SCALE = float(os.environ.get("ILMEK_TEST_SCALE", "1"))


class Workers(contextlib.AsyncExitStack):
    def __init__(self, *arguments):
        super().__init__()
        self._arguments, self._processes, self._chance = arguments, [], random.Random(1)

    async def start(self, count):
        started = [await self.enter_async_context(child(programs.work, *self._arguments)) for _ in range(count)]
        for process in started:
            await process.expect("ready")
        self._processes += started

    async def replace_one(self):
        process = self._processes.pop(self._chance.randrange(len(self._processes)))
        assert process.returncode is None
        process.kill()
        await process.wait()
        await self.start(1)


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(tmp_path / "ledger")) as ledger:
        ledger.path = tmp_path / "ledger"
        yield ledger


async def while_it_moves(progress, goal):
    """Wait until `await progress()` has reached the goal. It may stand still for a minute at most."""
    seen, still = None, 0
    while (now := await progress()) < goal:
        seen, still = now, still + 1 if now == seen else 0
        assert still < 300, f"stuck at {now} of {goal}"
        await asyncio.sleep(0.2)


async def count(checkpointer, graph, status=None):
    stats = await checkpointer.stats()
    return sum(each.count for each in stats if each.graph == graph and status in (None, each.status))


async def test_ten_thousand_signals_are_each_taken_once_and_in_their_senders_order(url, ledger):
    threads, senders, rounds = round(500 * SCALE), 4, 5

    async def taken():
        return (await asyncio.to_thread(query, url, "SELECT count(*) FROM ilmek_signals WHERE state = 'taken'"))[0][0]

    async with SQLCheckpointer(url) as checkpointer, Workers(url, ledger.path) as workers:
        await checkpointer.threads()  # creates the tables
        sending = [
            await workers.enter_async_context(child(programs.send, url, n, threads, rounds)) for n in range(senders)
        ]
        for process in sending:
            assert await process.line(300) == "sent"
        await workers.start(3)
        for thread in range(threads):
            on = {"thread_id": f"tally-{thread}", "checkpointer": checkpointer}
            await run(programs.TALLY, {"expected": senders * rounds}, **on).submit()
            for process in sending if thread == threads // 2 else ():
                process.tell()
        for share in (0.3, 0.5, 0.7):
            await while_it_moves(taken, share * threads * senders * rounds)
            await workers.replace_one()
        assert [await process.wait(600) for process in sending] == [0] * senders
        await while_it_moves(taken, threads * senders * rounds)
        await while_it_moves(lambda: count(checkpointer, "tally", "done"), threads)
        for thread in range(threads):
            got = (await checkpointer.stored_state(f"tally-{thread}"))["got"]
            assert sorted(got, key=lambda signal: signal[0]) == [
                *map(list, itertools.product(range(senders), range(rounds)))
            ]


async def test_forty_messages_each_run_once_and_in_the_order_accepted(url, ledger):
    notes = []

    def replies():
        notes.extend(ledger.news())
        return [note for note in notes if note["kind"] == "reply"]

    async with SQLCheckpointer(url) as checkpointer, Workers(url, ledger.path) as workers:
        on = {"thread_id": "t", "checkpointer": checkpointer}
        await run(programs.CHAT, {"log": ["hold"]}, **on).submit()
        await workers.start(1)
        await until(replies)
        sending = [
            await workers.enter_async_context(child(programs.enqueue, url, n, 10, ledger.path)) for n in range(4)
        ]
        assert [await process.wait(120) for process in sending] == [0] * 4
        await workers.replace_one()
        ledger.note("go on", "t")
        await until(lambda: len(replies()) >= 15, 120)
        await workers.replace_one()
        await workers.start(1)
        await while_it_moves(lambda: count(checkpointer, "chat", "done"), 1)
        log = (await get_thread(programs.CHAT, **on)).state.log
    messages = log[::2]
    assert log[1::2] == [f"re {message}" for message in messages]
    assert len(set(messages)) == len(messages) == len({note["key"] for note in replies()}) == 41
    assert len(replies()) <= 41 + 2  # the step in flight at each kill
    accepted = {note["message"]: note for note in notes if note["kind"] == "accepted"}
    for earlier, later in itertools.combinations(messages[1:], 2):
        assert accepted[earlier]["sent_at"] < accepted[later]["at"]


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "fleet"])
async def test_a_thousand_children_are_each_made_once_at_a_linear_cost(request, engine, ledger):
    url, children = request.getfixturevalue("sqlite_url" if engine == "sqlite" else "postgres_url"), round(1000 * SCALE)
    if engine == "fleet":
        query(url, SchemaManager.get_schema())
    async with SQLCheckpointer(url) as checkpointer, Workers(url, ledger.path, *[url] * (engine == "fleet")) as workers:
        on = {"thread_id": "t", "checkpointer": checkpointer}
        await run(programs.PARENT, {"n": children}, **on).submit()
        await workers.start(3)
        for share in (0.2, 0.6):
            await while_it_moves(lambda: count(checkpointer, "child"), share * children)
            await workers.replace_one()
        await while_it_moves(lambda: count(checkpointer, "parent", "sleeping"), 1)
        await while_it_moves(lambda: count(checkpointer, "child", "sleeping"), children // 2)
        waiting = await checkpointer.threads(graph="child", status="sleeping", limit=children)
        kills = random.Random(2).sample(range(len(waiting)), 3)
        for number, info in enumerate(waiting):
            await checkpointer.deliver(info.thread_id, "go", None)
            if number in kills:
                await workers.replace_one()
        await while_it_moves(lambda: count(checkpointer, "child", "done"), children)
        await while_it_moves(lambda: count(checkpointer, "parent", "done"), 1)
        assert (await get_thread(programs.PARENT, **on)).state.log == [str(n**2) for n in range(children)]
        assert await count(checkpointer, "child") == await count(checkpointer, "child", "done") == children
        entries = await checkpointer.read_entries((await checkpointer.read_thread("t")).thread.uid)
    kinds, passes = Counter(entry.kind.rstrip("+") for entry in entries), len(ledger.news())
    print(f"{passes} passes, {len(entries)} entries, {sum(len(entry.value) for entry in entries)} bytes")
    assert kinds["joining"] >= children // 2
    assert kinds["step"] == kinds["joined"] == children
    assert len(entries) <= 3 * children + 100 and passes <= 30
