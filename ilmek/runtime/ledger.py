"""One call's working copy of a thread: what was read, and what is staged for the next write."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from ilmek.graphs.routing import ENTRY, Task, plan, task_names
from ilmek.results import Result
from ilmek.runtime.timeline import Timeline
from ilmek.state import Delta, Values
from ilmek.storage import journal as kinds
from ilmek.storage.cache import Cached
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import commit, new_stamps
from ilmek.storage.journal import Journal, Wait
from ilmek.storage.listings import Status, pending_of, status_of
from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow, ThreadRow, Transition

# An entry's `seq` starts with the revision under which its writer took the thread. So an answer stored beside a live
# run cannot collide with that run's entries, and order needs no clock.
_REVISION_SHIFT = 32


class Ledger:
    """`timeline` and `journal` already include what is staged. A ledger whose write failed is thrown away."""

    def __init__(self, store: Checkpointer | None, row: ThreadRow, now: int, timeline: Timeline, journal: Journal):
        self.store = store
        self.row = row
        self.timeline = timeline
        self.journal = journal
        self.status: Status = status_of(row, now)
        self.inbox = set(journal.listed)
        self.entries: list[EntryRow] = []
        self.checkpoints: list[CheckpointRow] = []
        self.fork_seq: int | None = None  # set when opened at an earlier checkpoint: the branch's first `seq`
        self.fork_entries: Sequence[EntryRow] = ()
        self._last_seq = (row.revision + 1) << _REVISION_SHIFT
        self._clock_offset = now - time.monotonic_ns() // 1000

    @classmethod
    def create(cls, store: Checkpointer | None, thread_id: str, now: int, timeline: Timeline) -> "Ledger":
        graph = timeline.graph
        uid = secrets.randbits(63)
        row = ThreadRow(
            thread_id, uid, graph.name, graph.version, "done", 0, None, None, None, None, 0, "", "", now, now
        )
        return cls(store, row, now, timeline, Journal())

    def now(self) -> int:
        """The database's time at the last read, plus the time since. This machine's wall clock plays no part."""
        return self._clock_offset + time.monotonic_ns() // 1000

    @property
    def checkpoint_id(self) -> str:
        return checkpoint_id(self.row.uid, self.timeline.head.seq)

    def result(self, run_id: str, status: Status | None = None, *, now: int | None = None) -> Result[Any]:
        return Result(
            status=status or self.status,
            state=self.timeline.values.view(),
            pending=[pending_of(wait, self.row.thread_id) for wait in self.journal.pauses(now).values()],
            thread_id=self.row.thread_id,
            run_id=run_id,
            checkpoint_id=self.checkpoint_id,
        )

    def next_seq(self) -> int:
        self._last_seq = max(self._last_seq, self.journal.last) + 1
        return self._last_seq

    def record(self, task: str, key: str, kind: str, value: str = "null") -> None:
        self.stage(EntryRow(self.timeline.head.scope, self.next_seq(), task, key, kind, value, self.now()))

    def stage(self, entry: EntryRow) -> None:
        self.journal.apply(entry)
        self.entries.append(entry)

    def begin_superstep(
        self, values: Values[Any], delta: Delta | None, tasks: Sequence[Task], *, completed: bool = False
    ) -> None:
        """Stage a checkpoint that leaves the old journal, with any pauses and timers, behind."""
        row = self.timeline.advance(values, delta, tasks, at=self.now(), seq=self.fork_seq, completed=completed)
        self.checkpoints.append(row)
        if self.journal.last:
            self.journal = Journal()
        self.fork_seq = None

    def mark(self, values: Values[Any] | None = None, delta: Delta | None = None) -> None:
        """Stage a checkpoint inside the unfinished superstep. One at a pause or a timer can be forked from there."""
        timeline = self.timeline
        row = timeline.advance(
            values or timeline.values,
            delta,
            timeline.tasks,
            at=self.now(),
            same_superstep=bool(timeline.tasks),
            last_entry=self.journal.last if self.journal.open else None,
        )
        self.checkpoints.append(row)

    def forget_results(self, timeline: Timeline, prefix: str = "") -> None:
        for name in task_names(timeline.tasks):
            if (outcome := self.journal.outcome(prefix + name)) and outcome.kind == kinds.RESULT:
                self.record(prefix + name, kinds.OUTCOME, kinds.FORGOTTEN)

    def adopt(self) -> None:
        """Stage what must be stored before this code works on the superstep: a fork, an upgrade or new defaults."""
        timeline = self.timeline
        upgraded = timeline.upgraded
        if self.fork_seq is not None:
            self._branch()
        if upgraded:
            self.forget_results(timeline)
        if timeline.unsaved:
            self.mark()

    def _branch(self) -> None:
        last_entry = self.timeline.head.last_entry
        self.begin_superstep(self.timeline.values, None, self.timeline.tasks)
        self.checkpoints[-1] = self.timeline.head = self.timeline.head._replace(last_entry=last_entry)
        now = self.now()
        tokens = iter(new_tokens(sum(entry.kind == kinds.PAUSE for entry in self.fork_entries)))
        for entry in self.fork_entries:
            if entry.kind == kinds.PAUSE:
                entry = entry._replace(value=Wait.load(entry.value).opened(next(tokens), now).dump())
            self.stage(entry._replace(scope=self.timeline.head.scope))

    def fire_timers(self) -> None:
        now = self.now()
        for slot, wait in list(self.journal.open.items()):
            if wait.is_due(now):
                self.record(*slot, kinds.TIMEOUT if wait.token else kinds.SLEPT)

    async def transition(
        self, status: Status, *, lease: str | None = None, error: str | None = None, request_id: str | None = None
    ) -> bool:
        """Commit all that is staged with a new status. False means that the thread changed since it was read."""
        old, timeline, now = self.row, self.timeline, self.now()
        stored_status = "running" if status == "stalled" else status
        row = old._replace(
            version=max(old.version, timeline.head.version),
            status=stored_status,
            revision=old.revision + 1,
            stamps=new_stamps(old.stamps),
            lease=lease,
            due_at=self._due_at(status, now),
            error=error,
            crashes=old.crashes if stored_status == "running" else 0,
            updated_at=now,
        )
        pauses = {wait.token: wait for wait in self.journal.open.values() if wait.token}
        opened = [
            PauseRow(token, row.thread_id, row.graph, wait.node, wait.created_at, wait.deadline, wait.dump())
            for token, wait in pauses.items()
            if token not in self.inbox
        ]
        change = Transition(row, self.checkpoints, self.entries, opened, list(self.inbox - pauses.keys()), request_id)
        if self.store is not None and not await commit(self.store, change):
            return False
        self.row, self.status, self.inbox = row, status, set(pauses)
        self.entries, self.checkpoints = [], []
        if lease is None:
            self.cache()
        return True

    def _due_at(self, status: Status, now: int) -> int | None:
        if status in ("queued", "stalled"):
            return self.row.due_at if status == self.status and self.row.due_at is not None else now
        return self.journal.first_deadline() if status in ("interrupted", "sleeping") else None

    def cache(self) -> None:
        timeline = self.timeline
        if self.store is not None and not timeline.unsaved:
            head = timeline.head
            cached = Cached(
                timeline.graph, self.row.uid, head.seq, head.at, head.tasks, timeline.values, timeline.weight
            )
            self.store._states.put(self.row.thread_id, cached)


def entry_tasks(timeline: Timeline, values: Values[Any]) -> Sequence[Task]:
    """The tasks that START leads to. If routing fails the input is kept all the same, and the run meets the failure."""
    try:
        return plan(timeline.graph, values, [(ENTRY.node, None)])
    except Exception:
        return [ENTRY]


def unfinished_nodes(tasks: Sequence[Task], journal: Journal) -> list[str]:
    outcomes = [journal.outcome(name) for name in task_names(tasks)]
    return [task.node for task, end in zip(tasks, outcomes, strict=True) if not end or end.kind != kinds.RESULT]


def checkpoint_id(uid: int, seq: int) -> str:
    return f"{uid:016x}-{seq}"


def new_tokens(count: int) -> list[str]:
    """Sorted, because the inbox orders pauses of one instant by token and they are handed out in task order."""
    return sorted(secrets.token_hex(16) for _ in range(count))
