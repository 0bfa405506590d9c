"""Taking due threads in batches, within limits.

A **quota** is one limit for one value of its label. Each claim under it takes a place, and adds one to its `taken`.
Places come free by themselves, so between two claims a quota's room can only grow. A worker may therefore read the room
with no lock, and claim on condition that `taken` stays within `taken + room` as it read them: the `ceiling`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ilmek.storage.commits import STAMP_LENGTH, STAMPS_KEPT
from ilmek.storage.extensions import Extension
from ilmek.storage.rows import CheckpointRow, ThreadRow

WAITING = ("queued", "sleeping", "interrupted")
"""A thread stands in its lane if it has one of these statuses, a `due_at` and no lease."""

TOKEN_PREFIX = 24  # characters of a UUID; the thread's uid gives the other 12
IDLE_QUOTA = 3_600_000_000  # microseconds


class LaneRow(NamedTuple):
    """A lane that has a thread."""

    name: str
    due: int  # how many of its threads are due, counting no further than was asked
    first: ThreadRow  # by (`due_at`, `uid`), due or not


class UsageRow(NamedTuple):
    """A quota as of one instant."""

    quota: str
    taken: int  # it begins at 1,000 times the time, and so is past every ceiling of a quota that was dropped
    used: int  # places that are not free
    frees_at: int | None  # when the first of them ends, if they have a period


class Ceiling(NamedTuple):
    """A condition on a claim."""

    quota: str
    most: int  # for `taken` before the claim: the ceiling, less all that the claim's orders ask of this quota
    period: int  # a place lasts this long; if 0, for as long as its thread's row has the claim's lease


class Order(NamedTuple):
    """Up to `size` due threads from the front of a lane, or else the thread with this `uid` if it is due."""

    graph: str
    version: int  # at most
    lane: str
    size: int
    quotas: Sequence[str] = ()
    uid: int | None = None  # in any lane and status, but with no lease; such an order comes alone


class ClaimRow(NamedTuple):
    """A thread that was claimed."""

    now: int
    before: ThreadRow  # as the claim found it
    checkpoint: CheckpointRow | None = (
        None  # if that is all of its state and journal; a backend may always leave it out
    )


class Claims(Extension):
    """Each transition puts its thread in the lane that the row's detail "lane" names, by default the empty name."""

    description = "batch claims"

    @abstractmethod
    async def read_next_due(self, graphs: Sequence[str]) -> tuple[int, Sequence[int | None]]:
        """The time, and for each of up to 100 graphs its earliest `due_at`, leases included."""

    @abstractmethod
    async def read_lanes(
        self, graph: str, *, version: int, start: str, limit: int, most: int
    ) -> tuple[int, Sequence[LaneRow]]:
        """The time, and a page of lanes by name from `start` on. Only threads up to `version` count."""

    @abstractmethod
    async def read_lane(
        self, graph: str, lane: str, *, version: int, limit: int, after: tuple[int, int] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        """The time, and a page of a lane's due threads up to `version`, by (`due_at`, `uid`)."""

    @abstractmethod
    async def write_lanes(self, moves: Sequence[tuple[int, int, str]]) -> None:
        """Put each (`uid`, `revision`) in its lane, and change nothing else. One that is locked may be left."""

    @abstractmethod
    async def read_usage(self, quotas: Sequence[str]) -> tuple[int, Sequence[UsageRow]]:
        """The time, and those of these quotas that exist, in any order."""

    @abstractmethod
    async def write_quotas(self, quotas: Sequence[str]) -> None:
        """Make those that do not exist."""

    @abstractmethod
    async def write_claims(
        self, orders: Sequence[Order], ceilings: Sequence[Ceiling], prefix: str
    ) -> Sequence[ClaimRow]:
        """Fill each order whose quotas all exist and are within their ceilings; give its threads in any order.

        Each thread's row becomes what `claimed_row` says, and it takes a place in each of the order's quotas.
        A thread that another write has locked is passed over.
        """

    @abstractmethod
    async def drop_quotas(self) -> None:
        """Forget the quotas whose places are all free, and that have had none for `IDLE_QUOTA`."""


def claimed_row(claim: ClaimRow, prefix: str, lease: float) -> ThreadRow:
    row = claim.before
    return row._replace(
        status="running",
        revision=row.revision + 1,
        lease=f"{prefix}{row.uid & 2**48 - 1:012x}",
        due_at=claim.now + round(lease * 1e6),
        stamps=(prefix[:STAMP_LENGTH] + row.stamps)[: STAMP_LENGTH * STAMPS_KEPT],
        updated_at=claim.now,
    )
