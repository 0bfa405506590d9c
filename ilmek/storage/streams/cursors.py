"""Where events stand in their thread. A cursor is worked out from the thread's row, so no writer has to read one.

The run that claims revision `r` numbers its events from `r * SPAN + 1`, and starts each superstep at a round number.
The transition that ends it, as revision `e`, stores its `run_end` at `e * SPAN`. So cursors grow, with gaps.
"""

from typing import NamedTuple

from ilmek.storage.details import details_of, with_details
from ilmek.storage.rows import ThreadRow

SPAN = 10**9  # leaves nine million revisions within the integers that JavaScript holds
KEPT_FOR = 86_400 * 10**6  # microseconds after a run's end
UNDER_WAY = ("queued", "running")

# Past either of these, `state_cursor` is earlier than it need be. It is never later.
_SUPERSTEP_SPAN, _MOST_SUPERSTEPS = 10**5, 5_000


class Mark(NamedTuple):
    """In the details of a publishing thread's row, for as long as its work is under way."""

    run: str | None  # the run whose `run_end` is not stored yet
    revision: int  # at which the mark was made
    scope: int  # the superstep at that time
    scope_cursor: int  # where that superstep's events begin, perhaps in a run that was cut off
    start_cursor: int  # where the work's events begin
    cut_at: int | None = None  # when the first run of this work ended, whose events go a day later

    def without_run(self, now: int) -> "Mark":
        return self._replace(run=None, cut_at=self.cut_at or now)

    def state_cursor(self, scope: int) -> int:
        """The events after this cursor are those of the superstep `scope` and later."""
        if scope <= self.scope:
            return self.scope_cursor
        return self.revision * SPAN + min(scope - self.scope, _MOST_SUPERSTEPS) * _SUPERSTEP_SPAN


def mark_of(row: ThreadRow) -> Mark | None:
    stored = details_of(row).get("stream")
    return None if stored is None else Mark._make(stored[name] for name in Mark._fields)


def with_mark(row: ThreadRow, mark: Mark | None) -> ThreadRow:
    return with_details(row, stream={} if mark is None else mark._asdict())


def standing_mark(row: ThreadRow, scope: int, now: int) -> Mark:
    """The row's mark, or one that begins here. It never leads to events that may soon be dropped."""
    if row.status not in UNDER_WAY or (mark := mark_of(row)) is None:
        return new_mark(row.revision, scope)
    if mark.cut_at is None or now - mark.cut_at < KEPT_FOR // 2:
        return mark
    return new_mark(row.revision, scope) if mark.run is None else new_mark(mark.revision, mark.scope, mark.run)


def new_mark(revision: int, scope: int, run: str | None = None) -> Mark:
    return Mark(run, revision, scope, revision * SPAN, revision * SPAN)
