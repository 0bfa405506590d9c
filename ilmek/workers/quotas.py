"""Which quotas a thread counts against, and how slots are shared out among lanes within them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ilmek.arguments import checked_delay
from ilmek.graphs.compiled import Graph
from ilmek.storage.details import details_of
from ilmek.storage.queue.lanes import digest
from ilmek.storage.rows import ThreadRow


class Quota(NamedTuple):
    name: str  # it leaves out the size, so that a deploy which changes only that keeps the count
    size: int
    period: int  # microseconds; 0 for a limit on concurrency


def quotas_of(graph: Graph[Any], row: ThreadRow) -> list[Quota]:
    labels, found = details_of(row).get("labels", {}), []
    for limit in graph.limits:
        value = None if limit.per is None else labels.get(limit.per)
        if limit.concurrency is not None:
            found.append(Quota(digest(graph.name, limit.per, value, 0), limit.concurrency, 0))
        if limit.rate is not None:
            period = checked_delay(limit.period, "period")
            found.append(Quota(digest(graph.name, limit.per, value, period), limit.rate, period))
    return list({quota.name: quota for quota in sorted(found, reverse=True)}.values())  # the smallest of each name


@dataclass
class Candidate:
    """A lane with due threads, or one such thread."""

    graph: Graph[Any]
    lane: str
    first: ThreadRow
    priority: int
    due: int
    uid: int | None = None
    share: int = 0

    @cached_property
    def quotas(self) -> list[Quota]:
        return quotas_of(self.graph, self.first)


def share_out(candidates: Sequence[Candidate], slots: int, rooms: Mapping[str, int]) -> dict[str, int]:
    """Give each its `share`, one slot at a time in the order given, which must be by falling priority.

    A priority gets only what those above it cannot use. Gives the room that is left in each quota.
    """
    left = dict(rooms)
    by_priority: dict[int, list[Candidate]] = {}
    for each in candidates:
        each.share = 0
        by_priority.setdefault(each.priority, []).append(each)
    for waiting in by_priority.values():
        while waiting and slots:
            served = []
            for each in waiting:
                if slots and each.share < each.due and all(left[quota.name] > 0 for quota in each.quotas):
                    each.share += 1
                    slots -= 1
                    for quota in each.quotas:
                        left[quota.name] -= 1
                    served.append(each)
            waiting = served
    return left
