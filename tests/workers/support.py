"""What the tests of the queue share."""

import asyncio
from collections import Counter

from ilmek import START, graph, run
from tests.support.graphs import Log


def limited(fn, *limits, name="g"):
    return graph(name, Log, limits=limits).node("a", fn).edge(START, "a").compile()


async def submit(g, checkpointer, *thread_ids, labels=None, **turn):
    for thread_id in thread_ids:
        await run(g, thread_id=thread_id, checkpointer=checkpointer, labels=labels).submit(**turn)


class Desk:
    """A node that notes each thread, and holds it until it is let go."""

    def __init__(self, *, is_open=False):
        self.began, self.inside, self.most = [], set(), Counter()
        self._is_open, self._doors, self._tenants = is_open, {}, Counter()

    async def node(self, state, ctx):
        tenant = ctx.labels.get("tenant")
        self.began.append(ctx.thread_id)
        self.inside.add(ctx.thread_id)
        self._tenants[tenant] += 1
        self.most |= self._tenants + Counter(all=len(self.inside))
        try:
            if self._is_open:
                await asyncio.sleep(0.002)
            else:
                await self._doors.setdefault(ctx.thread_id, asyncio.Event()).wait()
        finally:
            self.inside.remove(ctx.thread_id)
            self._tenants[tenant] -= 1

    def let_go(self, thread_id):
        self._doors[thread_id].set()

    def open(self):
        self._is_open = True
        for door in self._doors.values():
            door.set()


async def after_some_polls():
    """For what must not happen. Too short a wait can only hide a fault, and never fails a test."""
    await asyncio.sleep(0.1)
