"""Lanes, quotas and ticks for `InMemoryCheckpointer`."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from ilmek.storage.queue.claims import (
    IDLE_QUOTA,
    WAITING,
    Ceiling,
    ClaimRow,
    Claims,
    LaneRow,
    Order,
    UsageRow,
    claimed_row,
)
from ilmek.storage.queue.lanes import written_lane
from ilmek.storage.queue.ticks import Ticks
from ilmek.storage.rows import CheckpointRow, ThreadRow, Transition

if TYPE_CHECKING:
    from ilmek.storage.memory import InMemoryCheckpointer

_Spot = tuple[str, float, float]  # a lane, a `due_at` and a uid


@dataclass(slots=True)
class _Quota:
    taken: int
    last_end: int
    holders: list[ThreadRow] = field(default_factory=list)
    ends: deque[int] = field(default_factory=deque)


class MemoryQueue(Claims, Ticks):
    """The backend calls `place` and `remove` under its lock."""

    def __init__(self, backend: "InMemoryCheckpointer") -> None:
        self._lock, self._now, self._threads = backend._lock, backend._now, backend._by_uid
        self._backend = backend
        self._waiting: defaultdict[str, list[_Spot]] = defaultdict(list)  # by graph, and sorted
        self._spots: dict[int, _Spot] = {}
        self._others: set[int] = set()  # the uids with a `due_at` that stand in no lane
        self._quotas: dict[str, _Quota] = {}
        self._ticks: dict[str, int] = {}

    def place(self, row: ThreadRow, lane: str | None = None) -> None:
        self.remove(row)
        if row.due_at is not None and row.lease is None and row.status in WAITING:
            spot = self._spots[row.uid] = (written_lane(row) if lane is None else lane, row.due_at, row.uid)
            insort(self._waiting[row.graph], spot)
        elif row.due_at is not None:
            self._others.add(row.uid)

    def remove(self, row: ThreadRow) -> None:
        self._others.discard(row.uid)
        if spot := self._spots.pop(row.uid, None):
            waiting = self._waiting[row.graph]
            del waiting[bisect_left(waiting, spot)]

    async def read_next_due(self, graphs: Sequence[str]) -> tuple[int, Sequence[int | None]]:
        with self._lock:
            others = [self._threads[uid].row for uid in self._others]
            firsts = [row for graph in graphs for _, row in self._firsts(graph, math.inf, "")]
            times = defaultdict(list)
            for row in others + firsts:
                times[row.graph].append(row.due_at or 0)
            return self._now(), [min(times[graph], default=None) for graph in graphs]

    async def read_lanes(
        self, graph: str, *, version: int, start: str, limit: int, most: int
    ) -> tuple[int, Sequence[LaneRow]]:
        with self._lock:
            now = self._now()
            return now, [
                LaneRow(lane, sum(1 for _ in islice(self._walk(graph, lane, version, now), most)), first)
                for lane, first in islice(self._firsts(graph, version, start), limit)
            ]

    async def read_lane(
        self, graph: str, lane: str, *, version: int, limit: int, after: tuple[int, int] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        with self._lock:
            now = self._now()
            return now, list(islice(self._walk(graph, lane, version, now, after), limit))

    def _firsts(self, graph: str, version: float, start: str) -> Iterator[tuple[str, ThreadRow]]:
        waiting = self._waiting[graph]
        index = bisect_left(waiting, (start, -math.inf, 0))
        while index < len(waiting):
            lane = waiting[index][0]
            if first := next(self._walk(graph, lane, version, math.inf), None):
                yield lane, first
            index = bisect_left(waiting, (lane, math.inf, 0))

    def _walk(
        self, graph: str, lane: str, version: float, until: float, after: tuple[float, int] | None = None
    ) -> Iterator[ThreadRow]:
        waiting = self._waiting[graph]
        first = bisect_right(waiting, (lane, *(after or (-math.inf, 0))))
        for index in range(first, bisect_left(waiting, (lane, until, math.inf))):
            if (row := self._threads[int(waiting[index][2])].row).version <= version:
                yield row

    async def write_lanes(self, moves: Sequence[tuple[int, int, str]]) -> None:
        with self._lock:
            for uid, revision, lane in moves:
                if (thread := self._threads.get(uid)) and thread.row.revision == revision:
                    self.place(thread.row, lane)

    async def read_usage(self, quotas: Sequence[str]) -> tuple[int, Sequence[UsageRow]]:
        with self._lock:
            return self._now(), [self._usage(name) for name in quotas if name in self._quotas]

    def _usage(self, name: str) -> UsageRow:
        quota, now = self._quotas[name], self._now()
        quota.holders = [row for row in quota.holders if self._still_holds(row)]
        while quota.ends and quota.ends[0] <= now:
            quota.ends.popleft()
        return UsageRow(name, quota.taken, len(quota.holders) + len(quota.ends), quota.ends[0] if quota.ends else None)

    def _still_holds(self, row: ThreadRow) -> bool:
        return (thread := self._threads.get(row.uid)) is not None and thread.row.lease == row.lease

    async def write_quotas(self, quotas: Sequence[str]) -> None:
        with self._lock:
            for name in quotas:
                self._quotas.setdefault(name, _Quota(self._now() * 1000, self._now()))

    async def write_claims(
        self, orders: Sequence[Order], ceilings: Sequence[Ceiling], prefix: str
    ) -> Sequence[ClaimRow]:
        with self._lock:
            now, quotas, claims = self._now(), self._quotas, []
            periods = {name: period for name, most, period in ceilings if name in quotas and quotas[name].taken <= most}
            for order in orders:
                for before in self._found(order, now) if periods.keys() >= set(order.quotas) else ():
                    claims.append(claim := ClaimRow(now, before))
                    row = self._threads[before.uid].row = claimed_row(claim, prefix, self._backend.lease)
                    self.place(row)
                    for name in order.quotas:
                        _take_place(quotas[name], row, now, periods[name])
            return claims

    def _found(self, order: Order, now: int) -> list[ThreadRow]:
        if order.uid is None:
            return list(islice(self._walk(order.graph, order.lane, order.version, now), order.size))
        if (thread := self._threads.get(order.uid)) is None or (row := thread.row).version > order.version:
            return []
        return [row] if row.lease is None and row.due_at is not None and row.due_at <= now else []

    async def drop_quotas(self) -> None:
        with self._lock:
            for name, quota in list(self._quotas.items()):
                if quota.last_end < self._now() - IDLE_QUOTA and not self._usage(name).used:
                    del self._quotas[name]

    async def read_ticks(self, schedules: Sequence[str]) -> tuple[int, Mapping[str, int]]:
        with self._lock:
            return self._now(), {name: self._ticks[name] for name in schedules if name in self._ticks}

    async def write_schedule(self, schedule: str) -> None:
        with self._lock:
            self._ticks.setdefault(schedule, self._now())

    async def write_tick(self, schedule: str, tick: int, thread: ThreadRow, checkpoint: CheckpointRow) -> None:
        with self._lock:
            if self._ticks.get(schedule, tick) >= tick:
                return
            self._ticks[schedule] = tick
        self._backend._transition(Transition(thread, [checkpoint]), ())


def _take_place(quota: _Quota, row: ThreadRow, now: int, period: int) -> None:
    quota.taken += 1
    quota.last_end = max(quota.last_end, now + period)
    if period:
        quota.ends.append(quota.last_end)
    else:
        quota.holders.append(row)
