"""All that depends on private parts of aiosqlite. pyproject.toml bounds its version, and test_internals.py pins these.

aiosqlite has no public way to run several statements in one visit to its thread, or to close from outside a loop.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Errand = tuple[Callable[[sqlite3.Connection], Any], asyncio.Future[Any]]  # a job, and where its outcome goes
_Reply = tuple[asyncio.Future[Any], object, Exception | None]


def call(connection: Any, job: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
    """Run `job` in the connection's thread, after the jobs before it. Cancelling the future does not stop it."""
    if not connection._running:
        raise ConnectionAbortedError("the connection was closed")
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    call_all(connection, [(job, future)])
    return future


def call_all(connection: Any, errands: list[Errand]) -> None:
    """As `call`, for several jobs on an open connection. Their event loop is woken once, after the last."""
    # With a future of its own, aiosqlite would log the rows, and its thread would die if the loop had closed.
    connection._tx.put_nowait((None, partial(_run, errands, connection._conn)))


def _run(errands: list[Errand], raw: sqlite3.Connection) -> None:
    replies: list[_Reply] = []
    for job, future in errands:
        try:
            replies.append((future, job(raw), None))
        except Exception as error:
            replies.append((future, None, error))
    try:  # noqa: SIM105
        future.get_loop().call_soon_threadsafe(_settle, replies)
    except RuntimeError:  # the loop has closed
        pass


def _settle(replies: list[_Reply]) -> None:
    for future, result, error in replies:
        if future.done():
            continue
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def stop(connection: Any) -> None:
    """Close the connection and end its thread, after the jobs already handed over. Needs no event loop."""
    connection._tx.put_nowait((None, connection.stop))


def join(connection: Any) -> None:
    """Block until a connection that was stopped is closed."""
    connection._thread.join()
