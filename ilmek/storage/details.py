"""Small facts about a thread that its frozen row has no field for.

They ride on the row, so they come with each read of it and change only by a transition. They hold no user's value.
"""

from typing import Any, TypedDict, Unpack, cast

from ilmek.storage.extensions import Extension
from ilmek.storage.rows import ThreadRow


class ThreadDetails(TypedDict, total=False):
    """Plain JSON. Keys that newer code has added are ignored, and written back as they were."""

    labels: dict[str, str]
    started_by: str
    assigns: bool  # one of its pauses has had assignees, and so tags that must go when it closes
    stream: dict[str, Any]  # where the stored events of the work under way stand: a `Mark`
    publishes: bool  # so that `cancel`, which has no graph, tells the readers of a thread that was at rest
    parent: list[Any]  # of a child: see `Parent`
    awaited: list[str]  # of a parent: see `Parents.nudging`
    inputs: int  # how many inputs have had to wait, which is the number of the latest
    waiting: int  # how many of the latest still do
    put_off: list[list[int]]  # the number and the time of each that was submitted with a delay
    turn: int  # the number of the one whose work is under way
    stop: bool  # the unfinished work is to wind down
    begun: int  # the scope of a superstep whose tasks may have begun, although the status no longer says so
    cut_off: str  # a run may have left steps in flight; its lease, if it still held the thread when the stop came
    priority: int
    lane: str  # where workers look for it; see queue/lanes.py


class DetailedRow(ThreadRow):
    """A `ThreadRow`, equal to the same row without them, that also has `details`: a dict of plain JSON."""

    details: ThreadDetails

    @classmethod
    def of(cls, row: ThreadRow, details: ThreadDetails) -> "DetailedRow":
        """The row with these details."""
        made = cls._make(row)
        made.details = details
        return made

    def _replace(self, /, **changes: Any) -> "DetailedRow":
        return self.of(super()._replace(**changes), self.details)


class DetailedRows(Extension):
    """A promise with no methods: a transition stores a `DetailedRow`'s details, and each read gives them back."""

    description = "details on a thread's row"


_NO_DETAILS = ThreadDetails()


def details_of(row: ThreadRow) -> ThreadDetails:
    """Not to be changed in place."""
    return row.details if isinstance(row, DetailedRow) else _NO_DETAILS


def with_details(row: ThreadRow, **changes: Unpack[ThreadDetails]) -> ThreadRow:
    """A detail that is empty, zero or false is left out, so that most rows have none."""
    kept = {name: value for name, value in (details_of(row) | changes).items() if value}
    return DetailedRow.of(row, cast(ThreadDetails, kept)) if kept else ThreadRow._make(row)
