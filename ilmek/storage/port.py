"""The atomic reads and writes that a backend provides. Every rule about statuses and answers lives above them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

from ilmek.errors import StorageError
from ilmek.storage.extensions import Extension
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, PauseRow, ThreadRow, Transition

E = TypeVar("E", bound=Extension)


class TransientStorageError(StorageError):
    """A backend raises it if trying again may help: a lost connection, a locked file. The write may have committed."""


class MissingKeyError(StorageError):
    """A row is sound, but this process lacks the key that opens it. Its thread is left to one that has."""


class Port(ABC):
    """Each method is atomic, durable when it returns, and makes one attempt: retries happen above the port.

    The abstract methods and their rows are frozen, since others implement them. New storage is an `Extension`.
    """

    lease: float
    """Seconds for which a claim or a renewal holds a thread."""

    def extension(self, kind: Callable[..., E]) -> E | None:
        """This backend's implementation of an optional interface, or `None` if it lacks that storage."""
        # Not `type[E]`, for which mypy refuses an abstract class.
        return next((each for each in self.extensions() if isinstance(each, cast(type[E], kind))), None)

    def extensions(self) -> Iterable[Extension]:
        """The optional storage that this backend offers. Override it to offer some."""
        return ()

    @abstractmethod
    async def read_thread(self, thread_id: str) -> Loaded:
        """The time and the thread's row, with nothing else."""

    @abstractmethod
    async def read_state(
        self, thread_id: str, *, at: int | None = None, known: int | None = None, request_id: str | None = None
    ) -> Loaded:
        """The thread's row with checkpoint `at`, by default the head, all as of one instant.

        `checkpoints` runs from the nearest snapshot up to that checkpoint; it is that checkpoint alone if its `seq`
        is `known`, and empty if there is none such. `entries` are those of its scope, by `seq`.
        """

    @abstractmethod
    async def read_checkpoints(self, uid: int, *, before: int | None, limit: int) -> Sequence[CheckpointRow]:
        """The newest `limit` checkpoints below `before`, and those back to the nearest snapshot; by `seq`."""

    @abstractmethod
    async def read_entries(self, uid: int, *, scope: int | None = None) -> Sequence[EntryRow]:
        """The journal of one scope or of all, by `scope` and `seq`."""

    @abstractmethod
    async def read_threads(
        self, *, graph: str | None, status: str | None, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        """The time, and a page of threads by (`created_at`, `thread_id`).

        A row stored as "running" matches "stalled" once its `due_at` has come, and "running" until then.
        """

    @abstractmethod
    async def read_due(
        self, graph: str, *, version: int, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        """The time, and a page of the threads up to `version` whose `due_at` has come, by (`due_at`, `thread_id`)."""

    @abstractmethod
    async def read_pauses(
        self, *, graph: str | None, node: str | None, thread_id: str | None, limit: int, after: tuple[int, str] | None
    ) -> Sequence[PauseRow]:
        """A page of the pauses whose deadline has not come, by (`created_at`, `token`)."""

    @abstractmethod
    async def count_checkpoints(self, uid: int, *, before: int) -> int:
        """How many checkpoints have a `seq` below `before`."""

    @abstractmethod
    async def write_transition(self, transition: Transition) -> bool:
        """Store all of it if the row with this `uid` is one revision behind, else nothing; say which.

        Revision 1 creates the thread, unless its id or `uid` is taken. With a `lease`, the given `due_at` is ignored:
        a new token holds for `self.lease` from now, and an unchanged one keeps its end. A checkpoint or entry that is
        already stored is left alone. Appends under way commit first, or are refused. See also `if_lapsed`.
        """

    @abstractmethod
    async def write_append(
        self, uid: int, lease: str, entries: Sequence[EntryRow], checkpoint: CheckpointRow | None = None
    ) -> bool:
        """Store all of it if the thread's row has this `lease`, lapsed or not, else nothing; say which.

        Rows that are already stored are left alone, and count as stored. There is at least one row.
        """

    @abstractmethod
    async def write_renewal(self, uid: int, lease: str) -> bool:
        """Move `due_at` to `self.lease` from now if the row has this `lease`; say whether. The revision stays."""

    @abstractmethod
    async def write_snapshot(self, uid: int, seq: int, state: str, tasks: str) -> None:
        """Turn a checkpoint, if it exists, into a snapshot with no parent."""

    @abstractmethod
    async def drop_checkpoints(self, uid: int, *, before: int, limit: int) -> int:
        """Delete the newest `limit` checkpoints below `before`, so that those left still load; say how many."""

    @abstractmethod
    async def drop_entries(self, uid: int, *, before: int, limit: int) -> int:
        """Delete up to `limit` entries of the scopes below `before`; say how many."""

    @abstractmethod
    async def drop_thread(self, uid: int, *, revision: int | None = None) -> bool:
        """Delete all of a thread, if it is at `revision` when one is given; say whether."""
