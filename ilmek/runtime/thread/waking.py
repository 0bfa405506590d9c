"""Which halted tasks stay halted when their superstep continues."""

from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address, with_callers
from ilmek.storage.journal.waits import Wait


class Waking:
    """A timer, mail or an eager answer wakes its task at once. Other answers do only when no pause is open."""

    def __init__(self, journal: Journal, open_waits: dict[Address, Wait] | None = None) -> None:
        waits = journal.open if open_waits is None else open_waits
        self._paused = any(wait.token for wait in waits.values())
        self._waiting = {path for task, _ in waits for path in with_callers(task)}
        self._woken: set[str] = set()
        self.causes: set[int] = set()  # the `seq` of each entry that wakes a task
        for (task, key), wait in journal.asked.items():
            entry, halted = journal.get(task, key), journal.outcome(task)
            if not entry or entry.kind not in kinds.ENDING_KINDS or not halted or halted.kind != kinds.HALTED:
                continue
            is_held_back = entry.kind == kinds.ANSWER and self._paused and not wait.eager
            if entry.seq > halted.details.get("since", halted.seq) and not is_held_back:
                self._woken.update(with_callers(task))
                self.causes.add(entry.seq)

    def stays_halted(self, task: str) -> bool:
        return task not in self._woken and (self._paused or task in self._waiting)
