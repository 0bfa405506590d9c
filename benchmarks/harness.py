"""Fresh databases, and a fresh process for each measurement so that no engine pays for another's heap or threads."""

import asyncio
import multiprocessing
import sqlite3
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import psycopg

from tests.support.postgres import PostgresServer

T = TypeVar("T")
BACKENDS = ("postgres", "sqlite", "memory")


@contextmanager
def database(server: PostgresServer, backend: str) -> Iterator[str | None]:
    if backend == "postgres":
        url = server.create_database()
        yield url
        server.drop_database(url)
    else:
        # Beside the cluster, so that both databases sync to the same disk.
        with tempfile.TemporaryDirectory(dir=server.directory) as directory:
            yield f"sqlite:///{directory}/bench.db" if backend == "sqlite" else None


def bytes_on_disk(url: str) -> int:
    """Tables and indexes, without the write-ahead log."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            return connection.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
    with psycopg.connect(url) as connection:
        return int(
            connection.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables").fetchall()[0][0]
        )


def in_new_process(fn: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, fn, *args).result()


def _run(fn: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
    return asyncio.run(fn(*args))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
