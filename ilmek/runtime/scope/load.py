"""Telling a worker when one of its runs is only backing off, so that another run can have its slot."""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")
Activity = Literal["tasks", "calls", "steps", "backoffs"]


class WorkerSlot(Protocol):
    """One unit of a worker's `concurrency`."""

    def lend(self) -> None: ...

    async def reclaim(self) -> None:
        """Return once the run has a slot again; at once if it has one."""


class Load:
    """Counts what a run is doing, and lends its slot when every task is waiting between attempts."""

    def __init__(self, worker_slot: WorkerSlot) -> None:
        self.worker_slot = worker_slot
        self._counts = {"tasks": 0, "calls": 0, "steps": 0, "backoffs": 0}

    @contextmanager
    def counting(self, what: Activity) -> Iterator[None]:
        self._change(what, 1)
        try:
            yield
        finally:
            self._change(what, -1)

    async def counted(self, what: Activity, work: Coroutine[Any, Any, T]) -> T:
        self._change(what, 1)  # spelt out, since every task and step of a worker comes this way
        try:
            return await work
        finally:
            self._change(what, -1)

    def _change(self, what: str, by: int) -> None:
        counts = self._counts
        counts[what] += by
        # A task that is in a call does no work itself: the subgraph's tasks are counted in its place.
        if (
            counts["backoffs"]
            and counts["backoffs"] >= max(counts["tasks"] - counts["calls"], 1)
            and not counts["steps"]
        ):
            self.worker_slot.lend()
