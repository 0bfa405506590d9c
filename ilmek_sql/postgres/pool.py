"""A few connections, and what becomes of one whose statement fails or is given up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from ilmek.aio import start_task
from ilmek_sql.connect.database import LONGEST_IDLE
from ilmek_sql.connect.failures import DRIVER_ERRORS, is_busy, is_read_only
from ilmek_sql.postgres.connection import Connection

T = TypeVar("T")
Method: TypeAlias = Callable[[Connection, str, Sequence[Any], float], Awaitable[T]]

_CLOSING_PATIENCE = 1.0


class Pool:
    """`on_doubt` is called after a failure that has most likely struck the other connections too."""

    def __init__(
        self, size: int, connect: Callable[[float], Awaitable[Connection]], on_doubt: Callable[[], None]
    ) -> None:
        self._connect = connect
        self._on_doubt = on_doubt
        self._slots, self._size, self._in_use = asyncio.Semaphore(size), size, 0
        self._idle: list[Connection] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def run(
        self, method: Method[T], sql: str, arguments: Sequence[Any], timeout: float, *, may_cancel: bool
    ) -> T:
        """Pass `may_cancel=False` for a write that others act on.

        Cancelling its wait for a synchronous standby would show them a commit that a failover can still lose.
        """
        await self._slots.acquire()
        self._in_use += 1
        try:
            connection = self._take_idle() or await self._connect(timeout)
            try:
                result = await method(connection, sql, arguments, timeout)
            except BaseException as error:
                self._after_failure(connection, error, may_cancel)
                raise
            self._give_back(connection)
            return result
        finally:
            self._in_use -= 1
            self._slots.release()

    @property
    def is_busy(self) -> bool:
        """Whether a statement would have to wait for a connection."""
        return self._slots.locked()

    @property
    def could_run_two(self) -> bool:
        """Whether no statement is under way, and there is room for two."""
        return not self._in_use and self._size > 1

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().raw.terminate()

    async def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._close_soon(self._idle.pop())
        if self._closing:
            await asyncio.wait(self._closing)

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.raw.is_closed() and time.monotonic() - connection.idle_since < LONGEST_IDLE:
                return connection
            connection.raw.terminate()
        return None

    def _give_back(self, connection: Connection) -> None:
        if self._is_closed:
            connection.raw.terminate()
        else:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)

    def _after_failure(self, connection: Connection, error: BaseException, may_cancel: bool) -> None:
        if is_busy(error) and not (connection.raw.is_closed() or connection.raw.is_in_transaction()):
            self._give_back(connection)
            return
        # A server process that waits for a lock does not notice that its client has gone. On a direct connection
        # `lock_timeout` ends the wait; behind a pooler only cancelling does.
        if isinstance(error, TimeoutError | asyncio.CancelledError) and (may_cancel or not connection.is_direct):
            self._close_soon(connection)
        else:
            connection.raw.terminate()
        if isinstance(error, OSError) or is_read_only(error):
            self._on_doubt()

    def _close_soon(self, connection: Connection) -> None:
        """Cancels the statement under way, if any, and does not keep the caller waiting for a silent server."""

        async def close() -> None:
            with suppress(*DRIVER_ERRORS):
                await connection.raw.close(timeout=_CLOSING_PATIENCE)

        def closed(task: asyncio.Task[None]) -> None:
            self._closing.discard(task)
            connection.raw.terminate()

        self._closing.add(task := start_task(close()))
        task.add_done_callback(closed)
