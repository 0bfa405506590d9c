"""On PostgreSQL, concurrent calls share statements, and each ends as it would have alone."""

import asyncio
import itertools
import random

import pytest

from ilmek import InMemoryCheckpointer, StorageError, Worker, get_thread, resume, run
from ilmek.storage import Transition
from ilmek.storage.commits import commit, next_revision
from ilmek.storage.details import details_of, with_details
from ilmek.testing.samples import AWKWARD, a_checkpoint, a_pause, a_thread, an_entry, create, next_of, open_pauses
from ilmek_sql import SQLCheckpointer
from ilmek_sql.postgres.connection import Connection
from tests.operating.support import in_background
from tests.sql.helpers import waiting_for_locks
from tests.support.databases import connect, query
from tests.support.graphs import one_node, until
from tests.support.proxy import Proxy

UIDS = range(1, 13)


@pytest.fixture
def backend():
    return "postgres"


@pytest.fixture
async def rows(checkpointer):
    return {uid: await create(checkpointer, a_thread(uid), checkpoints=[a_checkpoint(1)]) for uid in UIDS}


def commits(url, table):
    return query(url, f"SELECT count(DISTINCT xmin::text) FROM {table}")[0][0]


def any_write(source, uid, row, number):
    """A function from a backend to one write, which may well be refused."""
    entries = [an_entry(number * 3 + n, value=AWKWARD) for n in range(source.randrange(3))]
    checkpoints = [a_checkpoint(number + 1, state=AWKWARD, is_snapshot=True)] * (row is None or source.random() < 0.5)
    if row is not None and source.random() < 0.4:
        lease = source.choice(["held", "held", "other"])
        return lambda backend: backend.write_append(uid, lease, entries, *checkpoints)
    new = a_thread(uid) if row is None or source.random() < 0.1 else next_of(row, error=AWKWARD, updated_at=number)
    new = new._replace(lease=source.choice(["held", None]), due_at=number)
    new = with_details(new, started_by=source.choice(["", AWKWARD]))
    opened, closed = [a_pause(f"{uid:02}{number:02}", document=AWKWARD)], [f"{uid:02}{number - 1:02}"]
    parts = [part * source.randrange(2) for part in (opened, closed)]
    transition = Transition(new, checkpoints, entries, *parts, source.choice([None, f"r{number}"]))
    return lambda backend: backend.write_transition(transition)


async def contents(backend, request_id):
    states = await asyncio.gather(*(backend.read_state(f"t{uid}", request_id=request_id) for uid in UIDS))
    threads = [(row._replace(due_at=bool(row.lease) or row.due_at), details_of(row)) for _, row, *_ in states]
    return threads, [state[2:] for state in states], await open_pauses(backend)


@pytest.mark.parametrize("seed", range(3))
async def test_shared_writes_and_reads_agree_with_the_backend_in_memory(checkpointer, storage_url, seed):
    source, model = random.Random(seed), InMemoryCheckpointer()
    await checkpointer.read_thread("connect")
    for number in range(20):
        writes = [any_write(source, uid, (await model.read_thread(f"t{uid}")).thread, number) for uid in UIDS]
        assert await asyncio.gather(*(write(checkpointer) for write in writes)) == [await w(model) for w in writes]
        assert await contents(checkpointer, f"r{number}") == await contents(model, f"r{number}")
    assert commits(storage_url, "ilmek_journal") <= 2 * 20


@pytest.mark.parametrize(("writers", "statements"), [(7, 1), (12, 2)])
async def test_a_crowd_that_finds_the_server_idle_goes_in_two_halves(
    checkpointer, storage_url, rows, writers, statements
):
    assert all(await asyncio.gather(*(checkpointer.write_append(uid, "held", [an_entry(1)]) for uid in UIDS[:writers])))
    assert commits(storage_url, "ilmek_journal") == statements


async def test_of_several_writes_to_one_thread_one_wins(checkpointer, rows):
    revised = [Transition(next_of(rows[1]), entries=[an_entry(seq)]) for seq in range(5)]
    created = [Transition(a_thread(uid, thread_id="new"), entries=[an_entry(1)]) for uid in range(100, 105)]
    outcomes = await asyncio.gather(*map(checkpointer.write_transition, [*revised, *created]))
    assert [entry.seq for entry in await checkpointer.read_entries(1)] == [n for n in range(5) if outcomes[n]]
    assert [bool(await checkpointer.read_entries(uid)) for uid in range(100, 105)] == outcomes[5:]
    assert (sum(outcomes[:5]), sum(outcomes[5:])) == (1, 1)


@pytest.mark.parametrize(
    ("lock", "outcome"),
    [
        ("UPDATE ilmek_threads SET lease = 'other', revision = 2 WHERE uid = 1", False),
        ("SELECT FROM ilmek_threads WHERE uid = 1 FOR UPDATE", True),
        ("INSERT INTO ilmek_journal VALUES (1, 1, 1, '', '', '', '', 1)", True),
    ],
)
@pytest.mark.parametrize("is_append", [True, False])
async def test_a_write_that_must_wait_holds_up_no_other(checkpointer, storage_url, rows, lock, outcome, is_append):
    def write(uid):
        if is_append:
            return checkpointer.write_append(uid, "held", [an_entry(1)])
        return checkpointer.write_transition(Transition(next_of(rows[uid]), entries=[an_entry(1)]))

    with connect(storage_url) as other, other.transaction():
        other.execute(lock)
        stuck, *free = (asyncio.create_task(write(uid)) for uid in UIDS)
        assert all(await asyncio.gather(*free))
        await until(lambda: waiting_for_locks(storage_url))
        assert not stuck.done()
    assert await stuck is outcome
    assert bool(await checkpointer.read_entries(1)) is outcome


@pytest.mark.parametrize("value", ["\0", "\ud800"])
async def test_only_the_write_at_fault_fails(checkpointer, rows, value):
    writes = (checkpointer.write_append(uid, "held", [an_entry(1, value=value if uid == 1 else "1")]) for uid in UIDS)
    refused, *others = await asyncio.gather(*writes, return_exceptions=True)
    assert isinstance(refused, StorageError) and others == [True] * len(others)


async def test_a_cancelled_call_takes_no_other_with_it(checkpointer, rows):
    for turns in range(8):
        calls = [asyncio.create_task(checkpointer.write_append(uid, "held", [an_entry(turns)])) for uid in (1, 2, 3)]
        calls += [asyncio.create_task(checkpointer.read_state(f"t{uid}")) for uid in (4, 5, 6)]
        for _ in range(turns):
            await asyncio.sleep(0)
        calls.pop(3).cancel()
        calls.pop(0).cancel()
        found = await asyncio.gather(*calls)
        assert found[:2] == [True, True] and [each.thread.uid for each in found[2:]] == [5, 6]


async def test_each_transition_whose_shared_reply_was_lost_finds_that_it_committed(storage_url, rows):
    async def hang_up():
        lost.append(True)
        return True

    lost = []
    async with Proxy(storage_url) as proxy, SQLCheckpointer(proxy.url) as checkpointer:
        await checkpointer.read_thread("connect")
        proxy.on_reply(f"SELECT {len(UIDS) // 2}\0".encode(), hang_up)
        transitions = [Transition(next_revision(row, lease=None)) for row in rows.values()]
        assert all(await asyncio.gather(*(commit(checkpointer, each, by_run=True) for each in transitions)))
    assert lost and query(storage_url, "SELECT DISTINCT revision FROM ilmek_threads") == [(2,)]


async def test_runs_claims_signals_and_cancellations_at_once_lose_nothing_and_never_deadlock(
    checkpointer, make_checkpointer, effects, caplog, monkeypatch
):
    async def order(state, ctx):
        await ctx.step("order", effects.do, f"order {ctx.thread_id}")
        paid = await ctx.receive("paid")
        await ctx.step("ship", effects.do, f"ship {ctx.thread_id}")
        return {"n": paid}

    async def customer(number):
        await run(g, thread_id=str(number), checkpointer=checkpointer).submit()
        await asyncio.sleep(number % 7 / 200)
        await asyncio.gather(
            other.deliver(str(number), "paid", number), *([checkpointer.cancel(str(number))] if number % 5 == 0 else [])
        )

    async def have_ended():
        return all(each.status in ("done", "cancelled") for each in await checkpointer.threads())

    async def counted(connection, sql, arguments, timeout):
        shared.append("jsonb_array_elements" in sql)
        return await fetch(connection, sql, arguments, timeout)

    g, other, shared, fetch = one_node(order), make_checkpointer(), [], Connection.fetch
    monkeypatch.setattr(Connection, "fetch", counted)
    first, second = (Worker(g, each, concurrency=20, poll=0.02) for each in (checkpointer, other))
    async with in_background(first.serve()), in_background(second.serve()):
        await asyncio.gather(*map(customer, range(60)))
        await until(have_ended)
    for number in range(60):
        thread = await get_thread(g, thread_id=str(number), checkpointer=checkpointer)
        if number % 5 or thread.status == "done":
            assert (thread.status, thread.state.n, effects.count(f"ship {number}")) == ("done", number, 1)
    assert len(set(effects)) == len(effects) and any(shared)
    assert "deadlock" not in caplog.text


@pytest.mark.parametrize("has_committed", [False, True])
async def test_a_crowd_of_approvals_rides_out_a_fault_at_each_shared_write(checkpointer, monkeypatch, has_committed):
    async def approval(state, ctx):
        await ctx.step("order", effects.append, f"order {ctx.thread_id}")
        answer = await ctx.interrupt("Charge?")
        await ctx.step("charge", effects.append, f"charge {ctx.thread_id}")
        return {"n": answer}

    async def one(number):
        on = {"thread_id": f"{point}-{number}", "checkpointer": checkpointer}
        assert (await run(g, **on)).status == "interrupted"
        assert (await resume(g, number, **on)).state.n == number
        return [entry.key for entry in await checkpointer.journal(on["thread_id"])]

    async def faulty(connection, sql, arguments, timeout):
        if "jsonb_array_elements" not in sql or next(shared) != point:
            return await fetch(connection, sql, arguments, timeout)
        if has_committed:
            await fetch(connection, sql, arguments, timeout)
        raise ConnectionResetError

    g, fetch = one_node(approval), Connection.fetch
    monkeypatch.setattr(Connection, "fetch", faulty)
    await checkpointer.read_thread("connect")
    for point in itertools.count():
        effects, shared = [], itertools.count()
        assert await asyncio.gather(*map(one, range(10))) == [["order#0", "interrupt#0", "charge#0"]] * 10
        assert len(set(effects)) == len(effects) == 20 and not await checkpointer.pending()
        if next(shared) <= point:
            break
    assert point >= 4
