"""Runs statements for the checkpointer and its extensions: opens the database on first use, and raises our errors."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import TypeVar

from sqlalchemy import ClauseElement

from ilmek.storage.hints import WatchersByLoop
from ilmek.storage.rows import CheckpointRow, EntryRow, Transition
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.driver import Driver, HintLink
from ilmek_sql.encryption.rows import Encryption
from ilmek_sql.hints.postgres import PostgresLink
from ilmek_sql.hints.sqlite import SQLiteLink
from ilmek_sql.loops import DriverPerLoop
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.queries.changes import Changes, Rows
from ilmek_sql.queries.statements import Values, statements_for
from ilmek_sql.renewals import Renewal
from ilmek_sql.schema import ensure_schema
from ilmek_sql.sqlite.driver import SQLiteDriver

T = TypeVar("T")


class Client:
    """A statement is named by the function that builds it, and by the `shape` that this function takes.

    `transition` and `append` encrypt their rows. Any other write of a value, and each read of one, uses `encryption`.
    """

    def __init__(self, database: Database, lease: float, encryption: Encryption, *, migrate: bool) -> None:
        self.database = database
        self.encryption = encryption
        self.sql = statements_for(database.dialect, database.schema)
        self.lease = lease
        self._migrate = migrate
        self._has_opened = False
        self.drivers = DriverPerLoop()
        self.watchers: WatchersByLoop = {}

    async def driver(self) -> Driver:
        try:
            return self.drivers.current() or await self.drivers.open(self._connect)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self.database, first_use=not self._has_opened) from None

    async def close(self) -> None:
        await self.drivers.close()

    def hint_link(self) -> HintLink | None:
        driver = self.drivers.current()
        return driver.hints if driver else None

    def read(self, values: Values, build: Callable[..., ClauseElement], *shape: Hashable) -> Awaitable[Rows]:
        return self._use(lambda driver: driver.read(self.sql.get(build, *shape), values))

    def read_shared(self, values: Values, build: Callable[..., ClauseElement], *shape: Hashable) -> Awaitable[Rows]:
        return self._use(lambda driver: driver.read_shared(self.sql.get(build, *shape), values))

    def read_each(self, values: Sequence[Values], build: Callable[..., ClauseElement]) -> Awaitable[Sequence[Rows]]:
        return self._use(lambda driver: driver.read_each(self.sql.get(build), values))

    def read_page(self, values: Values, build: Callable[..., ClauseElement], *shape: Hashable) -> Awaitable[Rows]:
        return self._use(lambda driver: driver.read_page(self.sql.get(build, *shape), values))

    def write(self, values: Values, build: Callable[..., ClauseElement], *shape: Hashable) -> Awaitable[int]:
        return self._use(lambda driver: driver.write(self.sql.get(build, *shape), values))

    def transition(
        self, transition: Transition, lease_seconds: float, changes: Changes | None = None
    ) -> Awaitable[bool]:
        if (encryption := self.encryption).has_keys:
            transition, changes = encryption.seal_transition(transition), changes and encryption.seal_changes(changes)
        return self._use(lambda driver: driver.transition(transition, round(lease_seconds * 1e6), changes))

    def append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoint: CheckpointRow | None,
        changes: Changes | None = None,
    ) -> Awaitable[bool]:
        if (encryption := self.encryption).has_keys:
            entries = [encryption.seal(entry, uid) for entry in entries]
            checkpoint = checkpoint and encryption.seal(checkpoint, uid)
            changes = changes and encryption.seal_changes(changes)
        return self._use(
            lambda driver: driver.append(uid, lease, entries, (checkpoint,) if checkpoint else (), changes)
        )

    def renew(self, uid: int, lease: str, lease_seconds: float) -> Awaitable[bool]:
        return self._use(lambda driver: driver.renew(Renewal(uid, lease, round(lease_seconds * 1e6))))

    def drop_thread(self, uid: int, revision: int | None) -> Awaitable[bool]:
        return self._use(lambda driver: driver.drop_thread(uid, revision))

    async def _use(self, call: Callable[[Driver], Awaitable[T]]) -> T:
        driver = self.drivers.current() or await self.driver()
        try:
            return await call(driver)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self.database) from None

    async def _connect(self) -> Driver:
        if not self._has_opened:
            await ensure_schema(self.database, migrate=self._migrate)
        driver: Driver
        if self.database.dialect == "sqlite":
            driver = SQLiteDriver(self.database, self.sql, self.lease)
            driver.hints = SQLiteLink(driver)
        else:
            driver = PostgresDriver(self.database, self.sql, self.lease)
            driver.hints = PostgresLink(driver)
        try:
            await driver.open()
        except BaseException:
            await driver.close()
            raise
        self._has_opened = True
        if asyncio.get_running_loop() in self.watchers:
            driver.hints.listen(self.watchers)
        return driver
