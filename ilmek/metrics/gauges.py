"""What waits in the database: the queue and the inbox. They are read when the SDK collects, and at no other time."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ilmek.logs import log
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.upkeep.backlog import BacklogRow, Backlogs

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter, Observation

_PATIENCE = 5.0  # seconds; the SDK gives a whole collection 10 or more

_Figure = Callable[[list[BacklogRow]], float]


def _total(rows: list[BacklogRow]) -> float:
    return sum(row.size for row in rows)


def _age(rows: list[BacklogRow]) -> float:
    return max((row.age / 1e6 for row in rows), default=0.0)


_GAUGES: list[tuple[str, str, _Figure, str, str]] = [
    ("ilmek.queue.depth", "due", _total, "{thread}", "Threads that are due for a worker"),
    ("ilmek.queue.age", "due", _age, "s", "How long the oldest of them has been due"),
    ("ilmek.pauses.open", "pauses", _total, "{pause}", "Pauses that take an answer"),
    ("ilmek.pauses.age", "pauses", _age, "s", "How long ago the oldest of them was asked"),
]


class Gauges:
    def __init__(self, meter: "Meter") -> None:
        self._stores: WeakValueDictionary[int, Checkpointer] = WeakValueDictionary()
        self._reading: dict[str, list[BacklogRow]] = {}  # by graph
        self._have_seen_it: set[str] = set()
        for name, part, figure, unit, description in _GAUGES:
            meter.create_observable_gauge(name, [partial(self._observe, name, part, figure)], unit, description)

    def watch(self, store: Checkpointer, graph: str) -> None:
        """Report this graph's backlog until the checkpointer is closed or dropped."""
        local_of(store).measured.add(graph)
        self._stores[id(store)] = store

    def _observe(self, name: str, part: str, figure: _Figure, options: object) -> Iterable["Observation"]:
        from opentelemetry.metrics import Observation

        # The gauges share one reading. A gauge that asks for a second time begins the next collection.
        if name in self._have_seen_it or not self._have_seen_it:
            self._reading, self._have_seen_it = self._read(), set()
        self._have_seen_it.add(name)
        return [
            Observation(figure([row for row in rows if row.part == part]), {"ilmek.graph": graph})
            for graph, rows in self._reading.items()
        ]

    def _read(self) -> dict[str, list[BacklogRow]]:
        """On a loop of its own: the SDK may call from any thread, and the application's loop may be what is stuck."""
        readings: list[dict[str, list[BacklogRow]]] = []
        if (places := self._places()) and threading.main_thread().is_alive():  # at exit, no thread may start
            reader = threading.Thread(target=lambda: readings.append(asyncio.run(_read_all(places))), daemon=True)
            reader.start()
            reader.join(_PATIENCE + 1)
        return readings[0] if readings else {}

    def _places(self) -> list[tuple[Backlogs, str]]:
        """Each graph of each database once, however many checkpointers have served it."""
        places: dict[object, tuple[Backlogs, str]] = {}
        for reference in self._stores.valuerefs():
            if (store := reference()) is not None and (backlogs := store.extension(Backlogs)):
                places |= {(backlogs.place, graph): (backlogs, graph) for graph in local_of(store).measured.copy()}
        return list(places.values())


async def _read_all(places: list[tuple[Backlogs, str]]) -> dict[str, list[BacklogRow]]:
    """A graph whose backlog cannot be read is left out, since a zero would silence its alerts."""
    results = await asyncio.gather(
        *(asyncio.wait_for(backlogs.read_backlog(graph), _PATIENCE) for backlogs, graph in places),
        return_exceptions=True,
    )
    found: dict[str, list[BacklogRow]] = {}
    unknown = set()
    for (_, graph), result in zip(places, results, strict=True):
        if isinstance(result, BaseException):
            log(logging.WARNING, 'could not read the queue and inbox of graph "%s" for metrics: %r', graph, result)
            unknown.add(graph)
        else:
            found.setdefault(graph, []).extend(result)
    return {graph: rows for graph, rows in found.items() if graph not in unknown}
