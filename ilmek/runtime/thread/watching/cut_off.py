"""The steps that a run left in flight when it died or was cut off, before it had learned of a stop.

Nothing is stored when a step begins. But a replay takes the path of the first pass, so they are the steps with no
record that it comes to before it has any fresh result. It finishes them, or a payment could be made and not undone.
"""

from collections.abc import Sequence

from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.waking import Waking
from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import with_callers
from ilmek.storage.stopping.marks import was_cut_off


class CutOff:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # The stop has closed these waits, but that run saw them open.
        entries = ((address, journal.get(*address)) for address in journal.asked)
        waits = {address: journal.asked[address] for address, e in entries if e and e.kind in kinds.OPEN_KINDS}
        self._waking = Waking(journal, waits)
        self._were_running: dict[str, bool] = {}  # by task; false again once it has had a fresh result

    @classmethod
    def of(cls, draft: Draft) -> "CutOff | None":
        """For a stopped thread. A run that had learned of the stop has recorded what it had in flight."""
        if not was_cut_off(draft.row):
            return None
        entries = (entry for task in draft.journal.tasks.values() for entry in task.values())
        return None if any(each.kind in (kinds.FINISHING, kinds.STOPPED) for each in entries) else cls(draft.journal)

    def add_superstep(self, tasks: Sequence[str]) -> Sequence[str]:
        """Gives the tasks of which it is unknown whether they had begun, as they may have waited for a place.

        Tasks begin in order. So the first had, and so had all up to the last one with a record.
        """
        journal = self._journal
        known = 1 + max((index for index, task in enumerate(tasks) if task in journal.tasks), default=0)
        if tasks[0] in self._were_running:
            return ()
        for task in tasks[:known]:
            self._were_running[task] = journal.outcome(task) is None or not self._waking.stays_halted(task)
        return tasks[known:]

    def is_catching_up(self, task: str) -> bool:
        """Whether a step that this task comes to now may have been in flight."""
        return self._were_running.get(task, False)

    def note_fresh_result(self, task: str) -> None:
        self._were_running.update(dict.fromkeys(with_callers(task), False))
