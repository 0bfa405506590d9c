"""How much waits, and for how long: threads for a worker, and pauses for a person."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ilmek.storage.extensions import Extension
from ilmek.storage.port import Port

_ALL = 2**31 - 1


class BacklogRow(NamedTuple):
    """What waits of one kind in one graph."""

    graph: str
    part: str  # "due" for the threads that `read_due` would give, "pauses" for what `read_pauses` would
    size: int
    age: int  # microseconds since the earliest `due_at` or `created_at`, or 0 if there is none


class Backlogs(Extension):
    """What the metrics of queue and inbox read. It is called from another thread, on an event loop of its own."""

    description = "sizes of backlogs"
    place: Hashable
    """Equal for checkpointers that hold the same threads, which are then counted once."""

    @abstractmethod
    async def read_backlog(self, graph: str) -> Sequence[BacklogRow]:
        """The graph's two rows, "due" and then "pauses"."""


class ListedBacklogs(Backlogs):
    """Counts the port's listings, for a backend that has its rows at hand."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self.place = id(port)

    async def read_backlog(self, graph: str) -> Sequence[BacklogRow]:
        pauses = await self._port.read_pauses(graph=graph, node=None, thread_id=None, limit=_ALL, after=None)
        now, due = await self._port.read_due(graph, version=_ALL, limit=_ALL, after=None)
        return [
            BacklogRow(graph, "due", len(due), now - (due[0].due_at or 0) if due else 0),
            BacklogRow(graph, "pauses", len(pauses), now - pauses[0].created_at if pauses else 0),
        ]
