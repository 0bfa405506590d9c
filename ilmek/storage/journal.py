"""What the lines of one superstep's journal add up to."""

from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from pydantic_core import from_json, to_json

from ilmek.storage.rows import EntryRow

# What a task's key can hold. These names are stored.
STEP: Final = "step"
UNTYPED: Final = "untyped"  # a step's result that needs `returns=` to be read
FAILURE: Final = "failure"
CALL: Final = "call"
PAUSE: Final = "pause"
ANSWER: Final = "answer"
TIMEOUT: Final = "timeout"
TIMER: Final = "timer"
SLEPT: Final = "slept"

# How a task ended, under the key OUTCOME, while its superstep is unfinished.
OUTCOME: Final = ""
RESULT: Final = "result"
HALTED: Final = "halted"

CHECKPOINT: Final = "checkpoint"  # of a subgraph, with the call's path as its task
FORGOTTEN: Final = "forgotten"  # removes the key
EXEMPT: Final = "exempt"  # keeps the key, and excuses it from strict mode

STEP_KINDS: Final = frozenset({STEP, UNTYPED, FAILURE})
CALL_KINDS: Final = frozenset({CALL, FAILURE})
PAUSE_KINDS: Final = frozenset({PAUSE, ANSWER, TIMEOUT})
TIMER_KINDS: Final = frozenset({TIMER, SLEPT})
KEYED_KINDS: Final = STEP_KINDS | CALL_KINDS | PAUSE_KINDS | TIMER_KINDS
KINDS: Final = KEYED_KINDS | {RESULT, HALTED, CHECKPOINT, FORGOTTEN, EXEMPT}

Slot = tuple[str, str]  # a task's path and a key


class Wait(NamedTuple):
    """A pause, or with no token a timer."""

    id: str
    node: str
    key: str
    order: list[int]
    created_at: int
    deadline: int | None
    token: str = ""
    payload: Any = None
    answer_schema: dict[str, Any] | None = None
    rejected: str | None = None
    rejected_request: str | None = None

    def dump(self) -> str:
        return to_json(self._asdict()).decode()

    @classmethod
    def load(cls, text: str) -> "Wait":
        return cls(**from_json(text))

    def opened(self, token: str, now: int) -> "Wait":
        """A new asking, with the whole time to answer."""
        deadline = None if self.deadline is None else now + self.deadline - self.created_at
        return self._replace(token=token, created_at=now, deadline=deadline)

    def is_due(self, now: int) -> bool:
        return self.deadline is not None and self.deadline <= now


class Journal:
    """The latest entry for each task and key."""

    __slots__ = ("asked", "exempt", "last", "listed", "open", "tasks")

    def __init__(self, rows: Iterable[EntryRow] = ()) -> None:
        self.tasks: dict[str, dict[str, EntryRow]] = {}
        self.asked: dict[Slot, Wait] = {}  # kept after the answer, which may be withdrawn
        self.open: dict[Slot, Wait] = {}
        # Tokens that may be in the inbox. An append can forget a pause, but only a transition takes it out.
        self.listed: set[str] = set()
        self.exempt: set[Slot] = set()
        self.last = 0
        for row in rows:
            self.apply(row)

    def apply(self, row: EntryRow) -> None:
        slot = (row.task, row.key)
        self.last = max(self.last, row.seq)
        if row.kind == EXEMPT:
            self.exempt.add(slot)
            return
        entries = self.tasks.setdefault(row.task, {})
        if row.kind == FORGOTTEN:
            entries.pop(row.key, None)
        else:
            entries[row.key] = row
        if row.kind in (PAUSE, TIMER):
            wait = self.asked[slot] = self.open[slot] = Wait.load(row.value)
            if wait.token:
                self.listed.add(wait.token)
        elif (closed := self.open.pop(slot, None)) and row.kind in (ANSWER, TIMEOUT):
            self.listed.discard(closed.token)

    def outcome(self, task: str) -> EntryRow | None:
        entries = self.tasks.get(task)
        return entries.get(OUTCOME) if entries else None

    def pauses(self, now: int | None = None) -> dict[Slot, Wait]:
        """The unanswered pauses in task order; given the time, only those that still take an answer."""
        found = [item for item in self.open.items() if item[1].token and (now is None or not item[1].is_due(now))]
        return dict(sorted(found, key=lambda item: item[1].order))

    def first_deadline(self) -> int | None:
        return min((wait.deadline for wait in self.open.values() if wait.deadline is not None), default=None)


# A task's path is its name, `node` or `node#n`. Inside a subgraph it is `<caller's path>/<key>/<superstep>/<name>`.


def call_path(caller: str, key: str) -> str:
    return f"{caller}/{key.replace('%', '%25').replace('/', '%2F')}"


def with_callers(task: str) -> list[str]:
    parts = task.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1, 3)]


def node_of(task: str) -> str:
    return task.rpartition("/")[2].partition("#")[0]
