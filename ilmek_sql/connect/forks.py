"""Keeps connections from crossing `fork`.

SQLite records a file's locks once for each process. A child inherits that record and not the locks, so even its new
connections write unprotected, and the parent deletes the log under them when it closes. So every SQLite connection is
closed before a fork, and opened again when needed. If one cannot be closed, the child is refused the file.

PostgreSQL's connections stay open in the parent, and the child lets go of their sockets without using them.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Engine, Pool, QueuePool, StaticPool
from sqlalchemy.util import greenlet_spawn

from ilmek.errors import StorageError
from ilmek_sql.connect.asyncpg_internals import descriptor_of

_WAIT_FOR_USES = 1.0  # seconds for which a fork waits for transactions in other threads
_WAIT_FOR_CLOSING = 10.0


class Reopens(Protocol):
    def close_for_now(self) -> None:
        """Block until the connection is closed. May be called from any thread."""


class _Use(NamedTuple):
    path: str
    thread: int


class _Process:
    """What this process has open. A child starts with a new one."""

    def __init__(self) -> None:
        self.one_fork_at_a_time = threading.RLock()
        self.changed = threading.Condition()
        self.is_forking = False
        self.forks = 0
        self.uses: list[_Use] = []
        self.connections: WeakSet[Reopens] = WeakSet()
        self.sockets: WeakSet[Any] = WeakSet()
        self.left_open: set[str] = set()


_process = _Process()
_engines: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()
_inherited_files: set[str] = set()
# Never freed: the finalizer of an inherited connection would act on what the parent still uses.
_inherited_objects: list[object] = []


def close_before_fork(connection: Reopens) -> None:
    with _process.changed:
        _process.connections.add(connection)


def empty_before_fork(engine: Engine, path: str) -> None:
    """Have a fork close the idle connections in a SQLite engine's pool."""
    with _process.changed:
        _engines[engine] = path


def detach_in_child(connection: Any) -> None:
    """Have a forked child let go of this asyncpg connection's socket."""
    with _process.changed:
        _process.sockets.add(connection)


def count() -> int:
    """How many times this process has forked."""
    return _process.forks


def keep_inherited(thing: object) -> None:
    _inherited_objects.append(thing)


@asynccontextmanager
async def using_file(path: str) -> AsyncIterator[None]:
    """Around work with a SQLite connection that a fork cannot close: an opening, a migration, a transaction."""
    if _inherited_files and os.path.realpath(path) in _inherited_files:
        raise StorageError(
            f"this process was forked while a transaction or another connection was using the SQLite file {path}, and "
            "what it wrote there could be lost; fork while none is in use, or start processes with spawn or forkserver"
        )
    process, use = _process, _Use(path, threading.get_ident())
    while True:
        with process.changed:
            if not process.is_forking:
                process.uses.append(use)
                break
        await asyncio.sleep(0.005)
    try:
        yield
    finally:
        with process.changed:
            process.uses.remove(use)
            process.changed.notify_all()


def empty_pool(pool: Pool) -> bool:
    """Close a SQLite pool's idle connections, and say whether that was done in time."""
    # Closing needs an event loop, and this thread may be running one already.
    helper = threading.Thread(target=lambda: asyncio.run(greenlet_spawn(pool.dispose)), name="ilmek-close", daemon=True)
    helper.start()
    helper.join(_WAIT_FOR_CLOSING)
    return not helper.is_alive()


def _before_fork() -> None:
    process, forking = _process, threading.get_ident()
    process.one_fork_at_a_time.acquire()
    with process.changed:
        process.is_forking = True
        process.forks += 1
        # This thread's own uses cannot end while it waits here.
        process.changed.wait_for(lambda: all(use.thread == forking for use in process.uses), _WAIT_FOR_USES)
        process.left_open = {use.path for use in process.uses}
        connections, engines = list(process.connections), list(_engines.items())
    for connection in connections:
        connection.close_for_now()
    for engine, path in engines:
        if not _emptied(engine.pool):
            process.left_open.add(path)


def _emptied(pool: Pool) -> bool:
    if isinstance(pool, StaticPool):  # it does not know whether its one connection is idle
        return "connection" not in vars(pool)
    if not isinstance(pool, QueuePool):
        return True
    return pool.checkedout() <= 0 and (not pool.checkedin() or empty_pool(pool))


def _after_fork_in_parent() -> None:
    _process.is_forking = False
    _process.one_fork_at_a_time.release()


def _after_fork_in_child() -> None:
    global _process
    parent, _process = _process, _Process()
    _inherited_files.update(map(os.path.realpath, parent.left_open))
    for connection in list(parent.sockets):
        keep_inherited(connection)
        # Were the child to hold the socket, the server would keep a dead parent's transaction, and its locks.
        # The number stays taken, since the inherited object may yet close it.
        if (descriptor := descriptor_of(connection)) is not None:
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
