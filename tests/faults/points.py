"""One fault at a chosen write of a life that is made of many calls."""

import asyncio
from contextlib import suppress

import pytest

from ilmek import StorageError
from ilmek.storage import TransientStorageError
from tests.mail.tap import mail_tap
from tests.support.clock import lapse

on_each_side = pytest.mark.parametrize("side", ["before", "after"])
with_each_fault = pytest.mark.parametrize("fault", ["lost connection", "crash", "cancellation"])


class FaultAtPoint:
    """It strikes on `side` of the write whose number is `point`. With `None` it only counts the `writes`."""

    def __init__(self, backend, fault, side, point):
        self.backend, self.fault, self.side, self.point = backend, fault, side, point
        self.writes = 0

    async def attempt(self, call):
        """Await `call(checkpointer)` as a process of its own, end the leases it left, and say if it came through."""
        self._tap = mail_tap(self.backend, self._hook)
        self._call = asyncio.ensure_future(call(self._tap))
        with suppress(StorageError, asyncio.CancelledError):
            await self._call
        for info in await self.backend.threads(status="running"):
            await lapse(self.backend, info.thread_id)
        return not (self._tap.dead or self._call.cancelled())

    async def _hook(self, side, method):
        if side == self.side and method != "write_renewal":
            self.writes += 1
            if self.writes != self.point:
                return
            if self.fault == "lost connection":
                raise TransientStorageError("connection lost")
            self._tap.die() if self.fault == "crash" else self._call.cancel()
