"""Numbering one attempt's keys, finding their entries, and strict mode."""

import asyncio
import inspect
import sys
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from ilmek.errors import GraphError, NondeterminismError
from ilmek.runtime.scope.scopes import Halt, TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import owner_key

_NAMES = {
    **dict.fromkeys(kinds.JOIN_KINDS, "a join"),
    **dict.fromkeys(kinds.CALL_KINDS, "a subgraph call"),
    **dict.fromkeys(kinds.STEP_KINDS, "a step"),
    **dict.fromkeys(kinds.DRAIN_KINDS, "a drain"),
    **dict.fromkeys(kinds.RECEIVE_KINDS, "a receive"),
    **dict.fromkeys(kinds.TIMER_KINDS, "a sleep"),
    **dict.fromkeys(kinds.PAUSE_KINDS, "a pause"),
    **dict.fromkeys(kinds.SAGA_KINDS, "a saga"),
}
_NO_ENTRIES: dict[str, Entry] = {}


@dataclass(slots=True, eq=False)
class KeyUse:
    """One operation, as its attempt keeps track of it."""

    key: str  # with its number
    index: int  # among the attempt's operations
    entry: Entry | None  # as recorded when the operation was last looked up
    creator: "asyncio.Task[Any]"
    handling: BaseException | None  # the exception that the node was handling when it made the operation
    unawaited: Coroutine[Any, Any, Any] | None = None  # the coroutine that the node got, until it is awaited
    is_dormant: bool = False  # a saga, or an undo that has not been needed
    is_dropped: bool = False  # cancelled by a saga that is failing, and not by the node's own code
    step: str = ""  # a step's digests, as in `Details.call`; empty for any other operation
    subgraph: str = ""  # the same for a subgraph call, of its graph's name and its input
    result: tuple[str, str] | None = None  # the kind and JSON of a step's result, once its function has returned
    is_performing: bool = False  # a stop has come too late to keep its effect from beginning
    tokens: list[str] | None = None  # what a stoppable step has emitted
    timeout_in: float | None = None  # seconds until a timeout that fired before an earlier pass came to make it
    raised: BaseException | None = None
    setback: "Setback | None" = None
    halt: Halt | None = None  # its waits; for a subgraph call, the subgraph's
    waiter: "asyncio.Future[None] | None" = None  # set while it is idle; a failing saga cancels it

    @property
    def digests(self) -> str:
        return self.step or self.subgraph


@dataclass(slots=True)
class Setback:
    """How an operation ended without a result: it failed, or the node gave it up.

    With the kind `WOKE` it has its result, but a timeout fired first. That is kept or forgotten like a give-up.
    """

    kind: str
    error: BaseException
    rank: int
    followed_from: int  # the index of the first operation that could have been begun in answer to it
    details: Details = field(default_factory=Details)
    is_deliberate: bool = False  # given up by leaving a race; `error` is then the exception that left it, if any


def never_awaited(task: TaskScope, use: KeyUse) -> GraphError:
    return GraphError(f'node "{task.node.name}" did not await "{use.key}", so it never happened; put await before it')


class Keys:
    __slots__ = ("_journal", "_task", "_users", "asked", "counts", "stopped_at", "uses", "violation")

    def __init__(self, task: TaskScope) -> None:
        self._task = task
        self._journal = task.run.draft.journal
        self.counts: dict[str, int] = {}  # how often each key has been used
        self._users: dict[str, asyncio.Task[Any]] = {}
        self.uses: list[KeyUse] = []
        self.asked: dict[str, KeyUse] = {}
        self.stopped_at: int | None = None  # how many operations the node had made when it first got `Stopped`
        self.violation: BaseException | None = None  # fails the task, and stops its steps, even if the node catches it

    @property
    def entries(self) -> dict[str, Entry]:
        return self._journal.tasks.get(self._task.path, _NO_ENTRIES)

    def use(
        self, key: str, expected: frozenset[str], what: str, caller: "asyncio.Task[Any]", shareable: bool
    ) -> KeyUse:
        task = self._task
        if not shareable and (last_user := self._users.setdefault(key, caller)) is not caller:
            if task.run.options.strict and not last_user.done():
                raise self.violate(
                    f'used key "{key}" from two asyncio tasks at once, so its numbering would depend on timing; '
                    'give each its own key, such as f"tool:{call.id}"'
                )
            self._users[key] = caller
        number = self.counts.get(key, 0)
        self.counts[key] = number + 1
        key = f"{key}#{number}"
        entry = self._journal.tasks.get(task.path, _NO_ENTRIES).get(key)
        if entry is not None and entry.kind not in expected and entry.kind != kinds.STOPPED:
            if task.run.options.strict:
                raise self.violate(
                    f'recorded "{key}" as {_NAMES[entry.kind]} and now uses it for {what}; use a new key'
                )
            entry = None
        use = self.asked[key] = KeyUse(key, len(self.uses), entry, caller, sys.exception())
        self.uses.append(use)
        return use

    def take_back(self, use: KeyUse) -> None:
        """The next operation under this key gets its number, as on the pass that never made this one."""
        key, _, number = use.key.rpartition("#")
        self.counts[key] = int(number.partition(".")[0])
        del self.asked[use.key]
        use.is_dormant, use.entry = True, None

    def rename(self, use: KeyUse, key: str) -> None:
        del self.asked[use.key]
        use.key, use.entry, self.asked[key] = key, self.entries.get(key), use

    def is_exempt(self, key: str) -> bool:
        return (self._task.path, key) in self._task.run.draft.journal.exempt

    def keeps_its_place(self, key: str) -> bool:
        """Whether a replay is sure to give this up again, because no failure that came before it was forgotten."""
        marks = self._task.run.draft.journal.exempt.get((self._task.path, key))
        return marks is None or marks.get("in_order", False)

    def unasked(self) -> list[str]:
        return [key for key in self.entries if key not in self.asked and key and owner_key(key) == key]

    def violate(self, what: str, use: KeyUse | None = None) -> NondeterminismError:
        error = NondeterminismError(f'node "{self._task.node.name}" {what}')
        self.violation = self.violation or error
        if use is not None:
            use.raised = error
        return error

    def check_awaited(self) -> None:
        for use in self.uses:
            if use.unawaited is not None and inspect.getcoroutinestate(use.unawaited) == inspect.CORO_CREATED:
                use.unawaited.close()
                self.violation = self.violation or never_awaited(self._task, use)

    def check_all_asked(self, unasked: list[str]) -> None:
        if self._task.run.options.strict and (missed := [key for key in unasked if not self.is_exempt(key)]):
            self.violate(
                f"finished its replay without asking for recorded {', '.join(f'{key!r}' for key in missed[:10])}; "
                "decide only on the state and on step results, or pass strict=False if the code changed on purpose"
            )
