"""One call's working copy of a thread: what was read, and the rows staged for its next write."""

import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ilmek.graphs.routing import Task, task_names
from ilmek.runtime.thread.head import Head
from ilmek.state import Delta, Values
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.extensions import Attachment
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import REVISION_SHIFT, Details, Entry
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address
from ilmek.storage.rows import CheckpointRow, EntryRow, ThreadRow, new_row
from ilmek.storage.status import Status, status_of
from ilmek.storage.stopping.marks import without_stop

if TYPE_CHECKING:
    from ilmek.runtime.thread.mail.arrivals import Mail
    from ilmek.runtime.thread.publishing.publisher import Publisher


class Fork(NamedTuple):
    """A branch that is not stored yet: the `seq` of its first checkpoint, and the entries that it copies."""

    seq: int
    entries: Sequence[EntryRow]


class Draft:
    """`head` and `journal` already include what is staged."""

    publisher: "Publisher | None" = None  # while a run that publishes holds the thread
    mail: "Mail | None" = None  # made when a wait first needs it

    def __init__(self, store: Checkpointer | None, row: ThreadRow, now: int, head: Head, journal: Journal) -> None:
        self.store = store
        self.row = row
        self.head = head
        self.journal = journal
        self.status: Status = status_of(row, now)
        self.inbox = set(journal.listed)  # the tokens of this thread's rows in the stored inbox
        self.entries: list[EntryRow] = []
        self.checkpoints: list[CheckpointRow] = []
        self.attachments: list[Attachment] = []
        self.changes_inbox = False  # what is staged needs a transition, since an append cannot reach the inbox
        self.news: dict[Address, int] = {}  # the `seq` of each answer or timer that came during this run
        self.fork: Fork | None = None
        self._last_seq = (row.revision + 1) << REVISION_SHIFT
        self._clock_offset = now - time.monotonic_ns() // 1000

    @classmethod
    def create(cls, store: Checkpointer | None, thread_id: str, now: int, head: Head) -> "Draft":
        uid, graph = secrets.randbits(63), head.graph
        row = ThreadRow(
            thread_id, uid, graph.name, graph.version, "done", 0, None, None, None, None, 0, "", "", now, now
        )
        return cls(store, row, now, head, Journal())

    def now(self) -> int:
        """The database's time at the last read, plus the time since. This machine's wall clock plays no part."""
        return self._clock_offset + time.monotonic_ns() // 1000

    def next_seq(self) -> int:
        if self._last_seq < self.journal.last:
            self._last_seq = self.journal.last
        self._last_seq += 1
        return self._last_seq

    def record(self, task: str, key: str, kind: str, value: str = "null", details: Details | None = None) -> Entry:
        fields = self.head.checkpoint.scope, self.next_seq(), task, key, kind, value, self.now(), details or {}
        self.stage(entry := new_row(Entry, fields))
        return entry

    def stage(self, entry: Entry) -> None:
        if entry.kind == kinds.PAUSE or (self.inbox and (entry.task, entry.key) in self.journal.open):
            self.changes_inbox = True
        self.journal.apply(entry)
        self.entries.append(entry.row())

    def begin_superstep(
        self, values: Values[Any], delta: Delta | None, tasks: Sequence[Task], *, completed: bool = False
    ) -> None:
        """Stage a checkpoint with an empty journal. The old one's pauses and timers are dropped."""
        if not completed:  # new input or a fork, which an earlier stop was not meant for
            self.row = without_stop(self.row)
        seq = self.fork.seq if self.fork else None
        resumes_subgraphs = self.fork is not None and self.journal.has_subgraphs()
        self.checkpoints.append(
            self.head.advance(
                values, delta, tasks, at=self.now(), seq=seq, completed=completed, resumes_subgraphs=resumes_subgraphs
            )
        )
        if self.journal.last:
            self.journal, self.news = Journal(), {}
        self.fork = None

    def mark(self, values: Values[Any] | None = None, delta: Delta | None = None) -> None:
        """Stage a checkpoint inside the unfinished superstep, which keeps its journal."""
        head = self.head
        row = head.advance(
            values or head.values,
            delta,
            head.tasks,
            at=self.now(),
            same_superstep=bool(head.tasks),
            resumes_subgraphs=self.journal.has_subgraphs(),
            last_entry=self.journal.last if self.journal.open else None,
        )
        self.checkpoints.append(row)

    def forget_results(self, head: Head, prefix: str = "") -> None:
        """Make the finished tasks of the root's or a subgraph's superstep replay."""
        for name in task_names(head.tasks):
            if (outcome := self.journal.outcome(prefix + name)) and outcome.kind == kinds.RESULT:
                self.record(prefix + name, kinds.OUTCOME, kinds.FORGOTTEN)
