"""A step whose writes to the application's own tables commit together with its journal entry."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple, overload

from sqlalchemy.ext.asyncio import AsyncSession

from ilmek import Context
from ilmek.errors import GraphError
from ilmek.runtime.backends import Reservation, backend_step, checkpointer_of
from ilmek.storage.rows import EntryRow
from ilmek_sql.checkpointer import SQLCheckpointer
from ilmek_sql.fenced.postgres import PostgresAttempt
from ilmek_sql.fenced.sqlite import SQLiteAttempt
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.sqlite.driver import SQLiteDriver

T = TypeVar("T")
Args = TypeVarTuple("Args")


@overload
def transaction(
    ctx: Context[Any], key: str, fn: Callable[[AsyncSession, *Args], Awaitable[T]], *args: *Args, returns: None = None
) -> Coroutine[Any, Any, T]: ...
@overload
def transaction(
    ctx: Context[Any], key: str, fn: Callable[[AsyncSession, *Args], Awaitable[object]], *args: *Args, returns: type[T]
) -> Coroutine[Any, Any, T]: ...
@overload
def transaction(
    ctx: Context[Any], key: str, fn: Callable[[AsyncSession, *Args], Awaitable[object]], *args: *Args, returns: object
) -> Coroutine[Any, Any, Any]: ...
def transaction(  # type: ignore[misc]  # mypy cannot match *Args with *args: Any
    ctx: Context[Any], key: str, fn: Callable[..., Any], *args: Any, returns: object = None
) -> Coroutine[Any, Any, Any]:
    """A step that awaits `fn(session, *args)`, and commits its writes and its result in one fenced transaction.

    The writes happen exactly once. `fn` itself may be called again after a crash or a lost connection.
    """
    if not isinstance(ctx, Context):
        raise GraphError("transaction takes the node's context first: transaction(ctx, key, fn, *args)")
    checkpointer = checkpointer_of(ctx)
    if not isinstance(checkpointer, SQLCheckpointer):
        raise GraphError(
            f'transaction "{key}" writes to the database that holds the thread; '
            "run the graph with checkpointer=SQLCheckpointer(url)"
        )

    async def work(session: AsyncSession) -> Any:
        if not isinstance(result := fn(session, *args), Awaitable):
            raise GraphError(f'the function of transaction "{key}" gets an AsyncSession, so define it with async def')
        return await result

    async def perform(reservation: Reservation) -> EntryRow:
        driver, encryption = await checkpointer._client.driver(), checkpointer._client.encryption
        if isinstance(driver, SQLiteDriver):
            return await SQLiteAttempt(checkpointer, driver, encryption, reservation, key, reservation.put_off).run(
                work
            )
        assert isinstance(driver, PostgresDriver)
        return await PostgresAttempt(checkpointer, driver, encryption, reservation, key, reservation.put_off).run(work)

    return backend_step(ctx, key, fn, args, returns, perform)
