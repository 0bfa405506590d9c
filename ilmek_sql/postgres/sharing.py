"""Letting the calls of concurrent runs share a statement, which costs both sides far less than one each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from ilmek.aio import UNKNOWN, last_scheduled, start_chore
from ilmek_sql.connect.failures import DRIVER_ERRORS, was_rolled_back
from ilmek_sql.postgres.connection import Connection
from ilmek_sql.postgres.pool import Pool

Call = TypeVar("Call")
Outcome = TypeVar("Outcome")

_MOST_UNDER_WAY = 2  # so that the server works on one while this process makes the next
_MOST_CALLS, _WORTH_HALVING = 100, 8


class Sharing(Generic[Call, Outcome]):
    """`send` gives each call's outcome, or `None` for one that it left undone, which must go alone.

    No call waits for company: it shares only with those that come before there is a connection for it.
    """

    def __init__(
        self,
        pool: Pool,
        send: Callable[[Connection, list[Call], float], Awaitable[Sequence[Outcome | None]]],
        patience: float,
        *,
        may_cancel: bool,
    ) -> None:
        self._pool = pool
        self._send = send
        self._patience = patience
        self._may_cancel = may_cancel
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[Call, asyncio.Future[Outcome | None]]] = []
        self._senders: set[asyncio.Task[None]] = set()
        self._gatherer: asyncio.Task[None] | None = None  # the sender that has yet to take its calls

    def has_company(self) -> bool:
        """Whether a call made now is likely to meet another."""
        ready = last_scheduled(self._loop)
        return (ready is not None and ready is not UNKNOWN) or bool(self._senders) or self._pool.is_busy

    def join(self, call: Call) -> "asyncio.Future[Outcome | None]":
        """Cancelling the future withdraws the call, unless it has been sent."""
        self._waiting.append((call, future := self._loop.create_future()))
        self._start_sender()
        return future

    def _start_sender(self) -> None:
        if self._waiting and self._gatherer is None and len(self._senders) < _MOST_UNDER_WAY:
            futures: list[asyncio.Future[Outcome | None]] = []
            sender = self._gatherer = start_chore(self._send_waiting(futures))
            self._senders.add(sender)
            sender.add_done_callback(partial(self._after_sender, futures))

    def _take(self, futures: "list[asyncio.Future[Outcome | None]]") -> list[Call]:
        count = min(len(self._waiting), _MOST_CALLS)
        # Runs that all share one statement move in step: the server idles while they work, and they while it does.
        if count >= _WORTH_HALVING and self._pool.could_run_two:
            count -= count // 2
        taken = [each for each in self._waiting[:count] if not each[1].done()]
        del self._waiting[:count]
        futures += [future for _, future in taken]
        self._gatherer = None
        self._start_sender()
        return [call for call, _ in taken]

    async def _send_waiting(self, futures: "list[asyncio.Future[Outcome | None]]") -> None:
        async def send(connection: Connection, _sql: str, _values: object, timeout: float) -> Sequence[Outcome | None]:
            taken = self._take(futures) if calls is None else calls
            return await self._send(connection, taken, timeout) if taken and connection.is_direct else ()

        # More calls may join while the pool is busy, but none should wait for a connection that is being made.
        calls = None if self._pool.is_busy else self._take(futures)
        outcomes: Sequence[Outcome | None] = ()
        if calls is None or len(calls) > 1:
            try:
                outcomes = await self._pool.run(send, "", (), self._patience, may_cancel=self._may_cancel)
            except DRIVER_ERRORS as error:
                if not (futures and was_rolled_back(error)):  # else only the call at fault should fail, alone
                    raise
        for future, outcome in zip(futures, outcomes or [None] * len(futures), strict=True):
            if not future.done():
                future.set_result(outcome)

    def _after_sender(self, futures: "list[asyncio.Future[Outcome | None]]", sender: "asyncio.Task[None]") -> None:
        """If it failed, its statement may have committed. Each caller learns that as it would have alone."""
        self._senders.remove(sender)
        if self._gatherer is sender:  # it got no connection
            self._take(futures)
        error = ConnectionAbortedError("the statement was cancelled") if sender.cancelled() else sender.exception()
        for future in futures:
            if error is not None and not future.done():
                future.set_exception(error)
        self._start_sender()
