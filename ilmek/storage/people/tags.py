"""The index behind the filters of `threads` and `pending`.

A tag is a digest of one fact about a thread or an open pause, such as a label or an assignee. The thread's details and
its journal are the authority. A pause has its thread's labels as tags of its own, so that one walk gives a page.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from ilmek.storage.details import details_of
from ilmek.storage.extensions import Attachment, Extension
from ilmek.storage.port import Port
from ilmek.storage.rows import PauseRow, ThreadRow


class TagRow(NamedTuple):
    """One tag of a thread or of one of its pauses. It is deleted with the thread."""

    uid: int
    name: str  # the thread's id, or the pause's token
    tag: str
    created_at: int  # of that thread or pause


class TagQuery(NamedTuple):
    """Which page to read, of the rows that have a tag from each list in `wanted`, and none from `unwanted`."""

    wanted: Sequence[Sequence[str]]
    unwanted: Sequence[str]
    limit: int
    after: tuple[int, str] | None  # the last row of the page before, in the direction of reading
    newest_first: bool


class Tags(Extension):
    """Tags on threads and pauses, and listings by them. A backend that offers it offers `Attachments` too."""

    description = "an index of labels and people"

    @abstractmethod
    def tagging(self, rows: Sequence[TagRow]) -> Attachment:
        """Add these rows. One that is there already is left alone."""

    @abstractmethod
    def untagging(self, uid: int, name: str, tags: Sequence[str] | None = None) -> Attachment:
        """Remove these tags of one thread or pause, or all that it has."""

    @abstractmethod
    async def read_threads(
        self, query: TagQuery, *, graph: str | None, status: str | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        """As the port's `read_threads`. The page may be put together from several reads."""

    @abstractmethod
    async def read_pauses(
        self, query: TagQuery, *, graph: str | None, node: str | None, thread_id: str | None
    ) -> Sequence[PauseRow]:
        """As the port's `read_pauses`. The page may be put together from several reads."""


def tag(*fact: str) -> str:
    """Stored, so the recipe is fixed. A digest, since a long label and a long thread id would not fit in one index."""
    return blake2b("\0".join(fact).encode(), digest_size=16).hexdigest()


def thread_tags(labels: Mapping[str, str], started_by: str | None = None) -> list[str]:
    starter = [] if started_by is None else [tag("started by", started_by)]
    return starter + [tag("thread label", *label) for label in labels.items()]


def pause_tags(labels: Mapping[str, str], assignees: Iterable[str] = (), exclude: Iterable[str] = ()) -> list[str]:
    return [
        *(tag("pause label", *label) for label in labels.items()),
        *(tag("assignee", name) for name in assignees),
        *(tag("excluded", name) for name in exclude),
    ]


def untag_pauses(port: Port, row: ThreadRow, tokens: Iterable[str]) -> list[Attachment]:
    """What must commit with a transition that closes these pauses."""
    details = details_of(row)
    if ("labels" in details or "assigns" in details) and (tags := port.extension(Tags)):
        return [tags.untagging(row.uid, token) for token in tokens]
    return []
