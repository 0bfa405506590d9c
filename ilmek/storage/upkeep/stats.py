"""Counting threads by graph and status."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from ilmek.storage.commits import retrying
from ilmek.storage.extensions import Extension
from ilmek.storage.listings import to_datetime
from ilmek.storage.port import Port
from ilmek.storage.status import FINISHED, Status, status_of
from ilmek.storage.upkeep.retention import every_thread


class ThreadCount(BaseModel):
    """How many threads of a graph have a status.

    `waiting_since` is the last change of the one that has waited longest; `None` if they are running or finished.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    graph: str
    status: Status
    count: int
    waiting_since: datetime | None


class CountRow(NamedTuple):
    """The threads of one graph in one status."""

    graph: str
    status: str  # "stalled" for those stored as "running" whose lease has lapsed
    threads: int
    updated_at: int  # the earliest


class Counts(Extension):
    """Counts threads where they are stored. Without it, `stats` reads every thread's row."""

    description = "counts of threads"

    @abstractmethod
    async def read_counts(self) -> Sequence[CountRow]:
        """One row for each graph and status that has a thread, in any order, as of one instant."""


async def count_threads(port: Port) -> list[ThreadCount]:
    counts = port.extension(Counts)
    rows = await (retrying(port, counts.read_counts) if counts else _count_by_paging(port))
    # Not validated, so that a status which newer code has added is counted too.
    return [
        ThreadCount.model_construct(
            graph=row.graph,
            status=row.status,
            count=row.threads,
            waiting_since=None if row.status in (*FINISHED, "running") else to_datetime(row.updated_at),
        )
        for row in sorted(rows)
    ]


async def _count_by_paging(port: Port) -> Sequence[CountRow]:
    found: dict[tuple[str, str], CountRow] = {}
    async for now, row in every_thread(port):
        group = (row.graph, status_of(row, now))
        so_far = found.get(group) or CountRow(*group, 0, row.updated_at)
        found[group] = CountRow(*group, so_far.threads + 1, min(so_far.updated_at, row.updated_at))
    return list(found.values())
