"""The storage of signals and of waiting inputs, as a backend offers it."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from ilmek.storage.extensions import Attachment, Extension


class SignalRow(NamedTuple):
    """A signal that has not been taken."""

    key: str  # random, so unique across threads
    name: str
    value: str
    at: int  # when it was stored; within a mailbox, later than every signal that was committed before it
    reason: str | None = None  # why it was set aside, if it was
    sender: str | None = None


class Delivery(NamedTuple):
    """What became of a signal that was offered to a mailbox."""

    outcome: Literal["stored", "repeated", "full"]
    woke: str | None = None  # the thread's graph, if this write rang the thread


class Mailboxes(Extension):
    """A mailbox for each thread id, whether or not the thread exists.

    `drop_thread` empties the thread's. Given a `revision` it leaves the signals that wait, since one may have come
    after the caller looked; they are then mail for a thread that does not exist.

    A run watches names before it halts for them, and then reads once more. So either it sees a signal, or the signal
    finds the watch and rings the thread. All other signals leave the thread's row alone.
    """

    description = "mailboxes"

    @abstractmethod
    async def write_signal(
        self,
        thread_id: str,
        key: str,
        name: str,
        value: str,
        *,
        request_id: str | None,
        limit: int,
        sender: str | None = None,
    ) -> Delivery:
        """Add a signal, unless the mailbox knows its `request_id` or has `limit` waiting. A known `key` is "stored".

        If the name is watched, the same write ends the whole watch and rings the thread: its `revision` grows by one,
        the first 12 characters of `key` go in front of its `stamps`, which keep 192, and if it is "sleeping" or
        "interrupted", its `due_at` becomes now at the latest.
        """

    @abstractmethod
    async def write_watch(self, thread_id: str, lease: str, names: Collection[str]) -> bool:
        """Watch these names in place of any others, if the thread's row has this `lease`; say whether."""

    @abstractmethod
    async def read_signals(self, thread_id: str, after: Mapping[str, int], limit: int) -> Sequence[SignalRow]:
        """For each name its oldest `limit` waiting signals with a later `at` than given; by `at`."""

    @abstractmethod
    async def read_mailbox(self, thread_id: str, *, set_aside: bool, limit: int) -> tuple[int, Sequence[SignalRow]]:
        """How many signals are waiting, or were set aside, and the oldest `limit` of them by `at`."""

    @abstractmethod
    async def read_newest(self, thread_id: str) -> int | None:
        """The latest `at` of the signals that are waiting."""

    @abstractmethod
    async def read_mailboxes(self, *, after: str, limit: int) -> tuple[int, Sequence[str]]:
        """The time, and a page of the thread ids that have had a signal or a watch, in order."""

    @abstractmethod
    def taking(self, keys: Sequence[str]) -> Attachment:
        """Drop these signals' values. Their keys and request ids stay known."""

    @abstractmethod
    def setting_aside(self, key: str, reason: str) -> Attachment:
        """Keep a signal, which no longer waits."""

    @abstractmethod
    async def drop_taken(self, thread_id: str, *, until: int) -> None:
        """Forget the taken signals that have no request id, up to this `at`."""

    @abstractmethod
    async def drop_unclaimed(self, thread_id: str, *, until: int) -> None:
        """If there is no such thread, delete its signals up to this `at`, and then its mailbox if that is empty."""


class InputRow(NamedTuple):
    """An input that came while its thread was unfinished."""

    number: int  # from 1, in the order accepted
    request_id: str | None
    value: str | None  # `None` once it has run or was dropped
    at: int
    outcome: str | None = None  # `None` until it is settled
    checkpoint: int | None = None  # the `seq` at which its work finished
    reason: str | None = None  # why it was set aside


class WaitingInputs(Extension):
    """Inputs by their thread's `uid`, which go with `drop_thread`. The row's details say which of them still wait."""

    description = "waiting inputs"

    @abstractmethod
    def adding(self, uid: int, row: InputRow) -> Attachment:
        """Store an input."""

    @abstractmethod
    def settling(self, uid: int, numbers: Sequence[int], outcome: str, checkpoint: int | None) -> Attachment:
        """Set these inputs' `outcome` and `checkpoint`, and drop their values."""

    @abstractmethod
    def setting_aside(self, uid: int, number: int, outcome: str, reason: str) -> Attachment:
        """Set an input's `outcome` and `reason`, and keep its value."""

    @abstractmethod
    async def read_inputs(self, uid: int, *, first: int, limit: int) -> Sequence[InputRow]:
        """Up to `limit` inputs from this number on, in order."""

    @abstractmethod
    async def find_input(self, uid: int, request_id: str) -> int | None:
        """The number of the input that has this request id."""

    @abstractmethod
    async def drop_inputs(self, uid: int, *, last: int) -> None:
        """Delete the inputs that have no value, up to this number."""
