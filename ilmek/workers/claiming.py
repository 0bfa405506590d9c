"""Choosing the threads to run next, and claiming them. `Worker` and a fleet both do it here."""

import itertools
import math
import time
import uuid
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ilmek.graphs.compiled import Graph
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import retrying
from ilmek.storage.port import TransientStorageError
from ilmek.storage.queue.claims import TOKEN_PREFIX, Ceiling, ClaimRow, Claims, LaneRow, Order, UsageRow
from ilmek.storage.queue.holds import Claim
from ilmek.storage.queue.lanes import ASIDE, lane_of, priority_of
from ilmek.storage.rows import ThreadRow
from ilmek.workers.quotas import Candidate, share_out

_LANES = 100  # on a page
_MOVES = 1_000  # threads moved to their lanes at once
_SPARE_LANES = 4
_LARGEST_BATCH = 200
_LANES_REMEMBERED = 10_000
_REST_SECONDS = 0.02


class Round(NamedTuple):
    claims: list[Claim]
    waits: dict[str, float]  # for each graph, the seconds until it may have more to claim; infinite if none is known


class Claimer:
    """Higher priority goes first. Lanes of one priority take turns, and each gives its oldest thread."""

    def __init__(self, store: Checkpointer, claims: Claims) -> None:
        self._store = store
        self._claims = claims
        self._writes = 0
        self._was_empty = False  # the last claim
        self._turns = itertools.count(1)
        self._served: dict[tuple[str, str], int] = {}  # each lane's last turn, the latest last
        self._resting: dict[tuple[str, str], float] = {}
        self._further: dict[str, str] = {}  # for a graph with over a page of lanes, where the next page starts

    async def claim(self, graphs: Iterable[Graph[Any]], slots: int) -> Round:
        """If this is cancelled while it `is_writing`, what it has claimed stalls."""
        slots, waits, candidates = min(slots, _LARGEST_BATCH), {}, []
        for graph in graphs:
            found, waits[graph.name] = await self._survey(graph, slots)
            candidates += found
        candidates.sort(key=lambda each: (-each.priority, self._served.get(_key(each), 0), each.first.due_at))
        claims, until_room = await self._claim(candidates, slots)
        for each, seconds in zip(candidates, until_room, strict=True):
            waits[each.graph.name] = min(waits[each.graph.name], seconds)
        return Round(claims, waits)

    async def claim_thread(self, graph: Graph[Any], row: ThreadRow) -> Claim | None:
        """Out of turn, if it is due, has no lease, and its limits allow."""
        claims, _ = await self._claim([Candidate(graph, "", row, 0, 1, row.uid)], 1)
        return claims[0] if claims else None

    async def front_of_lane(self, graph: Graph[Any], row: ThreadRow) -> int | None:
        """Since when the first thread has been due in the lane where this one belongs."""
        read = partial(self._claims.read_lane, version=graph.version, limit=1, after=None)
        _, rows = await retrying(self._store, read, graph.name, lane_of(row, graph._limited_by))
        return rows[0].due_at if rows else None

    @property
    def is_writing(self) -> bool:
        return self._writes > 0

    def wake(self) -> None:
        """A thread has become due, perhaps in a lane that is resting."""
        self._resting.clear()

    async def _survey(self, graph: Graph[Any], slots: int) -> tuple[list[Candidate], float]:
        """The lanes that have due threads, and the seconds until another may."""
        now, lanes, wait = await self._read_lanes(graph, slots)
        if misplaced := [lane.name for lane in lanes if lane.due and _is_misplaced(graph, lane)]:
            has_more = await self._sort(graph, misplaced)
            now, lanes, wait = await self._read_lanes(graph, slots)
            wait = 0 if has_more else wait
        candidates, clock = [], time.monotonic()
        for lane in lanes:
            due_at = lane.first.due_at or 0
            if not lane.due:
                wait = min(wait, (due_at - now) / 1e6)
            elif self._resting.get((graph.name, lane.name), 0) > clock or _is_misplaced(graph, lane):
                wait = min(wait, _REST_SECONDS)
            else:
                candidates.append(Candidate(graph, lane.name, lane.first, priority_of(lane.first), lane.due))
        return candidates, wait

    async def _read_lanes(self, graph: Graph[Any], most: int) -> tuple[int, list[LaneRow], float]:
        """The first page, which has the highest priorities, and each further page in its turn."""

        async def page(start: str) -> tuple[int, Sequence[LaneRow]]:
            read = self._claims.read_lanes
            return await retrying(
                self._store, read, graph.name, version=graph.version, start=start, limit=_LANES, most=most
            )

        (now, lanes), wait = await page(""), math.inf
        if len(lanes) == _LANES:
            now, further = await page(max(self._further.pop(graph.name, ""), lanes[-1].name + " "))
            if len(further) == _LANES:
                self._further[graph.name], wait = further[-1].name + " ", 0
            lanes = [*lanes, *further]
        return now, [lane for lane in lanes if lane.name != ASIDE], wait

    async def _sort(self, graph: Graph[Any], lanes: Sequence[str]) -> bool:
        """Empty these lanes of their due threads, as far as one write goes; say whether more may be left."""
        read, rows = partial(self._claims.read_lane, version=graph.version, after=None), list[ThreadRow]()
        for lane in lanes:
            if len(rows) < _MOVES:
                rows += (await retrying(self._store, read, graph.name, lane, limit=_MOVES - len(rows)))[1]
        await self.move(graph, rows)
        return len(rows) == _MOVES

    async def move(self, graph: Graph[Any], rows: Sequence[ThreadRow]) -> None:
        """Put due threads in the lanes where they belong."""
        if rows:
            moves = [(row.uid, row.revision, lane_of(row, graph._limited_by)) for row in rows]
            await retrying(self._store, self._claims.write_lanes, moves)

    async def _claim(self, candidates: Sequence[Candidate], slots: int) -> tuple[list[Claim], list[float]]:
        """The claims, and for each candidate the seconds until it is worth another look."""
        # Where many lanes wait, the first few mostly fill the slots, and the others' quotas need not be read.
        for front in (candidates[: slots + _SPARE_LANES], candidates):
            quotas = {quota.name: quota for each in front for quota in each.quotas}
            now, usage = await self._read_usage(list(quotas)) if quotas else (0, {})
            rooms = {name: quota.size - usage[name].used for name, quota in quotas.items()}
            left = share_out(front, slots, rooms)
            chosen = [each for each in front if each.share]
            if len(front) == len(candidates) or len(chosen) == slots:
                break
        orders = [
            Order(each.graph.name, each.graph.version, each.lane, each.share, [q.name for q in each.quotas], each.uid)
            for each in chosen
        ]
        used = (name for name in quotas if left[name] < rooms[name])
        ceilings = [Ceiling(name, usage[name].taken + left[name], quotas[name].period) for name in used]
        claims = await self._write(orders, ceilings) if orders else []
        self._note_turns(chosen, bool(claims))

        def until_room(each: Candidate) -> float:
            ends = [usage[quota.name].frees_at or math.inf for quota in each.quotas if rooms[quota.name] <= 0]
            return (max(ends) - now) / 1e6 if ends else 0

        return claims, [*map(until_room, front), *[0] * (len(candidates) - len(front))]

    def _note_turns(self, chosen: Sequence[Candidate], has_claims: bool) -> None:
        for key in map(_key, chosen):
            self._served.pop(key, None)
            self._served[key] = next(self._turns)
        while len(self._served) > _LANES_REMEMBERED:
            del self._served[next(iter(self._served))]
        # One empty claim may only mean that a quota changed under it, which is no reason to pass over a priority.
        was_empty, self._was_empty = self._was_empty, bool(chosen) and not has_claims
        if was_empty and self._was_empty:  # others hold them locked; let lower lanes by meanwhile
            clock = time.monotonic()
            self._resting = {key: until for key, until in self._resting.items() if until > clock}
            self._resting |= dict.fromkeys(map(_key, chosen), clock + _REST_SECONDS)

    async def _read_usage(self, names: list[str]) -> tuple[int, dict[str, UsageRow]]:
        while True:
            now, rows = await retrying(self._store, self._claims.read_usage, names)
            usage = {row.quota: row for row in rows}
            if len(usage) == len(names):
                return now, usage
            await retrying(self._store, self._claims.write_quotas, [name for name in names if name not in usage])

    async def _write(self, orders: Sequence[Order], ceilings: Sequence[Ceiling]) -> list[Claim]:
        store, prefix, sent = self._store, str(uuid.uuid4())[:TOKEN_PREFIX], time.monotonic()
        self._writes += 1
        try:
            rows = await self._claims.write_claims(orders, ceilings, prefix)
        except TransientStorageError:
            await self._give_back_unanswered({order.graph for order in orders}, prefix)
            return []
        finally:
            self._writes -= 1
        rows = sorted(rows, key=lambda row: (-priority_of(row.before), row.before.due_at))
        return [Claim(store, row, prefix, sent) for row in rows]

    async def _give_back_unanswered(self, graphs: Iterable[str], prefix: str) -> None:
        """A claim whose reply was lost may have committed. Left alone, its threads would wait out a lease."""
        store = self._store
        for graph in graphs:
            after = None
            while True:
                now, rows = await retrying(
                    store, store.read_threads, graph=graph, status="running", limit=_MOVES, after=after
                )
                for row in rows:
                    if (row.lease or "").startswith(prefix):
                        before = row._replace(status="queued", due_at=row.updated_at)
                        await Claim(store, ClaimRow(now, before), prefix, 0).give_back(aside=False)
                if len(rows) < _MOVES:
                    break
                after = rows[-1].created_at, rows[-1].thread_id


def _key(candidate: Candidate) -> tuple[str, str]:
    return candidate.graph.name, candidate.lane


def _is_misplaced(graph: Graph[Any], lane: LaneRow) -> bool:
    """A lane's name says which labels it goes by, so its first thread speaks for all."""
    return lane.name != lane_of(lane.first, graph._limited_by)
