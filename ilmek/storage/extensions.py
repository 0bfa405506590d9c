"""Storage that a backend may offer beyond the port, which is frozen.

Each kind of optional storage is a small interface that derives from `Extension`, and `Checkpointer.extension` hands
out the backend's implementation. A change to such storage that must commit together with a thread's own rows is an
`Attachment`: the extension makes it, and the runtime passes it, unread, to `Attachments` with the write.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, Transition


class Extension(ABC):
    """One kind of optional storage. Its methods follow the port's rules: atomic, durable, and one attempt."""

    description: ClassVar[str]
    """What a backend without it lacks, as in "a mailbox". It goes into the refusal."""


class Attachment:
    """A change to an extension's rows, in a form that only its backend reads. Making it twice must be harmless."""

    __slots__ = ()


class Attachments(Extension):
    """The port's two guarded writes, with attachments that are stored if and only if the write is."""

    description = "writes with attachments"

    @abstractmethod
    async def write_transition(self, transition: Transition, attachments: Sequence[Attachment]) -> bool:
        """As the port's `write_transition`."""

    @abstractmethod
    async def write_append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoint: CheckpointRow | None,
        attachments: Sequence[Attachment],
    ) -> bool:
        """As the port's `write_append`."""


class JournalTails(Extension):
    """Reads only the end of a long journal. Without it, each call on the thread reads all of its superstep's."""

    description = "reads of a journal's end"

    @abstractmethod
    async def read_state(
        self, thread_id: str, scope: int, first: int, *, known: int | None, request_id: str | None
    ) -> Loaded:
        """As the port's `read_state` at the head; but if the head has this `scope`, only entries from `first` on."""


def overrides_reading(backend: object, built_in: Any) -> bool:
    """Whether a subclass has its own `read_state`, say to decrypt. The base's `JournalTails` would bypass it."""
    return getattr(getattr(backend, "read_state", None), "__func__", None) is not built_in.read_state


_carried: ContextVar[tuple[object, tuple[int, object], Sequence[Attachment]]] = ContextVar("ilmek_attachments")


class CarriedAttachments(Attachments):
    """For a backend whose own two writes ask for `carried`.

    A subclass may override those, say to encrypt or to audit. So every write goes through them, with their released
    arguments, and its attachments reach the base class beside it.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    async def write_transition(self, transition: Transition, attachments: Sequence[Attachment]) -> bool:
        write = transition.thread.uid, transition.thread.revision
        return await self._carry(write, attachments, self._backend.write_transition, transition)

    async def write_append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoint: CheckpointRow | None,
        attachments: Sequence[Attachment],
    ) -> bool:
        return await self._carry((uid, lease), attachments, self._backend.write_append, uid, lease, entries, checkpoint)

    async def _carry(
        self,
        write: tuple[int, object],
        attachments: Sequence[Attachment],
        method: Callable[..., Awaitable[bool]],
        *args: object,
    ) -> bool:
        token = _carried.set((self._backend, write, attachments))
        try:
            return await method(*args)
        finally:
            _carried.reset(token)


def carried(backend: object, uid: int, guard: object) -> Sequence[Attachment]:
    """The attachments of the write that has this lease or revision. An override may make other writes meanwhile."""
    found = _carried.get(None)
    return found[2] if found is not None and found[0] is backend and found[1] == (uid, guard) else ()
