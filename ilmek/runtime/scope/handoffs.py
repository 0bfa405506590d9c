"""What `submit` says of a thread's turn."""

from typing import NamedTuple

from ilmek.arguments import checked_delay
from ilmek.errors import ArgumentError, ThreadStateError
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import required
from ilmek.storage.details import with_details
from ilmek.storage.mail.inputs import putting_off
from ilmek.storage.queue.claims import Claims
from ilmek.storage.queue.lanes import HIGHEST_PRIORITY, priority_of


class Turn(NamedTuple):
    priority: int = 0
    delay: int | None = None  # microseconds

    def stage(self, draft: Draft) -> None:
        """Give the thread its priority, which it keeps until it finishes or is submitted again."""
        if self.priority != priority_of(draft.row):
            draft.row = with_details(draft.row, priority=self.priority)

    def stage_for_input(self, draft: Draft) -> None:
        """For an input that has to wait. It lowers no priority that the work before it has."""
        if self.priority > 0:
            draft.row = with_details(draft.row, priority=max(self.priority, priority_of(draft.row)))
        if self.delay is not None:
            draft.row = putting_off(draft.row, draft.now() + self.delay)

    def stage_for_answer(self, draft: Draft) -> None:
        """For an answer that is only stored. A live run would act on it at once, whatever its delay."""
        is_live = draft.status == "running"
        if is_live and self.delay is not None and self.delay > 0:
            raise ThreadStateError(
                f'an answer to thread "{draft.row.thread_id}" cannot be put off, because a run is live on it; '
                "nothing was stored. Submit it without delay=, or call ctx.sleep after the pause"
            )
        if self.priority or not is_live:
            self.stage(draft)

    def due_at(self, draft: Draft) -> int | None:
        """A thread that is queued already keeps its place, unless it was put off."""
        if self.delay is not None:
            return draft.now() + self.delay
        return min(draft.row.due_at or 0, draft.now()) if draft.status == "queued" else None


def checked_turn(priority: object, delay: object, store: object) -> Turn:
    if not isinstance(priority, int) or isinstance(priority, bool) or abs(priority) > HIGHEST_PRIORITY:
        raise ArgumentError(f"priority must be a whole number within {HIGHEST_PRIORITY:,} of 0, not {priority!r}")
    if priority and isinstance(store, Checkpointer):
        required(store, Claims, "submit(priority=)")
    return Turn(int(priority), None if delay is None else checked_delay(delay, "delay"))
