"""A fault on each side of a stop's own write, and of each write that winds the thread down."""

import itertools
from collections import Counter

from ilmek import get_thread, recover, run
from tests.faults.points import FaultAtPoint, on_each_side, with_each_fault
from tests.stopping.orders import GRAPHS

ACCOUNT = GRAPHS["subgraph"]


class Life(FaultAtPoint):
    def __init__(self, *fault):
        super().__init__(*fault)
        self.thread_id, self.keys = f"account {self.point}", {}

    def note(self, kind, name, key=None):
        if kind == "began":
            self.keys.setdefault(name, []).append(key)

    async def in_flight(self, name):
        pass

    async def status_after(self, call):
        await self.attempt(call)
        return (await self.backend.describe(self.thread_id)).status

    async def live(self):
        on = {"thread_id": self.thread_id, "deps": self}
        await run(ACCOUNT, checkpointer=self.backend, **on)
        while await self.status_after(lambda tap: tap.stop(self.thread_id)) == "interrupted":
            assert self.point == 1
        assert await self.backend.pending() == []
        for _ in range(2):
            await self.attempt(lambda tap: recover(ACCOUNT, checkpointer=tap, **on))
        thread = await get_thread(ACCOUNT, thread_id=self.thread_id, checkpointer=self.backend)
        assert all(len(set(keys)) == 1 for keys in self.keys.values())
        journal = Counter((entry.task, entry.key, entry.kind) for entry in await self.backend.journal(self.thread_id))
        return thread.status, thread.state.log, list(self.keys), journal


@on_each_side
@with_each_fault
async def test_a_fault_at_any_write_of_a_stop_changes_nothing(checkpointer, fault, side):
    expected = await (calm := Life(checkpointer, fault, side, None)).live()
    effects = ["open", "reserve", "charge", "refund", "release", "apologise", "close"]
    assert expected[:3] == ("cancelled", ["cut short"], effects)
    assert calm.writes >= 10
    for point in range(1, calm.writes + 1):
        life = Life(checkpointer, fault, side, point)
        assert await life.live() == expected, f"at write {point}"
        calls = len(list(itertools.chain(*life.keys.values())))
        assert calls - len(effects) <= ((fault, side) == ("crash", "before")), f"at write {point}"
