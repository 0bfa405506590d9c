"""All that depends on private parts of asyncpg. pyproject.toml bounds its version, and test_internals.py pins these."""

from contextlib import suppress
from traceback import walk_tb
from typing import Any


def send_text_each_time(prepared: Any) -> None:
    """Make an unnamed statement carry its SQL with each execution, in the same round trip, as a pooler needs."""
    prepared._state.mark_unprepared()


def descriptor_of(connection: Any) -> int | None:
    """The file descriptor of the connection's socket, unless it is closed."""
    socket = _socket_of(connection)
    return socket.fileno() if socket is not None and socket.fileno() >= 0 else None


def close_without_loop(connection: Any) -> None:
    """Close a connection whose event loop has stopped. `terminate` alone leaves the socket for the loop to close."""
    socket = _socket_of(connection)
    with suppress(RuntimeError):  # the loop has closed
        connection.terminate()
    # asyncio hands out a wrapper that cannot close. uvloop has no `_sock`, and closes its sockets with the loop.
    if (plain := getattr(socket, "_sock", None)) is not None:
        plain.close()


def forget_connect(cancellation: BaseException) -> None:
    """Cancelled just as its socket opens, asyncpg leaves a future to fail unseen, which asyncio logs as an error."""
    for frame, _ in walk_tb(cancellation.__traceback__):
        if frame.f_code.co_name == "_create_connection_transport" and hasattr(
            frame.f_locals.get("protocol"), "on_data"
        ):
            frame.f_locals["protocol"].on_data.cancel()


def _socket_of(connection: Any) -> Any:
    return None if connection.is_closed() else connection._transport.get_extra_info("socket")
