"""What crosses the `Checkpointer` port.

A backend stores these as they are and never looks inside the JSON. Times are microseconds since the epoch on the
backend's clock. No text holds NUL or a lone surrogate, and every integer fits in 64 signed bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

new_row = tuple.__new__
"""`new_row(EntryRow, fields)` is `EntryRow(*fields)` in half the time, for the rows that each step makes."""


class ThreadRow(NamedTuple):
    """A thread's one mutable row."""

    thread_id: str
    uid: int  # random: a thread that is deleted and made again is another thread
    graph: str
    version: int
    status: str  # never "stalled", which is "running" past `due_at`
    revision: int  # 1 at creation, and one more with each transition
    lease: str | None  # the token of the run that holds the thread
    due_at: int | None  # when a worker should look: the lease's end, the first timer, or the time it was queued
    error: str | None
    request_id: str | None  # of the call whose work is under way
    crashes: int  # runs in a row that lost their lease with `progress` unchanged
    progress: str  # how far the thread had come at its last takeover
    stamps: str  # a random mark for each recent transition, to tell whether one whose reply was lost went through
    created_at: int
    updated_at: int


class CheckpointRow(NamedTuple):
    """The state at one point, as a snapshot or as a delta on the row before. The highest `seq` is the head."""

    seq: int
    parent: int | None
    scope: int  # the `seq` at which this superstep began; it names the superstep's journal
    superstep: int
    version: int
    is_snapshot: bool
    state: str
    tasks: str  # empty in a delta that has the tasks of the row before
    last_entry: int | None  # at a pause, the `seq` of the journal's last entry
    at: int


class EntryRow(NamedTuple):
    """One entry of a superstep's journal. Entries are only added: the latest for a task and key counts."""

    scope: int
    seq: int
    task: str
    key: str
    kind: str
    value: str
    at: int


class PauseRow(NamedTuple):
    """An open pause as the inbox lists it. The journal is the authority; this is its index across threads."""

    token: str  # lower-case hexadecimal
    thread_id: str
    graph: str
    node: str
    created_at: int
    deadline: int | None
    document: str


class Transition(NamedTuple):
    """A new revision of a thread's row, with all that must commit together with it."""

    thread: ThreadRow
    checkpoints: Sequence[CheckpointRow] = ()
    entries: Sequence[EntryRow] = ()
    opened: Sequence[PauseRow] = ()
    closed: Sequence[str] = ()  # tokens; never one that is in `opened`
    request_id: str | None = None  # to remember for as long as the thread exists
    if_lapsed: bool = False  # a takeover: refuse it unless the stored `due_at` has come, as a renewal may have moved it


class Loaded(NamedTuple):
    """One consistent reading of a thread."""

    now: int
    thread: ThreadRow | None
    checkpoints: Sequence[CheckpointRow] = ()
    entries: Sequence[EntryRow] = ()
    request_seen: bool = False
