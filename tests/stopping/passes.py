"""A process that forks another for each pass over a thread, which waits at one point to be stopped from outside."""

import asyncio
import importlib
import json
import os
import signal
import sys
import traceback

from ilmek import InMemoryCheckpointer, recover
from ilmek.storage.checkpointer import local_of
from ilmek_sql import SQLCheckpointer
from tests.support.graphs import until


class Pass(SQLCheckpointer):
    """Each commit and each call of `in_flight` is a point. It is killed `life` commits after `point`."""

    def __init__(self, url, thread_id, point, life):
        super().__init__(url)
        self.on = {"thread_id": thread_id, "checkpointer": self, "deps": self}
        self._points_left, self._life = point, life

    def note(self, *facts):
        print(json.dumps(facts), flush=True)

    async def in_flight(self, name):
        self._points_left -= 1
        if self._points_left == 0:
            self.note("waiting", name)
            status = (await asyncio.to_thread(os.read, 0, 100)).decode().strip()
            holders = local_of(self).holders.values()
            await until(lambda: status != "running" or all(each.stop.is_asked for each in holders))

    async def write_transition(self, transition):
        return await self._committed(await super().write_transition(transition))

    async def write_append(self, *args):
        return await self._committed(await super().write_append(*args))

    async def _committed(self, is_stored):
        if is_stored and self._points_left <= 0 and self._life:
            self._life -= 1
            if not self._life:
                os.kill(os.getpid(), signal.SIGKILL)
        if is_stored:
            await self.in_flight("commit")
        return is_stored


class _Warming:
    def __init__(self):
        self.on = {"thread_id": "warming", "checkpointer": InMemoryCheckpointer(), "deps": self}

    def note(self, *facts):
        pass

    async def in_flight(self, name):
        pass


async def converse(current, graph, begin, answer, finish):
    """Begin the thread or continue it, and answer its pauses until it has finished."""
    on = current.on
    info = await on["checkpointer"].describe(on["thread_id"])
    await finish(recover(graph, **on) if info else begin(graph, **on))
    while (await on["checkpointer"].describe(on["thread_id"])).status not in ("done", "cancelled"):
        pending = await on["checkpointer"].pending(thread_id=on["thread_id"])
        await finish(answer(graph, **on) if pending else recover(graph, **on))


def serve(module, name, arguments, url):
    """Takes `[thread_id, point, life]` on each line, and prints `["ended", code]` after what that pass notes."""
    scenario = getattr(importlib.import_module(module), name)

    async def one_pass(*order):
        async with Pass(url, *order) as current:
            await scenario(current, *arguments)

    asyncio.run(scenario(_Warming(), *arguments))
    print("ready")
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                asyncio.run(one_pass(*json.loads(line)))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(json.dumps(["ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]))
