"""Random submits, claims, ends, crashes and waits, checked against what priorities and limits should allow."""

import random
from collections import Counter
from typing import NamedTuple

import pytest

from ilmek import Limit, Worker
from tests.operating.support import count
from tests.support.clock import lapse
from tests.workers.support import limited, submit

HOUR = 3600
EACH, ALL, RATE = 2, 4, 5
G = limited(count, Limit(concurrency=EACH, rate=RATE, period=2.5 * HOUR, per="tenant"), Limit(concurrency=ALL))
WITHOUT_LIMITS = limited(count)


class Waiting(NamedTuple):
    due: float  # hours
    number: int
    tenant: str | None
    priority: int


class World:
    def __init__(self, checkpointer, clock, seed):
        self.checkpointer, self.clock, self.random = checkpointer, clock, random.Random(seed)
        self.runners = [Worker(G, checkpointer)._runner for _ in range(2)]
        self.hour = self.made = 0
        self.waiting, self.held, self.starts = {}, {}, []

    def allows(self, tenant):
        held = Counter(thread.tenant for thread, _ in self.held.values())
        starts = sum(self.hour - hour < 2.5 for hour, each in self.starts if each == tenant)
        return held[tenant] < EACH and held.total() < ALL and starts < RATE

    def runnable(self):
        return [each for each in self.waiting.values() if each.due <= self.hour and self.allows(each.tenant)]

    async def submit(self):
        choose, self.made = self.random.choice, self.made + 1
        tenant, priority, delay = choose(["a", "a", "b", None]), choose([0, 0, 1, -1]), choose([0, 0, 0, 0.5])
        labels = tenant and {"tenant": tenant}
        g = choose([G, G, WITHOUT_LIMITS])  # as an earlier deploy would
        await submit(g, self.checkpointer, str(self.made), labels=labels, priority=priority, delay=delay * HOUR)
        self.waiting[str(self.made)] = Waiting(self.hour + delay, self.made, tenant, priority)

    async def claim(self):
        slots, claimer = self.random.randint(1, 4), self.random.choice(self.runners).claimer
        claims, _ = await claimer.claim([G], slots)
        assert len(claims) <= slots
        for claim in claims:
            runnable, thread = self.runnable(), self.waiting.pop(claim.row.thread_id)
            assert thread in runnable and thread.priority == max(each.priority for each in runnable)
            assert thread == min(each for each in runnable if each[2:] == thread[2:])
            self.held[claim.row.thread_id] = thread, claim
            self.starts.append((self.hour, thread.tenant))
        assert len(claims) == slots or not self.runnable()

    async def end(self):
        if self.held:
            _, claim = self.held.pop(self.random.choice(list(self.held)))
            assert (await self.runners[0].run_claimed(claim)).state.n == 1

    async def cancel(self):
        if threads := self.random.choice([self.held, self.waiting]):
            del threads[(thread_id := self.random.choice(list(threads)))]
            await self.random.choice([self.checkpointer.cancel, self.checkpointer.delete_thread])(thread_id)

    async def crash(self):
        if not self.held:
            return
        thread, _ = self.held.pop(thread_id := self.random.choice(list(self.held)))
        await lapse(self.checkpointer, thread_id)
        result = await self.runners[1].advance(await self.checkpointer.describe(thread_id))
        assert (result is not None) == self.allows(thread.tenant)
        if result is None:  # it is next in its lane; the model does not follow it there
            assert (await self.checkpointer.describe(thread_id)).status == "queued"
            await self.checkpointer.cancel(thread_id)
        else:
            self.starts.append((self.hour, thread.tenant))

    async def wait(self):
        self.clock.advance(HOUR)
        self.hour += 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("engine", ["memory", "sqlite", "postgres"])
async def test_claims_agree_with_the_model(make_checkpointer, clock, seed):
    world = World(make_checkpointer(lease=1000 * HOUR), clock, seed)
    actions = [world.submit, world.claim, world.end, world.cancel, world.crash, world.wait]
    for action in world.random.choices(actions, [10, 7, 7, 1, 1, 1], k=250):
        await action()
    assert len(world.starts) > 30
