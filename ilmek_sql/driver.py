"""What differs between the databases: how a statement is run, and how several writes become one commit."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence

from sqlalchemy.ext.asyncio import AsyncEngine

from ilmek.storage.hints import HintRelay
from ilmek.storage.queue.lanes import written_lane
from ilmek.storage.rows import CheckpointRow, EntryRow, ThreadRow, Transition
from ilmek_sql.connect.database import Database
from ilmek_sql.queries.changes import Changes, Rows
from ilmek_sql.queries.statements import Statement, Statements, Values
from ilmek_sql.queries.thread_rows import details_text
from ilmek_sql.renewals import Outcomes, Renewal, Renewals

_THREAD_PARAMETERS = [f"threads_{name}" for name in ThreadRow._fields]


class HintLink(HintRelay):
    """One event loop's end of the hints between processes."""

    async def close(self) -> None:
        """Send what is left, and stop listening. It is called before the driver closes."""


class Driver(ABC):
    """The connections of one event loop. Methods raise the database library's own exceptions."""

    def __init__(self, database: Database, sql: Statements, lease: float) -> None:
        self.database = database
        self.sql = sql
        self.lease = lease
        self.closed = False
        self.renewals = Renewals(self._renew_waiting, lease)
        self.hints = HintLink()
        self._own_engine: AsyncEngine | None = None

    @property
    def engine(self) -> AsyncEngine:
        """Where `transaction` gets the application's session."""
        if (engine := self.database.given_engine or self._own_engine) is None:
            engine = self._own_engine = self.database.create_engine()
            self._adopt(engine)
        return engine

    async def close(self) -> None:
        self.closed = True
        if self._own_engine is not None:
            await self._own_engine.dispose()

    @abstractmethod
    def close_without_loop(self) -> None:
        """Close from another event loop, when this one has stopped without closing."""

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    def read(self, statement: Statement, values: Values) -> Awaitable[Rows]: ...

    @abstractmethod
    def read_each(self, statement: Statement, values: Sequence[Values]) -> Awaitable[Sequence[Rows]]:
        """As `read` for each item, in one round trip."""

    def read_shared(self, statement: Statement, values: Values) -> Awaitable[Rows]:
        """As `read`, for a statement that gives at least one row, and that concurrent runs all make."""
        return self.read(statement, values)

    async def read_page(self, statement: Statement, values: Values) -> Rows:
        """Read a listing. It may be slower to start than `read`, to be sure of walking its index."""
        return await self.read(statement, values)

    @abstractmethod
    async def write(self, statement: Statement, values: Values) -> int:
        """Commit one statement and count the rows it changed."""

    @abstractmethod
    def transition(self, transition: Transition, duration: int, changes: Changes | None) -> Awaitable[bool]: ...

    @abstractmethod
    def append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoints: Sequence[CheckpointRow],
        changes: Changes | None,
    ) -> Awaitable[bool]: ...

    @abstractmethod
    async def renew(self, renewal: Renewal) -> bool: ...

    @abstractmethod
    async def drop_thread(self, uid: int, revision: int | None) -> bool: ...

    @abstractmethod
    async def _renew_waiting(self) -> Outcomes: ...

    @abstractmethod
    def _adopt(self, engine: AsyncEngine) -> None:
        """Look after the connections of an engine made for `transaction`, across a fork or the loop's end."""


def thread_values(transition: Transition, duration: int) -> Values:
    row = zip(_THREAD_PARAMETERS, transition.thread, strict=True)
    return dict(
        row,
        threads_details=details_text(transition.thread),
        threads_lane=written_lane(transition.thread),
        duration=duration,
        if_lapsed=transition.if_lapsed,
    )
