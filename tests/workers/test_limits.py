"""Limits on the runs that workers hold and start."""

import asyncio
from datetime import timedelta

import pytest

from ilmek import ArgumentError, Limit, StorageError, Worker, graph, run
from ilmek.storage import Claims
from tests.faults.tap import Tap
from tests.operating.support import FAR, ask, count, in_background, on, reaches, serving, status
from tests.operating.test_crash_pacing import stall
from tests.replay.support import Shop
from tests.support.clock import lapse
from tests.support.databases import query
from tests.support.graphs import Log, until
from tests.workers.support import Desk, after_some_polls, limited, submit
from tests.workers.test_turns import only_workers

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "Ğlobex 🧶" * 20}


async def holds(desk, *thread_ids):
    await until(lambda: desk.inside >= {*thread_ids})
    await after_some_polls()
    assert desk.inside == {*thread_ids}


async def test_concurrency_is_bounded_in_all_and_for_each_value(make_checkpointer, working):
    desk, checkpointer = Desk(), make_checkpointer()
    g = limited(desk.node, Limit(concurrency=2, per="tenant"), Limit(concurrency=5))
    await submit(g, checkpointer, "a1", "a2", "a3", labels=ACME)
    await submit(g, checkpointer, "none1", "none2")
    await submit(g, checkpointer, "none3", labels={"region": "eu"})
    async with working(g, checkpointer), working(g, make_checkpointer()):
        await holds(desk, "a1", "a2", "none1", "none2")
        await submit(g, checkpointer, "g1", "g2", labels=GLOBEX)
        await holds(desk, "a1", "a2", "none1", "none2", "g1")
        desk.open()
        await reaches(checkpointer, "done", "a3", "none3", "g2")
    assert max(desk.most[tenant] for tenant in ("acme", None)) == 2 and desk.most["all"] == 5


async def test_limits_on_two_labels_both_hold(checkpointer, working):
    desk = Desk()
    g = limited(desk.node, Limit(concurrency=1, per="tenant"), Limit(concurrency=1, per="bank"))
    for tenant, bank in ("ax", "ay", "bx", "by"):
        await submit(g, checkpointer, tenant + bank, labels={"tenant": tenant, "bank": bank})
    async with working(g, checkpointer, concurrency=3):
        await holds(desk, "ax", "by")


async def test_no_more_than_the_rate_start_in_a_period(checkpointer, clock, working):
    desk = Desk(is_open=True)
    g = limited(desk.node, Limit(rate=3, period=timedelta(hours=1), per="tenant"))

    async def have_begun(number):
        await until(lambda: len(desk.began) >= number)
        await after_some_polls()
        assert len(desk.began) == number

    async with working(g, checkpointer):
        await submit(g, checkpointer, "a", labels=ACME)
        await reaches(checkpointer, "done", "a")
        await checkpointer.delete_thread("a")
        clock.advance(1800)
        await submit(g, checkpointer, *"bcdefg", labels=ACME)
        await submit(g, checkpointer, "other", labels=GLOBEX)
        await have_begun(4)
        clock.advance(1801)  # only the first start has left the window
        await have_begun(5)
        clock.advance(1800)
        await have_begun(7)


async def test_a_worker_wakes_when_the_rate_allows(checkpointer, working):
    g = limited(count, Limit(rate=2, period=0.1))
    await submit(g, checkpointer, *"abcde")
    async with working(g, checkpointer, poll=FAR, sweep=60):
        await reaches(checkpointer, "done", *"abcde")


async def test_a_backlog_delays_no_other_tenant(checkpointer, working):
    desk = Desk(is_open=True)
    g = limited(desk.node, Limit(concurrency=100, per="tenant"))
    await submit(g, checkpointer, *(f"big{n}" for n in range(20)), labels=ACME)
    for tenant in "xyz":
        await submit(g, checkpointer, tenant, labels={"tenant": tenant})
    async with working(g, checkpointer, concurrency=1):
        await reaches(checkpointer, "done", "big19")
    assert desk.began[:5] == ["big0", *"xyz", "big1"]


@only_workers
async def test_every_tenant_is_reached_past_many_that_are_over_their_limit(checkpointer):
    desk = Desk(is_open=True)
    g = limited(desk.node, Limit(rate=1, period=FAR, per="tenant"))
    tenants = [f"t{n}" for n in range(320)]
    await asyncio.gather(*(submit(g, checkpointer, f"{t}a", f"{t}b", labels={"tenant": t}) for t in tenants))
    async with serving(g, checkpointer, concurrency=50, poll=FAR):
        await until(lambda: len(desk.began) >= len(tenants), timeout=60)
        await after_some_polls()
    assert sorted(desk.began) == sorted(f"{tenant}a" for tenant in tenants)


async def test_a_pause_frees_a_place_and_a_direct_run_takes_none(checkpointer, working):
    desk = Desk()

    async def node(state, ctx):
        await (ask if ctx.thread_id == "asks" else desk.node)(state, ctx)

    g = limited(node, Limit(concurrency=1))
    async with in_background(run(g, **on(checkpointer, "direct"))):
        await submit(g, checkpointer, "asks", "a", "b")
        async with working(g, checkpointer):
            await holds(desk, "direct", "a")
            assert await status(checkpointer, "asks") == "interrupted"
            assert await Worker(g, checkpointer).advance("b") is None
            await checkpointer.cancel("a")
            await holds(desk, "direct", "b")


async def test_a_crash_frees_a_place_for_its_thread_and_the_backlog(checkpointer, working):
    desk = Desk(is_open=True)
    g = limited(desk.node, Limit(concurrency=1))
    await submit(g, checkpointer, *"abc")
    dead = Worker(g, checkpointer)._runner.claimer
    [claim], _ = await dead.claim([g], 3)
    async with working(g, checkpointer):
        await after_some_polls()
        assert desk.began == []
        await lapse(checkpointer, claim.row.thread_id)
        await reaches(checkpointer, "done", *"abc")
    assert desk.most["all"] == 1 and sorted(desk.began) == list("abc")


async def claim_elsewhere(g, checkpointer):
    await Worker(g, checkpointer)._runner.claimer.claim([g], 1)


async def has_status(checkpointer, thread_id, wanted):
    return await status(checkpointer, thread_id) == wanted


@pytest.mark.parametrize("crashes", [1, 3, 4, 5])
@pytest.mark.parametrize("limit", [Limit(concurrency=1), Limit(rate=1, period=3600)], ids=["concurrency", "rate"])
async def test_a_stalled_thread_gets_the_next_place_ahead_of_its_backlog(checkpointer, clock, working, limit, crashes):
    """However often it has crashed, and although the backlog is older. The fifth crash is given up there."""
    desk = Desk(is_open=True)
    g = limited(desk.node, limit)
    await submit(g, checkpointer, "holder", "b1", "b2", "b3")
    await claim_elsewhere(g, checkpointer)
    await stall(g, checkpointer, "stalled", crashes, delay=FAR)
    async with working(g, checkpointer):
        await until(lambda: has_status(checkpointer, "stalled", "queued"))
        await checkpointer.cancel("holder")
        if limit.rate:
            clock.advance(3601)
        await reaches(checkpointer, "done" if crashes < 5 else "error", "stalled")
    assert desk.began[0] == "stalled" if crashes < 5 else "stalled" not in desk.began


async def test_a_last_chance_that_had_to_queue_still_runs_alone(checkpointer, working):
    desk = Desk()
    g = limited(desk.node, Limit(concurrency=1, per="tenant"))
    await submit(g, checkpointer, "holder")
    await claim_elsewhere(g, checkpointer)
    await stall(g, checkpointer, "stalled", 4, delay=FAR)
    async with working(g, checkpointer):
        await until(lambda: has_status(checkpointer, "stalled", "queued"))
        await submit(g, checkpointer, "beside", labels=ACME)
        await holds(desk, "beside")
        await checkpointer.cancel("holder")
        await submit(g, checkpointer, "nudge", labels=ACME)
        await until(lambda: has_status(checkpointer, "stalled", "running"))
        await holds(desk, "beside")
        desk.let_go("beside")
        await holds(desk, "stalled")
        desk.open()
        await reaches(checkpointer, "done", "stalled", "nudge")


async def test_a_stop_finishes_the_step_that_a_crash_cut_off_although_its_thread_had_to_queue(checkpointer, working):
    shop, tap = Shop(), Tap(checkpointer)

    async def charge():
        if not tap.dead:
            tap.dead = True
            return
        await shop.do("charge again")

    async def node(state, ctx):
        await ctx.step("charge", charge)
        await shop.step(ctx, "ship")

    g = limited(node, Limit(concurrency=1))
    await submit(g, checkpointer, "holder")
    await claim_elsewhere(g, checkpointer)
    with pytest.raises(StorageError):
        await run(g, **on(tap, "t"))
    await lapse(checkpointer)
    async with working(g, checkpointer):
        await until(lambda: has_status(checkpointer, "t", "queued"))
        await checkpointer.stop("t")
        await checkpointer.cancel("holder")
        await reaches(checkpointer, "cancelled", "t")
    assert list(shop.begun) == ["charge again"]


@pytest.mark.parametrize("earlier", [(), (Limit(concurrency=9, per="region"),)], ids=["none", "another label"])
async def test_a_new_limit_holds_for_threads_that_were_queued_before_it(checkpointer, working, earlier):
    desk = Desk()
    await submit(limited(desk.node, *earlier), checkpointer, "none1")
    await submit(limited(desk.node, *earlier), checkpointer, "a1", "a2", labels=ACME)
    await submit(limited(desk.node, *earlier), checkpointer, "g1", "g2", labels=GLOBEX, priority=1)
    async with working(limited(desk.node, Limit(concurrency=1, per="tenant")), checkpointer):
        await holds(desk, "none1", "a1", "g1")
    desk.open()
    async with working(limited(desk.node), checkpointer):
        await reaches(checkpointer, "done", "a2", "g2")


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_a_quota_that_is_dropped_during_a_claim_costs_no_thread_its_priority(
    checkpointer, storage_url, monkeypatch
):
    g, claims, drops = limited(count, Limit(rate=1, period=FAR)), type(checkpointer.extension(Claims)), [1]
    write_claims = claims.write_claims

    async def after_a_drop(*args):
        if drops and drops.pop():
            await asyncio.to_thread(query, storage_url, "DELETE FROM ilmek_quotas")
        return await write_claims(*args)

    monkeypatch.setattr(claims, "write_claims", after_a_drop)
    await run(g, **on(checkpointer, "plain")).submit()
    await run(g, **on(checkpointer, "urgent")).submit(priority=1)
    async with serving(g, checkpointer):
        [first] = await until(lambda: checkpointer.threads(status="done"))
    assert (first.thread_id, drops) == ("urgent", [])


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_nothing_is_kept_of_tenants_that_have_long_been_idle(checkpointer, storage_url, clock):
    g = limited(count, Limit(concurrency=1, rate=5, period=1, per="tenant"))
    await submit(g, checkpointer, *"abc", labels=ACME)
    async with serving(g, checkpointer):
        await reaches(checkpointer, "done", *"abc")
    sizes = "SELECT (SELECT count(*) FROM ilmek_quotas), (SELECT count(*) FROM ilmek_places WHERE ends_at = 0)"
    await checkpointer.extension(Claims).drop_quotas()
    assert query(storage_url, sizes) == [(2, 1)]
    clock.advance(2 * FAR)
    async with serving(g, checkpointer):
        await until(lambda: query(storage_url, sizes) == [(0, 0)])
    assert query(storage_url, "SELECT * FROM ilmek_places") == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Limit(), "concurrency="),
        (lambda: Limit(per="tenant"), "concurrency="),
        (lambda: Limit(rate=5), "go together"),
        (lambda: Limit(concurrency=5, period=60), "go together"),
        (lambda: Limit(concurrency=0), "whole number"),
        (lambda: Limit(rate=0.5, period=1), "whole number"),
        (lambda: Limit(rate=5, period=0), "at least"),
        (lambda: Limit(concurrency=5, per=["tenant"]), "one label"),
        (lambda: graph("g", Log, limits={"concurrency": 5}), "a list such as"),
    ],
)
def test_a_bad_limit_is_explained(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
