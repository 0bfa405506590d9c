"""Keeping a worker's slots filled: by batch claims, or by listing and racing on a backend that has none."""

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ilmek.aio import outlast, start_task
from ilmek.graphs.compiled import Graph
from ilmek.storage.listings import ThreadInfo
from ilmek.workers.runner import Outcome, Runner, give_back
from ilmek.workers.slots import Lendable, Slots
from ilmek.workers.upkeep import Upkeep

_PAGE = 100
_LONGEST_PASS = 1_000
_FEW_GRAPHS = 3

Listing = Callable[..., Awaitable[list[ThreadInfo]]]


class Finder:
    """For one `serve`. This one lists the due threads, and each run makes its own claim."""

    def __init__(self, runner: Runner, slots: Slots, poll: float) -> None:
        self.runs: dict[asyncio.Task[Outcome], str] = {}  # with their threads' ids
        self.is_stopping = False
        self._runner = runner
        self._slots = slots
        self._poll = poll
        self._cursors: dict[str, ThreadInfo | None] = dict.fromkeys(runner.graphs)
        self._pass_began = runner.finished

    def hear(self, graph: str) -> None:
        """One of its threads may have become due."""
        self._slots.freed.set()

    async def fill(self) -> float:
        """Start what there is room for, and give the seconds until the next look."""
        runner = self._runner
        if runner.finished - self._pass_began >= _LONGEST_PASS:  # or a backlog would starve threads behind the cursor
            self._cursors, self._pass_began = dict.fromkeys(self._cursors), runner.finished
        for name in list(self._cursors):
            if self._slots.has_room:
                await self._start_listed(name, partial(runner.store.due, name, version=runner.graphs[name].version))
        # Each search walks past the threads that cannot be run, so many of those make searches rarer.
        return self._poll * (1 + len(runner.failures) / _LONGEST_PASS)

    async def close(self) -> None:
        """Call it once `is_stopping` is set."""

    async def _start_listed(self, graph: str, listing: Listing) -> bool:
        """Go on from the graph's cursor, so that threads which stay due cannot starve others. True at the end."""
        after, limit = self._cursors[graph], self._slots.size + 1
        try:
            while True:
                page, running = await listing(limit=limit, after=after), set(self.runs.values())
                for info in page:
                    if self.is_stopping or not self._slots.has_room:
                        return False
                    if info.thread_id not in running and (task := self._runner.start(info, self._slots)):
                        self._track(task, info.thread_id)
                    after = info
                if len(page) < limit:
                    after = None
                    return True
                limit = _PAGE
        finally:
            del self._cursors[graph]  # the other graphs go first next time
            self._cursors[graph] = after

    def _track(self, task: asyncio.Task[Outcome], thread_id: str) -> None:
        self.runs[task] = thread_id
        task.add_done_callback(self.runs.pop)


class ClaimingFinder(Finder):
    """Looks at a graph only when a hint, a timer or the poll says that it has work. One poll covers all graphs."""

    def __init__(self, runner: Runner, slots: Slots, poll: float) -> None:
        super().__init__(runner, slots, poll)
        assert runner.claimer is not None
        self._claimer = runner.claimer
        self._upkeep = Upkeep(runner)
        self._next_poll = 0.0
        self._look_at: dict[str, float] = {}  # by graph, on the monotonic clock
        self._may_be_stalled: set[str] = set()
        self._held: dict[asyncio.Task[Outcome], tuple[Lendable, str]] = {}  # each claimed run's slot and graph
        self._claiming: asyncio.Task[None] | None = None

    def hear(self, graph: str) -> None:
        self._look_at[graph] = 0
        self._claimer.wake()
        super().hear(graph)

    async def fill(self) -> float:
        runner, slots = self._runner, self._slots
        if not slots.has_room or not runner.active.is_open:
            return self._poll
        if time.monotonic() >= self._next_poll:
            await self._look_for_work()
        for name in list(self._may_be_stalled):
            if slots.has_room and await self._start_listed(
                name, partial(runner.store.threads, graph=name, status="stalled")
            ):
                self._may_be_stalled.remove(name)
        if slots.has_room and (ready := await self._ready()):
            # In a task of its own, since a claim that is cut short may still commit.
            self._claiming = start_task(self._claim([runner.graphs[name] for name in ready]))
            await asyncio.shield(self._claiming)
        return min([self._next_poll, *self._look_at.values()]) - time.monotonic()

    async def close(self) -> None:
        if (claiming := self._claiming) is not None:
            if not self._claimer.is_writing:  # it only reads, perhaps from a database that is away
                claiming.cancel()
            await outlast(claiming)
            if not claiming.cancelled():
                claiming.exception()  # marks it as seen

    async def _look_for_work(self) -> None:
        self._next_poll = time.monotonic() + self._poll
        for name, seconds in (await self._runner.next_due(self._runner.graphs)).items():
            if seconds <= 0:
                self._may_be_stalled.add(name)
                await self._upkeep.retry_set_aside(self._runner.graphs[name])
            self._look_in(name, seconds)

    async def _ready(self) -> list[str]:
        """The graphs to claim from. Hints for many at once are mostly false, and one read sifts them."""
        if len(ready := self._looked_for()) <= _FEW_GRAPHS:
            return ready
        for name in ready:
            del self._look_at[name]
        for name, seconds in (await self._runner.next_due(ready)).items():
            self._look_in(name, seconds)
        return self._looked_for()

    def _looked_for(self) -> list[str]:
        now = time.monotonic()
        return [name for name, at in self._look_at.items() if at <= now]

    def _look_in(self, graph: str, seconds: float) -> None:
        if seconds < math.inf:
            self._look_at[graph] = min(self._look_at.get(graph, math.inf), time.monotonic() + seconds)

    async def _claim(self, graphs: list[Graph[Any]]) -> None:
        for graph in graphs:
            del self._look_at[graph.name]  # a hint that comes from here on counts
        with self._slots.reserved() as room:
            claims, waits = await self._claimer.claim(graphs, room)
        for name, seconds in waits.items():
            self._look_in(name, seconds)
        if self.is_stopping:
            await give_back(*claims)
            return
        # One callback and one context for the batch, since each object that a run holds brings a collection nearer.
        ended, context = self._ended, contextvars.Context()
        for claim in claims:
            slot = Lendable(self._slots)
            task = start_task(self._runner.run_claimed(claim, slot))
            task.add_done_callback(ended, context=context)
            self.runs[task], self._held[task] = claim.row.thread_id, (slot, claim.row.graph)

    def _ended(self, task: asyncio.Task[Outcome]) -> None:
        slot, graph = self._held.pop(task)
        del self.runs[task]
        slot.release()
        if self._runner.graphs[graph].limits:  # it has freed a place
            self._look_at[graph] = 0
