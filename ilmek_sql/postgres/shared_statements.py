"""The statements that several threads share: one for their writes, and one round trip for their reads.

The writes are one statement like any other, with a gate for each thread. It passes over a thread whose row is locked,
and soon gives up on any other row's lock, so that no thread holds up the rest. An omitted write has stored nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import JSONB, insert

from ilmek.storage.queue.lanes import written_lane
from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow, ThreadRow, Transition, new_row
from ilmek_sql.postgres.connection import Connection
from ilmek_sql.queries import statements
from ilmek_sql.queries.changes import Rows
from ilmek_sql.queries.statements import ONE, Expression, Statement, Statements
from ilmek_sql.queries.thread_rows import details_text

_MOST_ROWS, _MOST_CHARACTERS = 32, 2**15  # in one write; a larger one gains nothing, and would keep the others waiting
_PARTS = ("appends", "revisions", "creations", "journal", "checkpoints", "opened", "closed", "requests")
_GUARD = [*(f"threads_{name}" for name in (*ThreadRow._fields, "details", "lane")), "duration"]
_LOCK_TIMEOUT = "50ms"


class Write(NamedTuple):
    uid: int
    guard: tuple[object, ...]  # for the thread's gate: an append's uid and lease, or a transition's row and `duration`
    entries: Sequence[EntryRow]
    checkpoints: Sequence[CheckpointRow]
    transition: Transition | None


def shared_append(
    uid: int, lease: str, entries: Sequence[EntryRow], checkpoints: Sequence[CheckpointRow]
) -> Write | None:
    """`None` if it is too large to share."""
    return new_row(Write, (uid, (uid, lease), entries, checkpoints, None)) if _is_small(entries, checkpoints) else None


def shared_transition(transition: Transition, duration: int) -> Write | None:
    row, checkpoints, entries, opened, *_ = transition
    if not _is_small(entries, checkpoints, opened):
        return None
    guard = (*row, details_text(row), written_lane(row), duration)
    return new_row(Write, (row.uid, guard, entries, checkpoints, transition))


def _is_small(
    entries: Sequence[EntryRow], checkpoints: Sequence[CheckpointRow], opened: Sequence[PauseRow] = ()
) -> bool:
    if len(entries) + len(checkpoints) + len(opened) > _MOST_ROWS:
        return False
    size = 0
    for entry in entries:
        size += len(entry.value)
    for checkpoint in checkpoints:
        size += len(checkpoint.state) + len(checkpoint.tasks)
    for pause in opened:
        size += len(pause.document)
    return size <= _MOST_CHARACTERS


async def write_all(sql: Statements, connection: Connection, writes: list[Write], timeout: float) -> list[bool | None]:
    """`True` for each write that was stored."""
    parts: list[list[Any]] = [[] for _ in _PARTS]
    appends, revisions, creations, journal, added_checkpoints, opened, closed, requests = parts
    chosen = {write.uid: write for write in reversed(writes)}  # a thread's second write must see its first
    for uid, guard, entries, checkpoints, transition in chosen.values():
        for entry in entries:
            journal.append((uid, *entry))
        for checkpoint in checkpoints:
            added_checkpoints.append((uid, *checkpoint))
        if transition is None:
            appends.append(guard)
            continue
        (creations if transition.thread.revision == 1 else revisions).append(guard)
        for pause in transition.opened:
            opened.append((uid, *pause))
        for token in transition.closed:
            closed.append((uid, token))
        if transition.request_id is not None:
            requests.append((uid, transition.request_id))
    try:
        values = {name: to_json(rows).decode() if rows else "[]" for name, rows in zip(_PARTS, parts, strict=True)}
    except ValueError:  # text that no database takes, for which its own write will fail
        return [None] * len(writes)
    statement = sql.get(all_writes, bool(revisions or creations), bool(opened or closed), bool(requests))
    stored = {row[0] for row in await connection.fetch(statement.sql, statement.arguments(values), timeout)}
    return [True if write.uid in stored and chosen[write.uid] is write else None for write in writes]


async def read_all(statement: Statement, connection: Connection, reads: list[list[Any]], timeout: float) -> list[Rows]:
    """Each item of `reads` is the statement's arguments. Every execution sees its own instant."""
    sql = f"SELECT ${len(reads[0]) + 1}::int, result.* FROM ({statement.sql}) AS result"
    results: list[list[Any]] = [[] for _ in reads]
    for row in await connection.fetch_many(sql, [(*each, place) for place, each in enumerate(reads)], timeout):
        results[row[0]].append(row[1:])
    return list(results)


def all_writes(sql: Statements, has_transitions: bool, has_inbox: bool, has_requests: bool) -> sa.ClauseElement:
    """Gives the uid of each thread whose write it stored."""
    tables = sql.tables
    gates = [_appends(sql), _revisions(sql), _creations(sql)] if has_transitions else [_appends(sql)]
    gate = sa.union_all(*(sa.select(each.c.uid) for each in gates)).cte("gate").prefix_with("MATERIALIZED")

    def allowed(part: str, columns: Sequence[sa.Column[Any]]) -> sa.Select[Any]:
        """The part's rows, each of which begins with its thread's uid."""
        (rows, item), first = _items(part), 0 if columns[0].name == "uid" else 1
        fields = [_field(item, place, column) for place, column in enumerate(columns, first)]
        return sa.select(*fields).select_from(rows).where(_field(item, 0, gate.c.uid).in_(sa.select(gate.c.uid)))

    def addition(part: str, table: sa.Table) -> Any:
        return insert(table).from_select(list(table.c), allowed(part, list(table.c)))

    added = ["journal", "checkpoints", *(["requests"] if has_requests else [])]
    changes = [addition(part, getattr(tables, part)).on_conflict_do_nothing() for part in added]
    if has_inbox:
        opening, pauses = addition("opened", tables.pauses), tables.pauses
        closed = sa.func.array(allowed("closed", [pauses.c.token]).scalar_subquery())
        changes.append(opening.on_conflict_do_update(index_elements=["token"], set_=dict(opening.excluded.items())))
        changes.append(pauses.delete().where(pauses.c.token == sa.any_(closed)))
    return sa.select(gate.c.uid).add_cte(*(change.cte(f"change_{place}") for place, change in enumerate(changes)))


def _appends(sql: Statements) -> sa.CTE:
    threads, (rows, item) = sql.tables.threads.alias(), _items("appends")
    held = sa.select(threads.c.uid).where(
        threads.c.uid == _field(item, 0, threads.c.uid), threads.c.lease == _field(item, 1, threads.c.lease)
    )
    lock = held.correlate(rows).with_for_update(read=True, key_share=True, skip_locked=True)
    return sa.select(lock.scalar_subquery().label("uid")).select_from(rows).cte("appends").prefix_with("MATERIALIZED")


def _revisions(sql: Statements) -> sa.CTE:
    threads, other, (rows, item) = sql.tables.threads, sql.tables.threads.alias(), _items("revisions")
    one_behind = sa.select(other.c.uid).where(
        other.c.uid == _field(item, _GUARD.index("threads_uid"), other.c.uid),
        other.c.revision == _field(item, _GUARD.index("threads_revision"), other.c.revision) - ONE,
    )
    # Looking each row up in a subquery of its own leaves the planner no way but the index.
    lock = one_behind.correlate(rows).with_for_update(skip_locked=True).scalar_subquery()
    tried = sa.select(item, lock.label("locked")).select_from(rows).cte("tried").prefix_with("MATERIALIZED")
    every_locked = sa.any_(sa.func.array(sa.select(tried.c.locked).scalar_subquery()))
    chosen = threads.update().where(threads.c.uid == tried.c.locked, threads.c.uid == every_locked)
    values = statements.revised_values(sql, _thread_values(sql, tried.c.item))
    return chosen.values(values).returning(threads.c.uid).cte("revisions")


def _creations(sql: Statements) -> sa.CTE:
    threads, (rows, item) = sql.tables.threads, _items("creations")
    values = _thread_values(sql, item)
    creation = insert(threads).from_select(list(values), sa.select(*values.values()).select_from(rows))
    return creation.on_conflict_do_nothing().returning(threads.c.uid).cte("creations")


def _thread_values(sql: Statements, item: Expression) -> dict[str, Expression]:
    return statements.new_thread_values(sql, lambda name, column: _field(item, _GUARD.index(name), column))


def _items(part: str) -> tuple[sa.FromClause, Expression]:
    """The items of a parameter that is a JSON array. Reading it sets the lock timeout, and so precedes every wait."""
    has_set: Expression = sa.literal_column(f"set_config('lock_timeout', '{_LOCK_TIMEOUT}', true)").is_not(None)
    array = sa.cast(sa.case((has_set, statements.text(part))), JSONB)
    rows = sa.func.jsonb_array_elements(array).table_valued("item").render_derived()
    return rows, rows.c.item


def _field(item: Expression, place: int, column: Expression) -> Expression:
    return sa.cast(item.op("->>")(sa.literal_column(str(place))), statements.plain_type(column))
