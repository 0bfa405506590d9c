"""One try at a `transaction`. After a transient error the runtime makes another, for the same place in the journal."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from ilmek.aio import start_task
from ilmek.errors import LeaseLostError
from ilmek.runtime.backends import Reservation
from ilmek.storage.commits import retrying
from ilmek.storage.port import Port
from ilmek.storage.rows import EntryRow
from ilmek_sql.connect.failures import DRIVER_ERRORS, is_about_the_data, is_busy, is_disconnect, storage_error
from ilmek_sql.driver import Driver
from ilmek_sql.encryption.rows import Encryption
from ilmek_sql.fenced.session import GuardedSession, Work
from ilmek_sql.queries.statements import Values, entry_if_held

D = TypeVar("D", bound=Driver)

_OUR_OPTIONS: dict[str, Any] = {"schema_translate_map": None, "preserve_rowcount": True}


class Attempt(ABC, Generic[D]):
    """`put_off` collects the caller's cancellations, across tries, for it to raise once the outcome is known."""

    _connection: AsyncConnection
    _patience: float | None = None

    def __init__(
        self,
        port: Port,
        driver: D,
        encryption: Encryption,
        reservation: Reservation,
        key: str,
        put_off: list[asyncio.CancelledError],
    ) -> None:
        self._port = port
        self._driver = driver
        self._encryption = encryption
        self._reservation = reservation
        self._key = key
        self._put_off = put_off
        self._place: Values = {
            "uid": reservation.uid,
            "held": reservation.lease,
            "scope": reservation.scope,
            "seq": reservation.seq,
        }
        self._running_function: GuardedSession | None = None
        self._is_committing = False

    async def run(self, work: Work) -> EntryRow:
        if self._put_off:
            raise self._put_off[0]
        try:
            return self._encryption.open(await self._in_own_task(self._run(work)), self._reservation.uid)
        except DRIVER_ERRORS as error:
            if self._is_applications_fault(error):
                raise
            raise storage_error(error, self._driver.database) from None

    @abstractmethod
    async def _transact(self, work: Work) -> EntryRow | None:
        """The committed entry, or `None` if it could not be inserted."""

    @abstractmethod
    async def _wait_for_the_end(self) -> None:
        """Until the transaction has ended in the database too, which it may not have when its reply was lost."""

    async def _run(self, work: Work) -> EntryRow:
        try:
            entry = await self._transact(work)
        except DRIVER_ERRORS as error:
            # The next try cannot be left to look, because a cancellation that was put off forestalls it.
            if self._is_committing and is_disconnect(error) and (entry := await retrying(self._port, self._stored)):
                return entry
            raise
        entry = entry or await retrying(self._port, self._stored)
        assert entry is not None  # under the lease, only an entry that is already there stops the insert
        return entry

    async def _stored(self) -> EntryRow | None:
        driver = self._driver
        try:
            await self._wait_for_the_end()
            rows = await driver.read(driver.sql.get(entry_if_held), self._place)
        except DRIVER_ERRORS as error:
            raise storage_error(error, driver.database) from None
        if not rows:
            raise self._lease_lost()
        return None if rows[0][0] is None else EntryRow._make(rows[0])

    async def _call(self, guarded: GuardedSession, work: Work) -> EntryRow:
        self._running_function = guarded
        try:
            result = await guarded.call(work)
        finally:
            with suppress(*DRIVER_ERRORS):
                async with asyncio.timeout(self._patience):
                    await guarded.session.close()
        self._running_function = None
        return self._encryption.seal(self._reservation.entry(result), self._reservation.uid)

    async def _execute(self, statement: sa.Executable, values: Values) -> sa.CursorResult[Any]:
        async with asyncio.timeout(self._patience):
            return await self._connection.execute(statement, values, execution_options=_OUR_OPTIONS)

    async def _commit(self) -> None:
        self._is_committing = True
        async with asyncio.timeout(self._patience):
            await self._connection.commit()

    async def _roll_back(self) -> None:
        """At the driver's level too, because SQLAlchemy takes a commit that was refused or failed for an end."""
        if self._connection.invalidated:
            return
        try:
            async with asyncio.timeout(self._patience):
                await self._connection.rollback()
                await self._connection.run_sync(self._reset)
        except DRIVER_ERRORS:
            await self._connection.invalidate()

    def _reset(self, connection: sa.Connection) -> None:
        connection.connection.rollback()

    def _is_applications_fault(self, error: Exception) -> bool:
        """If so, it is the step's own failure. Any other is retried, or stops the run."""
        if (function := self._running_function) is None:
            return self._is_committing and isinstance(error, sa.exc.DBAPIError) and is_about_the_data(error)
        is_from_our_connection = isinstance(error, sa.exc.DBAPIError) and error.statement in function.statements
        return not (is_from_our_connection and (is_busy(error) or is_disconnect(error)))

    def _lease_lost(self) -> LeaseLostError:
        return LeaseLostError(
            f'thread "{self._reservation.thread_id}" was taken over, cancelled or deleted during transaction '
            f'"{self._key}"; '
            "this run has stopped, and wrote nothing since"
        )

    async def _in_own_task(self, work: Coroutine[Any, Any, EntryRow]) -> EntryRow:
        """Pass only the first cancellation on, so that no later one cuts the rollback short.

        Pass none on once COMMIT is sent: the step may have happened, and the runtime must learn whether it has.
        """
        task = start_task(work)
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as cancellation:
                if not self._put_off and not self._is_committing:
                    task.cancel()
                self._put_off.append(cancellation)
        return task.result()
