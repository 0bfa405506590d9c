"""The tests of `Claims` and `Ticks`."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.details import details_of, with_details
from ilmek.storage.queue.claims import TOKEN_PREFIX, Ceiling, Claims, Order, UsageRow, claimed_row
from ilmek.storage.queue.ticks import Ticks
from ilmek.storage.rows import ThreadRow
from ilmek.testing.samples import (
    AWKWARD,
    FAR_FUTURE,
    a_checkpoint,
    a_thread,
    an_entry,
    create,
    next_of,
    offered,
    stored,
)

_HOUR = 3_600_000_000


async def _queue(backend: Checkpointer, uid: int, lane: str = "", **changes: Any) -> ThreadRow:
    row = a_thread(uid, **{"status": "queued", "lease": None, "due_at": uid} | changes)
    return await create(backend, with_details(row, lane=lane), checkpoints=[a_checkpoint(1)])


async def _claim(backend: Checkpointer, *orders: Order, ceilings: Sequence[Ceiling] = ()) -> list[int]:
    claimed = await offered(backend, Claims).write_claims(orders, ceilings, str(uuid.uuid4())[:TOKEN_PREFIX])
    return sorted(each.before.uid for each in claimed)


async def _lanes(backend: Checkpointer, start: str = "", limit: int = 10) -> list[tuple[str, int, int]]:
    _, lanes = await offered(backend, Claims).read_lanes("g", version=1, start=start, limit=limit, most=2)
    return [(lane.name, lane.due, lane.first.uid) for lane in lanes]


async def _usage(backend: Checkpointer, quota: str = "q") -> UsageRow:
    claims = offered(backend, Claims)
    await claims.write_quotas([quota])
    _, [usage] = await claims.read_usage([quota, "unknown"])
    return usage


class QueueSuite:
    async def test_lanes_have_only_the_threads_that_wait(self, checkpointer: Checkpointer) -> None:
        assert await _lanes(checkpointer) == []
        for uid, lane in enumerate(["b", "", "b", "b"], 10):
            await _queue(checkpointer, uid, lane)
        await _queue(checkpointer, 20, "a", status="sleeping", due_at=FAR_FUTURE)
        await _queue(checkpointer, 1, "b", version=2)
        await _queue(checkpointer, 2, "b", graph="other")
        await _queue(checkpointer, 3, "b", status="running")
        await _queue(checkpointer, 4, "c", status="running", lease="held")
        await _queue(checkpointer, 5, "c", status="interrupted", due_at=None)
        assert await _lanes(checkpointer) == [("", 1, 11), ("a", 0, 20), ("b", 2, 10)]
        assert await _lanes(checkpointer, "a", 1) == [("a", 0, 20)]
        claims = offered(checkpointer, Claims)
        for after, uids in [(None, [10, 12]), ((10, 10), [12, 13]), ((13, 13), [])]:
            _, rows = await claims.read_lane("g", "b", version=1, limit=2, after=after)
            assert [row.uid for row in rows] == uids
        assert (await claims.read_lane("g", "a", version=1, limit=2, after=None))[1] == []
        assert list((await claims.read_next_due(["other", AWKWARD, "g"]))[1]) == [2, None, 1]
        assert await checkpointer.drop_thread(11)
        assert await _lanes(checkpointer, limit=1) == [("a", 0, 20)]

    async def test_a_move_changes_only_the_lane_of_that_revision(self, checkpointer: Checkpointer) -> None:
        first, second = await _queue(checkpointer, 1, "a"), await _queue(checkpointer, 2, "a")
        await offered(checkpointer, Claims).write_lanes([(1, 1, "b"), (2, 7, "b"), (3, 1, "b")])
        assert await _lanes(checkpointer) == [("a", 1, 2), ("b", 1, 1)]
        assert [await stored(checkpointer, name) for name in ("t1", "t2")] == [first, second]

    async def test_a_claim_takes_the_front_of_each_lane(self, checkpointer: Checkpointer) -> None:
        claims, prefix = offered(checkpointer, Claims), str(uuid.uuid4())[:TOKEN_PREFIX]
        rows = {uid: await _queue(checkpointer, uid, "a", due_at=due) for uid, due in [(1, 9), (2, 8), (2**62 + 5, 7)]}
        rows[4] = await _queue(checkpointer, 4, graph=AWKWARD, status="interrupted", stamps="s" * 192)
        await _queue(checkpointer, 5, graph=AWKWARD, due_at=FAR_FUTURE)
        await _queue(checkpointer, 6, "a", version=2, due_at=1)
        claimed = await claims.write_claims([Order("g", 1, "a", 2), Order(AWKWARD, 1, "", 5)], [], prefix)
        assert sorted(each.before.uid for each in claimed) == [2, 4, 2**62 + 5]
        for each in claimed:
            row = await stored(checkpointer, each.before.thread_id)
            assert each.before == rows[row.uid] and each.checkpoint in (None, a_checkpoint(1))
            assert row == claimed_row(each, prefix, checkpointer.lease)
            assert details_of(row) == details_of(each.before) == details_of(rows[row.uid])
            assert await checkpointer.write_append(row.uid, str(row.lease), [an_entry(1)])
        assert await _claim(checkpointer, Order("g", 1, "a", 5)) == [1]

    async def test_a_claim_gives_a_checkpoint_only_if_there_is_nothing_else(self, checkpointer: Checkpointer) -> None:
        waiting: dict[str, Any] = {"status": "queued", "lease": None, "due_at": 1}
        await create(checkpointer, a_thread(1, **waiting), checkpoints=[a_checkpoint(1)], entries=[an_entry(1)])
        await create(checkpointer, a_thread(2, **waiting), checkpoints=[a_checkpoint(1), a_checkpoint(2)])
        claimed = await offered(checkpointer, Claims).write_claims([Order("g", 1, "", 2)], [], "p" * TOKEN_PREFIX)
        assert [each.checkpoint for each in claimed] == [None, None]

    async def test_one_thread_is_claimed_only_if_due_and_free(self, checkpointer: Checkpointer) -> None:
        await _queue(checkpointer, 1, "a", status="running")
        await _queue(checkpointer, 2, due_at=FAR_FUTURE)
        await _queue(checkpointer, 3, version=2)
        found = [await _claim(checkpointer, Order("g", 1, "", 1, uid=uid)) for uid in (1, 1, 2, 3, 4)]
        assert found == [[1], [], [], [], []]

    async def test_claims_at_once_share_no_thread(self, checkpointer: Checkpointer) -> None:
        offered(checkpointer, Claims)
        for uid in range(1, 31):
            await _queue(checkpointer, uid)
        batches = await asyncio.gather(*(_claim(checkpointer, Order("g", 1, "", 5)) for _ in range(8)))
        assert sorted(uid for batch in batches for uid in batch) == list(range(1, 31))

    async def test_claims_at_once_keep_within_a_ceiling(self, checkpointer: Checkpointer) -> None:
        before = await _usage(checkpointer)
        for uid in range(1, 21):
            await _queue(checkpointer, uid)
        order, ceiling = Order("g", 1, "", 2, ["q"]), Ceiling("q", before.taken + 7 - 2, 0)
        batches = await asyncio.gather(*(_claim(checkpointer, order, ceilings=[ceiling]) for _ in range(8)))
        assert sum(map(len, batches)) == 6
        assert await _usage(checkpointer) == UsageRow("q", before.taken + 6, 6, None)

    async def test_an_order_needs_all_of_its_quotas_and_no_others(self, checkpointer: Checkpointer) -> None:
        free, full = await _usage(checkpointer, "free"), await _usage(checkpointer, "full")
        for uid, lane in enumerate("abc", 1):
            await _queue(checkpointer, uid, lane)
        uses = {"a": ["free"], "b": ["free", "full"], "c": ["dropped"]}
        ceilings = [Ceiling("free", free.taken, 0), Ceiling("full", full.taken - 1, 0), Ceiling("dropped", 2**62, 0)]
        assert await _claim(
            checkpointer, *(Order("g", 1, lane, 1, uses[lane]) for lane in uses), ceilings=ceilings
        ) == [1]
        assert [(await _usage(checkpointer, name)).used for name in ("free", "full")] == [1, 0]

    async def test_a_place_lasts_for_its_lease_or_its_period(self, checkpointer: Checkpointer) -> None:
        periods = {"held": 0, "hour": _HOUR, "instant": 1}
        ceilings = [Ceiling(name, (await _usage(checkpointer, name)).taken + 9, periods[name]) for name in periods]
        for uid in range(1, 5):
            await _queue(checkpointer, uid)
        for _ in range(2):
            await _claim(checkpointer, Order("g", 1, "", 2, list(periods)), ceilings=ceilings)
        began = (row := await stored(checkpointer)).updated_at
        await create(checkpointer, next_of(row, lease="another"))
        await checkpointer.drop_thread(2)
        await asyncio.sleep(0.001)
        await offered(checkpointer, Claims).drop_quotas()
        held, hour, instant = [await _usage(checkpointer, name) for name in periods]
        assert (held.used, hour.used, instant.used) == (2, 4, 0)
        assert (held.frees_at, instant.frees_at) == (None, None)
        assert hour.frees_at is not None and 0 <= hour.frees_at - began - _HOUR < _HOUR / 60

    async def test_a_tick_creates_its_thread_once(self, checkpointer: Checkpointer) -> None:
        ticks = offered(checkpointer, Ticks)
        before, found = await ticks.read_ticks(["s"])
        assert found == {}
        await ticks.write_schedule("s")
        now, found = await ticks.read_ticks(["unknown", "s"])
        assert list(found) == ["s"] and before <= found["s"] <= now
        rows = [a_thread(uid, status="queued", lease=None, due_at=1) for uid in range(1, 6)]
        await asyncio.gather(*(ticks.write_tick("s", now + 1, row, a_checkpoint(1)) for row in rows))
        _, [made] = await checkpointer.read_due("g", version=1, limit=9, after=None)
        assert list((await checkpointer.read_state(made.thread_id)).checkpoints) == [a_checkpoint(1)]
        await ticks.write_schedule("s")
        await checkpointer.drop_thread(made.uid)
        for schedule in ("s", "unknown"):
            await ticks.write_tick(schedule, now + 1, made, a_checkpoint(1))
        assert (await checkpointer.read_thread(made.thread_id)).thread is None
        assert (await ticks.read_ticks(["s"]))[1] == {"s": now + 1}
