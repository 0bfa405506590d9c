"""The backend that keeps threads in SQLite or PostgreSQL."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any, Self, TypeVar, get_args, get_type_hints
from uuid import UUID

from sqlalchemy import URL
from sqlalchemy.ext.asyncio import AsyncEngine

from ilmek.arguments import checked_id
from ilmek.errors import ArgumentError, StorageError
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import retrying
from ilmek.storage.details import DetailedRows
from ilmek.storage.extensions import CarriedAttachments, Extension, carried, overrides_reading
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, PauseRow, ThreadRow, Transition, new_row
from ilmek_sql.client import Client
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.encryption.keys import checked_keys
from ilmek_sql.encryption.rows import Encryption
from ilmek_sql.extensions.backlogs import SQLBacklogs
from ilmek_sql.extensions.batches import SQLRowBatches
from ilmek_sql.extensions.counts import SQLCounts
from ilmek_sql.extensions.events import SQLEvents
from ilmek_sql.extensions.hints import SQLHintRelay
from ilmek_sql.extensions.mail.inputs import SQLInputs
from ilmek_sql.extensions.mail.mailboxes import SQLMailboxes
from ilmek_sql.extensions.mail.parents import SQLParents
from ilmek_sql.extensions.pause_records import SQLPauseRecords
from ilmek_sql.extensions.queue.postgres import PostgresQueue
from ilmek_sql.extensions.queue.sqlite import SQLiteQueue
from ilmek_sql.extensions.tags import SQLTags
from ilmek_sql.extensions.tails import SQLJournalTails
from ilmek_sql.queries import pages, statements
from ilmek_sql.queries.changes import Rows, by_shape
from ilmek_sql.queries.statements import HIGHEST, LOWEST, Values
from ilmek_sql.queries.tables import tables_in
from ilmek_sql.queries.thread_rows import DAMAGED, thread_row
from ilmek_sql.rekeying import RekeyReport, rekey
from ilmek_sql.schema import SchemaStatus, read_status, upgrade_script
from ilmek_sql.schema.raw_rows import RawTables, raw_rows

# Where each kind of row starts in the result of `statements.state`.
_THREAD = 2
_CHECKPOINT = _THREAD + len(tables_in(None).threads.c)
_ENTRY = _CHECKPOINT + len(CheckpointRow._fields)
_IS_SNAPSHOT = CheckpointRow._fields.index("is_snapshot")
_FIELD_TYPES = {
    kind: [get_args(hint) or hint for hint in get_type_hints(kind).values()]
    for kind in (ThreadRow, CheckpointRow, EntryRow)
}

_EXTENSIONS = (
    SQLTags,
    SQLEvents,
    SQLMailboxes,
    SQLInputs,
    SQLParents,
    SQLRowBatches,
    SQLHintRelay,
    SQLPauseRecords,
    SQLCounts,
    SQLBacklogs,
)

Row = TypeVar("Row", ThreadRow, CheckpointRow, EntryRow)


class SQLCheckpointer(Checkpointer):
    """Keeps threads in SQLite or PostgreSQL, named by a URL or by an engine, which is never disposed of.

    `schema` is the PostgreSQL schema for the tables. `lease` is how many seconds a silent run keeps its thread.
    With `migrate`, the first use creates or upgrades the tables; without it, the first use only checks them.
    With `keys`, each 32 bytes or their base64 or hex, the first encrypts all values, and the others still open theirs.
    """

    def __init__(
        self,
        url_or_async_engine: str | URL | AsyncEngine,
        *,
        schema: str | None = None,
        lease: float | timedelta = 30.0,
        migrate: bool = True,
        keys: Sequence[bytes | str] | None = None,
    ) -> None:
        super().__init__(lease=lease)
        if not isinstance(migrate, bool):
            raise ArgumentError(f"migrate must be True or False, not {type(migrate).__name__}")
        self._database = Database(url_or_async_engine, schema)
        self._encryption = Encryption(() if keys is None else checked_keys(keys))
        self._use_client(Client(self._database, self.lease, self._encryption, migrate=migrate))

    def _use_client(self, client: Client) -> None:
        self._client, self._extensions = client, (DetailedRows(), *(kind(client) for kind in _EXTENSIONS))

    def __repr__(self) -> str:
        return f"<SQLCheckpointer on {self._database}>"

    async def __aenter__(self) -> Self:
        await retrying(self, self._client.driver)
        return self

    async def aclose(self) -> None:
        """Close this event loop's connections. A later call opens new ones."""
        await super().aclose()
        await self._client.close()

    async def schema_status(self) -> SchemaStatus:
        """The database's schema revision and the one that this code needs. Nothing is created or migrated."""
        try:
            return await read_status(self._database)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self._database, first_use=True) from None

    def upgrade_sql(self, since: str | None = None) -> str:
        """The SQL that upgrades an empty database of this kind, or one at revision `since`. No connection is made."""
        return upgrade_script(self._database, since)

    async def raw_rows(self, thread_id: str | UUID) -> RawTables | None:
        """A thread's rows by table, unchecked and as of one instant; `None` if there is no such thread.

        Encrypted values that the keys open are given opened.
        """
        read = partial(raw_rows, database=self._database, thread_id=checked_id(thread_id))
        await retrying(self, self._client.driver)  # checks the schema
        try:
            tables = await self._database.run_sync(read)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self._database) from None
        opened = self._encryption.open_columns
        return tables and {name: [opened(name, row) for row in rows] for name, rows in tables.items()}

    async def rekey(self, *, on_progress: Callable[[str, int], object] | None = None) -> RekeyReport:
        """Encrypt with the first key every value that is plain or under another. It is safe beside live runs.

        `on_progress` is called after each batch, with a column's name and how many of its rows have been passed.
        """
        if not self._encryption.has_keys:
            raise ArgumentError("rekey needs a key to move to; use SQLCheckpointer(url, keys=[new, old])")
        return await rekey(self, self._client, on_progress)

    def extensions(self) -> Iterable[Extension]:
        # Those that refer to this checkpointer are made anew: in a cycle, a dropped one would keep its connections.
        tails = () if overrides_reading(self, SQLCheckpointer) else (SQLJournalTails(self._read_state),)
        kind = SQLiteQueue if self._database.dialect == "sqlite" else PostgresQueue
        return (
            CarriedAttachments(self),
            *self._extensions,
            kind(self._client, self.lease, gives_state=bool(tails)),
            *tails,
        )

    async def read_thread(self, thread_id: str) -> Loaded:
        [row] = await self._client.read({"thread_id": thread_id}, statements.thread)
        return Loaded(row[0], None if row[1] is None else self._encryption.listed_thread(row[1:]))

    async def read_state(
        self, thread_id: str, *, at: int | None = None, known: int | None = None, request_id: str | None = None
    ) -> Loaded:
        values = {"thread_id": thread_id, "at": at, "known": known, "request_id": request_id}
        return await self._read_state(values, at is None)

    async def _read_state(self, values: Values, at_head: bool, only_tail: bool = False) -> Loaded:
        rows = await self._client.read_shared(values, statements.state, at_head, only_tail)
        checkpoints, entries = [], []
        for row in rows:
            if row[0] is not None:
                head = row
            elif row[_CHECKPOINT] is not None:
                checkpoints.append(_checkpoint(row[_CHECKPOINT:_ENTRY]))
            elif row[_ENTRY] is not None:
                entries.append(_checked(EntryRow, row[_ENTRY:]))
        if head[_THREAD] is None:
            return new_row(Loaded, (head[0], None, (), (), False))
        _check_types(ThreadRow, thread := thread_row(head[_THREAD:_CHECKPOINT]))
        uid, encryption = thread.uid, self._encryption
        checkpoints, entries = encryption.open_all(checkpoints, uid), encryption.open_all(entries, uid)
        found = head[0], encryption.open_thread(thread), sorted(checkpoints), sorted(entries), bool(head[1])
        return new_row(Loaded, found)

    async def read_checkpoints(self, uid: int, *, before: int | None, limit: int) -> Sequence[CheckpointRow]:
        values = {"uid": uid, "before": HIGHEST if before is None else before, "limit": min(limit, HIGHEST)}
        rows = await self._client.read(values, statements.history) if limit else []
        return self._encryption.open_all(sorted(map(_checkpoint, rows)), uid)

    async def read_entries(self, uid: int, *, scope: int | None = None) -> Sequence[EntryRow]:
        first, last = (LOWEST, HIGHEST) if scope is None else (scope, scope)
        rows = await self._client.read({"uid": uid, "first": first, "last": last}, statements.entries)
        return self._encryption.open_all(sorted(_checked(EntryRow, row) for row in rows), uid)

    async def read_threads(
        self, *, graph: str | None, status: str | None, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        filters, lapsed = pages.thread_filters(graph, status)
        rows = await self._client.read_page(
            pages.page_values(limit, after, **filters), pages.threads, tuple(filters), lapsed
        )
        return rows[0][0], sorted(self._threads(rows), key=attrgetter("created_at", "thread_id"))

    async def read_due(
        self, graph: str, *, version: int, limit: int, after: tuple[int, str] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        rows = await self._client.read_page(pages.page_values(limit, after, graph=graph, version=version), pages.due)
        return rows[0][0], sorted(self._threads(rows), key=attrgetter("due_at", "thread_id"))

    async def read_pauses(
        self, *, graph: str | None, node: str | None, thread_id: str | None, limit: int, after: tuple[int, str] | None
    ) -> Sequence[PauseRow]:
        filters = pages.given(graph=graph, node=node, thread_id=thread_id)
        rows = await self._client.read_page(pages.page_values(limit, after, **filters), pages.pauses, tuple(filters))
        found = self._encryption.open_all(list(map(PauseRow._make, _listed(rows))))
        return sorted(found, key=attrgetter("created_at", "token"))

    async def count_checkpoints(self, uid: int, *, before: int) -> int:
        [(count,)] = await self._client.read({"uid": uid, "before": before}, statements.checkpoint_count)
        return int(count)

    async def write_transition(self, transition: Transition) -> bool:
        attachments = carried(self, transition.thread.uid, transition.thread.revision)
        return await self._client.transition(transition, self.lease, by_shape(attachments) if attachments else None)

    async def write_append(
        self, uid: int, lease: str, entries: Sequence[EntryRow], checkpoint: CheckpointRow | None = None
    ) -> bool:
        changes = by_shape(attachments) if (attachments := carried(self, uid, lease)) else None
        return await self._client.append(uid, lease, entries, checkpoint, changes)

    async def write_renewal(self, uid: int, lease: str) -> bool:
        return await self._client.renew(uid, lease, self.lease)

    async def write_snapshot(self, uid: int, seq: int, state: str, tasks: str) -> None:
        row = self._encryption.seal_columns(
            "ilmek_checkpoints", uid=uid, seq=seq, parent=None, is_snapshot=True, state=state, tasks=tasks
        )
        values = {"owner": uid, "chosen": seq, "whole": row["state"], "all_tasks": row["tasks"]}
        await self._client.write(values, statements.snapshot)

    async def drop_checkpoints(self, uid: int, *, before: int, limit: int) -> int:
        return await self._client.write({"uid": uid, "before": before, "limit": limit}, statements.checkpoint_removal)

    async def drop_entries(self, uid: int, *, before: int, limit: int) -> int:
        return await self._client.write({"uid": uid, "before": before, "limit": limit}, statements.entry_removal)

    async def drop_thread(self, uid: int, *, revision: int | None = None) -> bool:
        return await self._client.drop_thread(uid, revision)

    def _threads(self, rows: Rows) -> Iterable[ThreadRow]:
        return map(self._encryption.listed_thread, _listed(rows))


def _listed(rows: Rows) -> Rows:
    return [row[1:] for row in rows if row[1] is not None]


def _checkpoint(row: Sequence[Any]) -> CheckpointRow:
    return _checked(CheckpointRow, (*row[:_IS_SNAPSHOT], bool(row[_IS_SNAPSHOT]), *row[_IS_SNAPSHOT + 1 :]))


def _checked(kind: type[Row], values: Sequence[Any]) -> Row:
    _check_types(kind, values)
    return new_row(kind, values)


def _check_types(kind: type[Row], values: Sequence[Any]) -> None:
    """SQLite lets any column hold any type, so a damaged row may have the wrong one."""
    if not all(map(isinstance, values, _FIELD_TYPES[kind])):
        raise StorageError(DAMAGED)
