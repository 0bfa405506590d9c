"""PostgreSQL's writes. Each is one autocommitted statement, so a process that freezes can hold no lock.

A statement begins with a gate that locks the thread's row if the write is allowed. Every other part selects from the
gate, and so does nothing when the gate is empty.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, Insert, insert

from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow
from ilmek_sql.queries import statements
from ilmek_sql.queries.changes import Changes, Rows, Shape
from ilmek_sql.queries.statements import Expression, Statements, Values, parameter
from ilmek_sql.renewals import Renewal

NONE, SINGLE, MANY = range(3)
_FIELDS: dict[str, Sequence[str]] = {
    "checkpoints": CheckpointRow._fields,
    "journal": EntryRow._fields,
    "pauses": PauseRow._fields,
    "requests": ("request_id",),
    "closed": ("token",),
}
_PARAMETERS = {part: [f"{part}_{field}" for field in fields] for part, fields in _FIELDS.items()}
_RENEWAL_PARAMETERS = ("holder", "held", "duration")


def bind_rows(values: Values, part: str, rows: Rows) -> int:
    """Add `rows` to `values`, and say which shape of statement takes them."""
    if not rows:
        return NONE
    if len(rows) == 1:
        values.update(zip(_PARAMETERS[part], rows[0], strict=True))
        return SINGLE
    _bind_columns(values, _PARAMETERS[part], rows)
    return MANY


def bind_changes(values: Values, changes: Changes) -> tuple[Shape, ...]:
    for place, (shape, rows) in enumerate(changes.items()):
        _bind_columns(values, list(_change_parameters(place, shape)), rows)
    return tuple(changes)


def renewal_values(renewals: Sequence[Renewal]) -> Values:
    values: Values = {}
    _bind_columns(values, _RENEWAL_PARAMETERS, [(each.uid, each.lease, each.duration) for each in renewals])
    return values


def append(sql: Statements, entries: int, checkpoints: int, changes: Sequence[Shape]) -> sa.ClauseElement:
    gate = _fence(sql).cte("gate")
    return sa.select(gate.c.uid).add_cte(
        *_inserts(sql, gate, journal=entries, checkpoints=checkpoints), *_changes(sql, gate, changes)
    )


def lone_row(sql: Statements, part: str) -> Insert:
    """The cheapest append. It counts no row both when it is refused and when the row was already there."""
    table: sa.Table = getattr(sql.tables, part)
    row = [parameter(name, table.c[field]) for name, field in zip(_PARAMETERS[part], _FIELDS[part], strict=True)]
    return insert(table).from_select(["uid", *_FIELDS[part]], _fence(sql).add_columns(*row)).on_conflict_do_nothing()


def transition(
    sql: Statements,
    creates: bool,
    entries: int,
    checkpoints: int,
    opened: int,
    requests: int,
    closed: int,
    changes: Sequence[Shape],
) -> sa.ClauseElement:
    threads, pauses = sql.tables.threads, sql.tables.pauses
    creation = insert(threads).values(statements.new_thread_values(sql)).on_conflict_do_nothing()
    gate = (creation if creates else statements.next_revision(sql)).returning(threads.c.uid).cte("gate")
    parts = _inserts(sql, gate, journal=entries, checkpoints=checkpoints, pauses=opened, requests=requests)
    if closed:
        token = statements.text("closed_token") if closed == SINGLE else sa.any_(_texts("closed_token"))
        parts.append(pauses.delete().where(pauses.c.token == token, sa.exists(gate.select())).cte("closed"))
    return sa.select(gate.c.uid).add_cte(*parts, *_changes(sql, gate, changes))


def renewals(sql: Statements) -> sa.ClauseElement:
    """Renews the rows that are not locked, so that one stuck thread holds up no other.

    Gives each renewal's place, from 1, and whether its lease is held: null if it is, but its row was locked.
    """
    threads = sql.tables.threads
    arrays = sa.func.unnest(*map(_texts, _RENEWAL_PARAMETERS))
    wanted = sa.select(arrays.table_valued(*_RENEWAL_PARAMETERS, with_ordinality="place").render_derived()).cte(
        "wanted"
    )
    mine, other = threads.alias(), threads.alias()
    # Looking each row up in a subquery of its own leaves the planner no way but the index.
    held = sa.select(mine.c.uid).where(
        mine.c.uid == sa.cast(wanted.c.holder, sa.BigInteger), mine.c.lease == wanted.c.held
    )
    lock = held.correlate(wanted).with_for_update(key_share=True, skip_locked=True)  # FOR NO KEY UPDATE
    tried = sa.select(wanted, lock.scalar_subquery().label("locked")).cte("tried").prefix_with("MATERIALIZED")
    every_locked = sa.any_(sa.func.array(sa.select(tried.c.locked).scalar_subquery()))
    renewal = threads.update().where(threads.c.uid == tried.c.locked, threads.c.uid == every_locked)
    renewed = renewal.values(due_at=sql.now + sa.cast(tried.c.duration, sa.BigInteger)).cte("renewed")
    has_uid = other.c.uid == sa.cast(tried.c.holder, sa.BigInteger)
    stored_lease = sa.select(other.c.lease).where(has_uid).correlate(tried).scalar_subquery()
    is_held = sa.case(
        (tried.c.locked.is_not(None), sa.true()), (stored_lease == tried.c.held, sa.null()), else_=sa.false()
    )
    return sa.select(tried.c.place, is_held).add_cte(renewed)


def wait_for_standbys(sql: Statements) -> sa.ClauseElement:
    """Locking a row makes this a write, whose commit waits until synchronous standbys have every earlier one.

    A commit whose wait for a standby was cut short is visible on the primary, and may yet be lost in a failover.
    """
    threads = sql.tables.threads
    row = sa.select(threads.c.uid).where(threads.c.uid == statements.number("uid"))
    return row.with_for_update(read=True, key_share=True)


def wait_for_writes(sql: Statements) -> sa.ClauseElement:
    """Returns once every write under way has ended. It finds a row only if the lease is still held."""
    return statements.fence(sql).with_for_update()


def thread_removal(sql: Statements, uid: int, revision: int | None) -> str:
    """Several statements in one message, which is one transaction.

    A single statement would not see the rows of a write that it had to wait for, and would leave them behind.
    """
    wanted = sa.null() if revision is None else sa.literal_column(f"{revision:d}")
    clauses = statements.thread_removal(sql, sa.literal_column(f"{uid:d}"), wanted)
    script = ";".join(str(clause.compile(dialect=sql.dialect)) for clause in clauses)
    return f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED;{script}"


def _fence(sql: Statements) -> sa.Select[Any]:
    # FOR KEY SHARE waits for a change of lease that is under way, and then looks again; a plain read would let a stale
    # write through. It depends on the index `ilmek_threads_by_lease`, and does not conflict with renewals.
    return statements.fence(sql).with_for_update(read=True, key_share=True)


def _inserts(sql: Statements, gate: sa.CTE, **shapes: int) -> list[sa.CTE]:
    return [_insert(sql, gate, part, shape).cte(f"new_{part}") for part, shape in shapes.items() if shape]


def _insert(sql: Statements, gate: sa.CTE, part: str, shape: int) -> Insert:
    table: sa.Table = getattr(sql.tables, part)
    columns = {name: table.c[field] for name, field in zip(_PARAMETERS[part], _FIELDS[part], strict=True)}
    source: sa.FromClause = gate
    if shape == SINGLE:
        row = {column.name: parameter(name, column) for name, column in columns.items()}
    else:
        rows, row = _unnested(columns)
        source = gate.join(rows, sa.true())
    if "uid" in table.c:
        row["uid"] = gate.c.uid
    statement = insert(table).from_select(list(row), sa.select(*row.values()).select_from(source))
    if part == "pauses":
        return statement.on_conflict_do_update(index_elements=["token"], set_=dict(statement.excluded.items()))
    return statement.on_conflict_do_nothing()


def _changes(sql: Statements, gate: sa.CTE, shapes: Sequence[Shape]) -> list[sa.CTE]:
    return [_change(sql, gate, place, shape).cte(f"change_{place}") for place, shape in enumerate(shapes)]


def _change(sql: Statements, gate: sa.CTE, place: int, shape: Shape) -> Insert | sa.Update | sa.Delete:
    verb, table, key, columns, computed = shape
    parameters, is_allowed = _change_parameters(place, shape), sa.exists(gate.select())
    _, row = _unnested(parameters)
    if verb == "insert":
        return insert(table).from_select(list(row), sa.select(*row.values()).where(is_allowed)).on_conflict_do_nothing()
    # The join alone could be planned as a walk over the whole table, while that is small.
    first = table.c[key[0]]
    in_index = first == sa.any_(sa.cast(_texts(next(iter(parameters))), ARRAY(statements.plain_type(first))))
    chosen = [is_allowed, in_index, *(table.c[name] == row[name] for name in key)]
    if verb == "delete":
        return table.delete().where(*chosen)
    return table.update().where(*chosen).values({name: row[name] for name in columns} | {**computed(sql, row)})


def _change_parameters(place: int, shape: Shape) -> dict[str, sa.Column[Any]]:
    return {f"change_{place}_{name}": shape.table.c[name] for name in (*shape.key, *shape.columns)}


def _unnested(columns: Mapping[str, sa.Column[Any]]) -> tuple[sa.FromClause, dict[str, Expression]]:
    """Rows from one text array for each column, and each column's value in them."""
    rows = sa.func.unnest(*map(_texts, columns)).table_valued(*columns).render_derived()
    return rows, {column.name: sa.cast(rows.c[name], column.type) for name, column in columns.items()}


def _bind_columns(values: Values, names: Sequence[str], rows: Rows) -> None:
    # asyncpg has a built-in codec for text[]. For any other array it would query the catalogue and change a setting.
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        values[name] = column if isinstance(column[0], str) else [_as_text(value) for value in column]


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)


def _texts(name: str) -> Expression:
    return sa.bindparam(name, None, ARRAY(sa.Text))
