"""A fault on each side of a stop's own write, and of each write that winds the thread down."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

import pytest

from ilmek import StorageError, get_thread, recover, run
from ilmek.storage import DetailedRows, TransientStorageError
from tests.faults.tap import Tap
from tests.stopping.orders import GRAPHS
from tests.support.clock import lapse

ACCOUNT = GRAPHS["subgraph"]


class StoppingTap(Tap):
    def extensions(self):
        return [DetailedRows()]


class Life:
    def __init__(self, backend, fault, side, point):
        self.backend, self.fault, self.side, self.point = backend, fault, side, point
        self.thread_id = f"account {point}"
        self.writes, self.keys = 0, {}

    def note(self, kind, name, key=None):
        if kind == "began":
            self.keys.setdefault(name, []).append(key)

    async def in_flight(self, name):
        pass

    async def hook(self, side, method):
        if side == self.side and method != "write_renewal":
            self.writes += 1
            if self.writes != self.point:
                return
            if self.fault == "lost connection":
                raise TransientStorageError("connection lost")
            self.tap.die() if self.fault == "crash" else self.call.cancel()

    async def attempt(self, call):
        self.tap = StoppingTap(self.backend, self.hook)
        self.call = asyncio.ensure_future(call(self.tap))
        with suppress(StorageError, asyncio.CancelledError):
            await self.call
        await lapse(self.backend, self.thread_id)
        return (await self.backend.describe(self.thread_id)).status

    async def live(self):
        on = {"thread_id": self.thread_id, "deps": self}
        await run(ACCOUNT, checkpointer=self.backend, **on)
        while await self.attempt(lambda tap: tap.stop(self.thread_id)) == "interrupted":
            assert self.point == 1
        assert await self.backend.pending() == []
        for _ in range(2):
            await self.attempt(lambda tap: recover(ACCOUNT, checkpointer=tap, **on))
        thread = await get_thread(ACCOUNT, thread_id=self.thread_id, checkpointer=self.backend)
        assert all(len(set(keys)) == 1 for keys in self.keys.values())
        journal = Counter((entry.task, entry.key, entry.kind) for entry in await self.backend.journal(self.thread_id))
        return thread.status, thread.state.log, list(self.keys), journal


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("fault", ["lost connection", "crash", "cancellation"])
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
