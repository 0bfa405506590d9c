"""What the entries of one superstep's journal add up to."""

from collections.abc import Iterable, Sequence

from pydantic_core import from_json

from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import Address, owner_key
from ilmek.storage.journal.waits import Wait
from ilmek.storage.rows import EntryRow

_TOO_LATE = frozenset({kinds.WITHDRAWN, kinds.TIMEOUT, kinds.STOPPED})


class Journal:
    """The latest entry for each task and key."""

    def __init__(self, rows: Iterable[EntryRow] = ()) -> None:
        self.tasks: dict[str, dict[str, Entry]] = {}
        self.asked: dict[Address, Wait] = {}  # every wait, also once closed: a withdrawn answer reopens its pause
        self.asked_seq: dict[Address, int] = {}
        self.open: dict[Address, Wait] = {}
        # Tokens that may be in the inbox. An append can forget a pause, but only a transition takes it out.
        self.listed: set[str] = set()
        self.exempt: dict[Address, Details] = {}
        self.refused: set[tuple[str, Address]] = set()  # the request id of each answer that its type refused
        self.held: dict[Address, list[str]] = {}  # see `Details.held`
        # Indexes of `open`, so that answering one of many pauses need not scan them all.
        self.tokens: dict[str, Address] = {}
        self.mail_waits: dict[Address, Wait] = {}
        self._pauses: dict[Address, Wait] = {}
        self._is_sorted = True
        self._deadlines: dict[Address, int] = {}
        self._borrowed: dict[str, dict[str, Entry]] = {}  # another journal's `tasks`, each copied at its first change
        self.report: Entry | None = None
        self.last = 0
        self.last_heard = 0  # the run that wrote this `seq` had read every answer before it
        for row in rows:
            self.apply(Entry.load(row))

    def apply(self, entry: Entry) -> None:
        _, seq, task, key, kind, value, _, details = entry
        if seq > self.last:
            self.last = seq
        if kind in kinds.ASIDE_KINDS:
            if kind == kinds.EXEMPT:
                self.exempt[task, key] = details
            elif kind == kinds.REPORT:
                self.report = entry
            elif kind == kinds.HEARD:
                self.last_heard = seq
                self.held.pop((task, key), None)
            return
        if (entries := self.tasks.get(task)) is None:
            entries = self.tasks[task] = {}
        elif self._borrowed and entries is self._borrowed.get(task):
            entries = self.tasks[task] = entries.copy()
        if kind == kinds.FORGOTTEN:
            entries.pop(key, None)
        elif kind == kinds.ANSWER and key in entries and entries[key].kind in _TOO_LATE:
            return  # the answer came after a live run had closed the pause
        else:
            entries[key] = entry
        if "held" in details:
            self.held[task, key] = details["held"]
        elif self.held:
            self.held.pop((task, key), None)
        if kind in kinds.OPEN_KINDS:
            wait = self.asked[task, key] = Wait.load(value)
            self._open((task, key), wait)
            self.asked_seq[task, key] = seq
            if wait.token:
                self.listed.add(wait.token)
            if wait.rejected_request is not None:
                self.refused.add((wait.rejected_request, (task, key)))
        elif self.open and (closed := self._close((task, key))) and kind != kinds.FORGOTTEN:
            self.listed.discard(closed.token)

    def _open(self, address: Address, wait: Wait) -> None:
        self._close(address)
        self.open[address] = wait
        if wait.token:
            self.tokens[wait.token], self._pauses[address], self._is_sorted = address, wait, False
        elif wait.signal or wait.child:
            self.mail_waits[address] = wait
        if wait.deadline is not None:
            self._deadlines[address] = wait.deadline

    def _close(self, address: Address) -> Wait | None:
        if (wait := self.open.pop(address, None)) is not None:
            self.tokens.pop(wait.token, None)
            self._pauses.pop(address, None)
            self.mail_waits.pop(address, None)
            self._deadlines.pop(address, None)
        return wait

    def close_waits(self) -> None:
        """For a stopped thread. Only steps' backoffs stay open, since an undo must still wait for its next attempt."""
        for address in [address for address in self.open if owner_key(address[1]) == address[1]]:
            self._close(address)
        self.listed.clear()

    def extended(self, rows: Sequence[EntryRow]) -> "Journal":
        """A copy, with these later entries applied. This journal must not change afterwards."""
        twin = Journal()
        for name, part in vars(self).items():
            if name != "_borrowed":
                setattr(twin, name, part.copy() if isinstance(part, dict | set) else part)
        twin._borrowed = self.tasks
        twin.read(rows)
        return twin

    def read(self, rows: Sequence[EntryRow]) -> None:
        """Apply stored rows. Each is parsed now, so that damage is found before anything runs on it."""
        for row in rows:
            self.apply(Entry.load(row))
            from_json(row.value)
        self._sort()

    def get(self, task: str, key: str) -> Entry | None:
        entries = self.tasks.get(task)
        return entries.get(key) if entries else None

    def copy_of(self, task: str) -> "Journal":
        """A journal of just this task and its subgraphs."""
        copy, prefix, own = Journal(), task + "/", self.tasks.get(task, {})
        has_calls = any(entry.kind == kinds.CALL for entry in own.values())
        for path in [task, *(path for path in self.tasks if path.startswith(prefix))] if has_calls else [task]:
            copy.tasks[path] = dict(self.tasks.get(path, {}))
            for address in ((path, key) for key in copy.tasks[path]):
                if address in self.exempt:
                    copy.exempt[address] = self.exempt[address]
                if address in self.asked:
                    copy.asked[address], copy.asked_seq[address] = self.asked[address], self.asked_seq[address]
                if address in self.open:
                    copy._open(address, self.open[address])
        copy.last = self.last
        return copy

    def undos_left(self) -> list[Address]:
        """The undos of failed sagas that have not finished."""
        return [
            (task, key)
            for task, entries in self.tasks.items()
            for entry in entries.values()
            if entry.kind == kinds.UNDOING
            for key in entry.details.get("undos", ())
            if key not in entries or entries[key].kind not in kinds.RESULT_KINDS
        ]

    def handler_steps(self) -> dict[Address, str]:
        """Completed steps that followed a failure which will be tried again, each with that failure's key."""
        return {
            (task, key): details["after"]
            for (task, key), details in self.exempt.items()
            if "after" in details and (entry := self.get(task, key)) and entry.kind in kinds.COMPLETED_KINDS
            if not (failed := self.get(task, details["after"])) or failed.kind not in kinds.RESULT_KINDS
        }

    def outcome(self, task: str) -> Entry | None:
        return self.get(task, kinds.OUTCOME)

    def pauses(self, now: int | None = None) -> dict[Address, Wait]:
        """The unanswered pauses in task order; given the time, only those that still take an answer."""
        self._sort()
        if now is None or (first := self.first_deadline()) is None or first > now:
            return self._pauses.copy()
        return {address: wait for address, wait in self._pauses.items() if not wait.is_due(now)}

    def _sort(self) -> None:
        if not self._is_sorted and len(self._pauses) > 1:
            self._pauses = dict(sorted(self._pauses.items(), key=lambda item: item[1].order))
        self._is_sorted = True

    def has_subgraphs(self) -> bool:
        return any("/" in task for task in self.tasks)

    def first_deadline(self) -> int | None:
        return min(self._deadlines.values()) if self._deadlines else None


def read_journal(rows: Sequence[EntryRow]) -> Journal:
    journal = Journal()
    journal.read(rows)
    return journal
