"""An entry with its details, and how both fit in the port's row.

A row has no field to spare. So an entry with details is stored with `+` after its kind, and `[details,\\nvalue]` as its
value. Details that are only `call`, as most are, are stored as that text. Readers ignore details that they do not know.
"""

import sys
from typing import Any, NamedTuple, TypedDict, cast

from pydantic_core import from_json, to_json

from ilmek.state import has_remarks
from ilmek.storage.damage import WrittenByNewerCode
from ilmek.storage.journal import kinds
from ilmek.storage.rows import CheckpointRow, EntryRow, new_row

Rank = tuple[int, int]
"""Orders outcomes: the `seq` at which an operation finished, then for timers that share one, when each was due."""

# The high bits of an entry's `seq` are the revision under which its writer took the thread. So an answer stored
# during a live run cannot collide with that run's entries, and order needs no clock.
REVISION_SHIFT = 32
LAST = sys.maxsize
_WAIT_KINDS = kinds.PAUSE_KINDS | kinds.TIMER_KINDS


class Times(TypedDict):
    """Part of one pass of a node, in seconds from its start."""

    run: int  # the same for all parts of the pass, and higher for a later pass
    part: int  # from 0
    began: dict[str, float]  # by key
    handed: dict[str, float]  # when the node got each outcome
    fired: list[tuple[float, float]]  # when a timer fired, and since when it is known to have run


class Details(TypedDict, total=False):
    rank: int  # the `seq` at which it finished, if that is not the entry's own
    due: int  # when a timer was due, or a step's next attempt is
    call: str  # digests of a step's function or a call's graph, its arguments, and the code that began it
    by: str  # who answered, made the call, or recorded the step by hand
    request: str  # the id of the call that gave an answer
    by_hand: bool  # a step that `forget_step` removed
    attempts: int  # how many of a step's attempts have failed, or of a halted task's
    delay: float  # seconds from the last of those to the next
    took: float  # seconds from the node's start until it gave the operation up, or woke
    timed: bool  # it was given up by the clock, and not in answer to an outcome
    times: list[Times]  # of the pass on which the clock did that, or woke the node
    cancelled: int  # the `seq` at which a sync step was cancelled, which it then outlasted
    result: str  # the kind of entry that an abandoned step's late result would have had
    unentered: bool  # a subgraph call that was given up before its node's pass had gone into it
    dropped: bool  # given up by a failing saga, and not by the node's own code
    undos: list[str]  # the keys of a failed saga's undos, oldest first
    first: str  # the key of the first operation in a failed saga
    after: str  # the key of a forgotten failure that this operation followed
    handles: bool  # it was begun while the node was handling that failure
    in_order: bool  # it was given up before that failure came
    stopped: bool  # the task's result is no return, but the stop's doing
    child: list[Any]  # a joined child's status, graph and version
    held: list[str]  # the keys of its signals, which stay in the mailbox until the node has been given them
    since: int  # the `seq` at which a task halted


class Entry(NamedTuple):
    scope: int
    seq: int
    task: str
    key: str
    kind: str
    value: str
    at: int
    details: Details

    @classmethod
    def load(cls, row: EntryRow) -> "Entry":
        kind, value, details = row.kind.removesuffix("+"), row.value, Details()
        if kind not in kinds.KINDS:
            raise WrittenByNewerCode(f'a journal entry of kind "{row.kind[:40]}"')
        if kind != row.kind:
            first, value = value[:-1].split("\n", 1)
            stored = from_json(first[1:-1])
            details = {"call": stored} if type(stored) is str else cast(Details, {**stored})
        return new_row(cls, (row.scope, row.seq, row.task, row.key, kind, value, row.at, details))

    def row(self) -> EntryRow:
        scope, seq, task, key, kind, value, at, details = self
        if len(details) == 1 and "call" in details:  # digests need no escaping
            kind, value = kind + "+", f'["{details["call"]}",\n{value}]'
        # The first release would read the codec's remarks as data, so `+` makes it refuse the entry. A wait has none.
        elif details or (has_remarks(value) and kind not in _WAIT_KINDS):
            kind, value = f"{kind}+", f"[{to_json(details).decode()},\n{value}]"
        return new_row(EntryRow, (scope, seq, task, key, kind, value, at))

    @property
    def rank(self) -> Rank:
        details = self.details
        return details.get("rank", self.seq), details.get("due", LAST)


def load_checkpoint(entry: Entry) -> CheckpointRow:
    """A subgraph's checkpoint, from its entry. Fields that newer code has added are ignored."""
    return CheckpointRow(*from_json(entry.value)[: len(CheckpointRow._fields)])
