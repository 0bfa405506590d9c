"""A fault on each side of each write that a worker makes for one tick of a schedule with limits."""

import pytest

from ilmek import Limit, Schedule, StorageError, Worker, idempotency_key
from ilmek.storage import Attachments, Claims, Ticks, TransientStorageError
from tests.operating.support import in_background
from tests.support.clock import lapse
from tests.support.graphs import until
from tests.workers.support import limited

WRITES = {
    "write_schedule",
    "write_tick",
    "write_quotas",
    "write_claims",
    "write_lanes",
    "write_append",
    "write_transition",
}


class Life:
    """One tick, from a new schedule to a finished thread. After a crash, a second worker takes over."""

    def __init__(self, checkpointer, clock, fault, side, point):
        self.checkpointer, self.clock, self.fault, self.side, self.point = checkpointer, clock, fault, side, point
        self.writes, self.keys, self.is_dead, self.has_waited = [], [], False, False
        limits = Limit(concurrency=1, per="tenant"), Limit(rate=10, period=1)
        self.graph = limited(self.node, *limits, name=f"g{point}")
        self.schedule = Schedule(self.graph, "@daily")

    async def pay(self) -> None:
        self.keys.append(idempotency_key())

    async def node(self, state, ctx):
        await ctx.step("pay", self.pay)
        await ctx.sleep("nap", 0.01)
        return {"n": state.n + 1}

    def tapped(self, name, method):
        async def write(*args, **kwargs):
            self.strike("before", name)
            result = await method(*args, **kwargs)
            self.strike("after", name)
            return result

        return write

    def strike(self, side, name):
        if side == self.side and not self.is_dead:
            self.writes.append(name)
            if len(self.writes) == self.point:
                if self.fault == "lost connection":
                    raise TransientStorageError("connection lost")
                self.is_dead = True
        if self.is_dead:
            raise StorageError("the process died")

    async def live(self, monkeypatch):
        store = self.checkpointer
        with monkeypatch.context() as patch:
            for kind in {type(each) for each in (store, *map(store.extension, (Claims, Ticks, Attachments)))}:
                for name in WRITES & {*dir(kind)}:
                    patch.setattr(kind, name, self.tapped(name, getattr(kind, name)))
            await self.work()
        self.is_dead = False
        for info in await store.threads(graph=self.graph.name):
            await lapse(store, info.thread_id)
        await self.work()
        [info] = await store.threads(graph=self.graph.name)
        assert (await store.stored_state(info.thread_id))["n"] == 1 and len(set(self.keys)) == 1

    async def work(self):
        async def has_ended():
            _, known = await self.checkpointer.extension(Ticks).read_ticks([self.schedule._name])
            if known and not self.has_waited:
                self.has_waited = True
                self.clock.advance(86_400)
            return self.is_dead or await self.checkpointer.threads(graph=self.graph.name, status="done")

        worker = Worker(self.graph, self.checkpointer, schedules=[self.schedule], poll=0.005, grace=0)
        async with in_background(worker.serve()):
            await until(has_ended)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("fault", ["lost connection", "crash"])
@pytest.mark.parametrize("engine", ["memory", "sqlite", "postgres"])
async def test_a_fault_at_any_write_leaves_one_finished_thread(checkpointer, clock, monkeypatch, fault, side):
    await (calm := Life(checkpointer, clock, fault, side, 0)).live(monkeypatch)
    assert set(calm.writes) == WRITES and len(calm.keys) == 1
    for point, name in enumerate(calm.writes, 1):
        await (life := Life(checkpointer, clock, fault, side, point)).live(monkeypatch)
        lost_its_record = (fault, side, name) == ("crash", "before", "write_append")
        assert len(life.keys) == 1 + lost_its_record, f"{side} {name}"
