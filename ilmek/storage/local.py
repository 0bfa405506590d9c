"""What this process keeps beside a checkpointer: the states and long journals that it used last, and its live runs."""

import asyncio
import enum
import gc
import sys
import threading
import time
import types
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from ilmek.state import Values
from ilmek.storage.hints import Hints
from ilmek.storage.journal.fold import Journal
from ilmek.storage.port import Port
from ilmek.storage.rows import EntryRow

if TYPE_CHECKING:
    from ilmek.storage.streams.traffic import Traffic

_MAX_THREADS = 512  # cache entries; a thread's long journal is a second one
_ROW_BYTES = 64  # as JSON, besides its value
_PIECE_MEMORY = 64  # bytes to hold one item's JSON apart from the rest
_ROW_MEMORY, _WAIT_MEMORY = 500, 500  # bytes for an entry and for a pause, with their places in a `Journal`
_MAX_BYTES = 32 * 2**20  # of memory
_BYTES_PER_JSON_BYTE = 64  # assumed of what is not measured yet; tiny models come near it, and text takes 2
_NEVER_MEASURED = _MAX_BYTES // _MAX_THREADS // _BYTES_PER_JSON_BYTE
_CLOCK_KEPT = 250_000  # microseconds
_SHARED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, enum.Enum)

T = TypeVar("T")


class Cached(NamedTuple):
    """Valid only if the database's head has this `uid`, `seq` and `at`."""

    graph: object
    uid: int
    seq: int
    at: int
    tasks: str
    values: Values[Any]
    weight: int
    checked_tasks: Sequence[Any] | None

    @property
    def size(self) -> int:
        return self.values.size + len(self.tasks)

    @property
    def content(self) -> object:
        return self.values

    def measure(self) -> int:
        """The JSON is counted and not walked, since a list that grew has it in a long chain of pieces."""
        cells = self.values.cells.values()
        pieces = sum(len(cell.value) for cell in cells if isinstance(cell.value, list | dict))
        decoded = [self.checked_tasks, *(part for cell in cells for part in (cell.value, cell.copiers))]
        return self.size + pieces * _PIECE_MEMORY + _footprint(decoded)


class CachedJournal(NamedTuple):
    """The first entries of a superstep, and what they add up to. Neither is ever changed."""

    uid: int
    rows: Sequence[EntryRow]
    content: Journal
    size: int

    @staticmethod
    def size_of(rows: Sequence[EntryRow]) -> int:
        return sum(len(row.value) + _ROW_BYTES for row in rows)

    @property
    def weight(self) -> int:
        return self.size

    def measure(self) -> int:
        """Only what was parsed for a pause is walked. A value may be held with its details, and again without."""
        waits, texts = self.content.asked.values(), sum(sys.getsizeof(row.value) for row in self.rows)
        parsed = _footprint([part for wait in waits for part in (wait.payload, wait.answer_schema)])
        return 2 * texts + len(self.rows) * _ROW_MEMORY + len(waits) * _WAIT_MEMORY + parsed


class _Entry(NamedTuple):
    cached: Cached | CachedJournal
    measured: int  # bytes of memory, when last measured
    written: int  # bytes of JSON since then
    bytes: int


class StateCache:
    """Saves parsing a busy thread's state again on each call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, type], _Entry] = OrderedDict()
        self._bytes = 0

    def get(self, thread_id: str, graph: object) -> Cached | None:
        cached = self._get(thread_id, Cached)
        return cached if cached and cached.graph is graph else None

    def put(self, thread_id: str, cached: Cached | None) -> None:
        """`None` forgets all of the thread."""
        self._put((thread_id, Cached), cached)
        if cached is None:
            self.put_journal(thread_id, None)

    def get_journal(self, thread_id: str) -> CachedJournal | None:
        return self._get(thread_id, CachedJournal)

    def put_journal(self, thread_id: str, cached: CachedJournal | None) -> None:
        self._put((thread_id, CachedJournal), cached)

    def _get(self, thread_id: str, kind: type[T]) -> T | None:
        entry = self._entries.get(key := (thread_id, kind))
        if entry is None or not isinstance(entry.cached, kind):
            return None
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
        return entry.cached

    def _put(self, key: tuple[str, type], cached: Cached | CachedJournal | None) -> None:
        old, entry = self._entries.get(key), None
        if cached and cached.size <= _MAX_BYTES:
            entry = _weighed(cached, old, _MAX_BYTES - self._bytes + (old.bytes if old else 0))
        with self._lock:
            if old := self._entries.pop(key, None):
                self._bytes -= old.bytes
            if entry and entry.bytes <= _MAX_BYTES:
                self._entries[key] = entry
                self._bytes += entry.bytes
            while len(self._entries) > _MAX_THREADS or self._bytes > _MAX_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1].bytes


def _weighed(cached: Cached | CachedJournal, old: _Entry | None, room: int) -> _Entry:
    """Measure only when short of room, and once a sixteenth has been rewritten, so a call pays for what it wrote."""
    measured, written = 0, (size := cached.size)
    if old and old.measured and old.cached.uid == cached.uid:
        grown = cached.weight - old.cached.weight  # it falls at a snapshot, which hides how much was written
        if grown > 0 or cached.content is old.cached.content:
            measured, written = old.measured, old.written + max(grown, size - old.cached.size, 0)
    assumed = measured + written * _BYTES_PER_JSON_BYTE
    if assumed <= room or (assumed <= _MAX_BYTES and written <= max(_NEVER_MEASURED, size // 16)):
        return _Entry(cached, measured, written, assumed)
    measured = cached.measure()
    return _Entry(cached, measured, 0, measured)


def _footprint(level: list[Any]) -> int:
    """The bytes of these objects and of all that they hold, or some number past the cache's bound."""
    seen: set[int] = set()
    total = 0
    while level and total <= _MAX_BYTES:
        by_id = dict(zip(map(id, level), level, strict=True))
        seen |= (new := by_id.keys() - seen)
        by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for kind, run in groupby(map(by_id.__getitem__, new), type):
            by_type[kind] += run
        level = []
        for kind, objects in by_type.items():
            if not issubclass(kind, _SHARED):
                total += sum(map(sys.getsizeof, objects))
                level += gc.get_referents(*objects)
            if issubclass(kind, dict):  # the collector is not told of keys if all are text
                level += chain.from_iterable(objects)
    return total


class Holder(Protocol):
    """A live run, as other calls in its process see it. They may be on other threads."""

    def revoke(self, cause: str) -> None: ...

    def tell_of_stop(self, revision: int) -> None:
        """The row has been marked as stopped, at this revision."""

    def nudge(self) -> None:
        """Look for answers now: another call has just stored one."""


class Clock:
    """The database's time, from this process's latest readings of it. All times are in microseconds."""

    def __init__(self) -> None:
        self._offset: int | None = None
        self._read_at = 0

    def note(self, now: int, asked_at: int) -> None:
        """A reading that agrees with the earlier ones changes nothing, so a slow reply does not turn time back."""
        self._read_at = time.monotonic_ns() // 1000
        if self._offset is None or not asked_at + self._offset <= now <= self._read_at + self._offset:
            self._offset = now - self._read_at

    def now(self) -> int | None:
        """`None` unless it was read lately."""
        ours = time.monotonic_ns() // 1000
        return None if self._offset is None or ours - self._read_at > _CLOCK_KEPT else ours + self._offset


class Local:
    def __init__(self, port: Port) -> None:
        self.states = StateCache()
        self.clock = Clock()
        self.hints = Hints(port)
        self.traffic: dict[asyncio.AbstractEventLoop, Traffic] = {}
        self.holders: dict[str | None, Holder] = {}  # by lease token
        self.measured: set[str] = set()  # the graphs whose backlogs metrics report
