"""How a child's end reaches its parent: the write that ends the child also makes the parent look.

A thousand children may end while their parent runs, and its own writes must still get through. So only the first moves
its revision, and leaves `NUDGED` as the newest stamp. The rest just lock its row. Whoever writes the next revision on
top of that stamp cannot tell whether more have come since, and leaves the thread due.
"""

from abc import abstractmethod
from typing import Final, NamedTuple

from ilmek.storage.details import details_of
from ilmek.storage.extensions import Attachment, Extension
from ilmek.storage.rows import ThreadRow

NUDGED: Final = "child-ended!"  # as long as any stamp
ENDED: Final = ("done", "cancelled", "error", "aborted")  # no worker takes such a child any further


class Parents(Extension):
    """Lets one thread's transition wake another."""

    description = "parents of threads"

    @abstractmethod
    def nudging(self, uid: int, done: str | None = None) -> Attachment:
        """Lock the row of this thread, if it exists, until the write commits, and change it so:

        If it is "sleeping" or "interrupted", its `due_at` becomes now at the latest. Unless its `stamps` begin with
        "child-ended!", that goes in front of them, of which 192 characters are kept, and its `revision` grows by one.

        `done` is the id of a child that has ended well. If the row has the detail "awaited", a list of one other id,
        its `due_at` may stay as it is.
        """


class Parent(NamedTuple):
    thread_id: str
    uid: int
    graph: str


def parent_of(row: ThreadRow) -> Parent | None:
    parent = details_of(row).get("parent")
    return None if parent is None else Parent(*parent[: len(Parent._fields)])


def is_nudged(row: ThreadRow) -> bool:
    return row.stamps.startswith(NUDGED)
