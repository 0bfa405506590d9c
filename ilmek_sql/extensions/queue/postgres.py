"""The queue's writes on PostgreSQL. Each is one statement, so a process that freezes can hold no lock."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from ilmek.errors import StorageError
from ilmek.storage.commits import STAMP_LENGTH, STAMPS_KEPT
from ilmek.storage.queue.claims import Ceiling, ClaimRow, Order
from ilmek.storage.rows import CheckpointRow, ThreadRow, Transition
from ilmek_sql.connect.failures import DRIVER_ERRORS, storage_error
from ilmek_sql.driver import thread_values
from ilmek_sql.extensions.queue import statements
from ilmek_sql.extensions.queue.base import SQLQueue
from ilmek_sql.extensions.queue.statements import ZERO
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.queries.changes import Rows
from ilmek_sql.queries.statements import ONE, Expression, Statements, Values, new_thread_values, number, parameter, text
from ilmek_sql.queries.thread_rows import thread_row

# The rows that a statement takes, as one text array for each column. A name that ends in "#" is a number.
_ARRAYS = {
    "moves": ("uid#", "revision#", "lane"),
    "orders": ("place#", "graph", "version#", "lane", "size#", "uid#"),
    "uses": ("place#", "quota"),
    "ceilings": ("quota", "most#", "period#"),
}
_UID, _CHECKPOINT = 1 + ThreadRow._fields.index("uid"), -len(CheckpointRow._fields)


class PostgresQueue(SQLQueue):
    async def write_lanes(self, moves: Sequence[tuple[int, int, str]]) -> None:
        await self._client.write(_arrays("moves", moves), _moves)

    async def write_claims(
        self, orders: Sequence[Order], ceilings: Sequence[Ceiling], prefix: str
    ) -> Sequence[ClaimRow]:
        values = _arrays("orders", [(place, *order[:4], order.uid or 0) for place, order in enumerate(orders)])
        values |= {"prefix": prefix, "duration": round(self._lease * 1e6)}
        uses = [(place, quota) for place, order in enumerate(orders) for quota in order.quotas]
        if uses:
            values |= _arrays("uses", uses) | _arrays("ceilings", ceilings)
        rows = await self._write(values, _claims, bool(uses), orders[0].uid is not None)
        return [ClaimRow(row[0], thread_row(row[1:_CHECKPOINT]), self._checkpoint(row)) for row in rows]

    def _checkpoint(self, row: Sequence[Any]) -> CheckpointRow | None:
        if self._gives_state and row[_CHECKPOINT] is not None:
            with suppress(StorageError):  # the claim has committed, so this is for the thread's own run to find
                return self._client.encryption.open(CheckpointRow._make(row[_CHECKPOINT:]), row[_UID])
        return None

    async def write_tick(self, schedule: str, tick: int, thread: ThreadRow, checkpoint: CheckpointRow) -> None:
        checkpoint = self._client.encryption.seal(checkpoint, thread.uid)
        values = thread_values(Transition(thread), 0) | {"name": schedule, "due": tick}
        await self._write(values | {f"first_{name}": value for name, value in checkpoint._asdict().items()}, _tick)

    async def _write(self, values: Values, build: Callable[..., sa.ClauseElement], *shape: Hashable) -> Rows:
        driver = await self._client.driver()
        assert isinstance(driver, PostgresDriver)
        try:
            return await driver.write_rows(self._client.sql.get(build, *shape), values)
        except DRIVER_ERRORS as error:
            raise storage_error(error, self._client.database) from None


def _arrays(part: str, rows: Rows) -> Values:
    return {f"{part}_{at}": [str(row[at]) for row in rows] for at in range(len(_ARRAYS[part]))}


def _rows(part: str) -> sa.CTE:
    names = [name.rstrip("#") for name in _ARRAYS[part]]
    arrays: list[Expression] = [sa.bindparam(f"{part}_{at}", None, ARRAY(sa.Text)) for at in range(len(names))]
    rows = sa.func.unnest(*arrays).table_valued(*names).render_derived()
    types = [sa.BigInteger if name.endswith("#") else sa.Text for name in _ARRAYS[part]]
    columns = (sa.cast(rows.c[name], kind).label(name) for name, kind in zip(names, types, strict=True))
    return sa.select(*columns).cte(part)


def _among(column: Expression) -> Expression:
    """As an array, which leaves the planner no way but the index, even while a table is small."""
    return sa.any_(sa.func.array(sa.select(column).correlate(None).scalar_subquery()))


def _moves(sql: Statements) -> sa.ClauseElement:
    threads, mine, moves = sql.tables.threads, sql.tables.threads.alias(), _rows("moves")
    lock = sa.select(mine.c.uid).where(mine.c.uid == moves.c.uid, mine.c.revision == moves.c.revision)
    locked = lock.with_for_update(key_share=True, skip_locked=True).scalar_subquery()
    tried = sa.select(locked.label("uid"), moves.c.lane).cte("tried").prefix_with("MATERIALIZED")
    chosen = threads.update().where(threads.c.uid == tried.c.uid, threads.c.uid == _among(tried.c.uid))
    return chosen.values(lane=tried.c.lane)


def _claims(sql: Statements, has_quotas: bool, by_uid: bool) -> sa.ClauseElement:
    threads, orders = sql.tables.threads, _rows("orders")
    if has_quotas:
        uses, within = _rows("uses"), _within_ceilings(sql)
        refused = sa.select(uses.c.place).where(uses.c.quota.not_in(sa.select(within.c.quota)))
        orders = sa.select(orders).where(orders.c.place.not_in(refused)).cte("allowed").prefix_with("MATERIALIZED")
    picked = _picked(sql, orders, by_uid)
    low_bits = sa.func.to_hex(picked.c.uid.op("&")(sa.literal_column(f"{2**48 - 1}")))
    stamps = sa.func.left(text("prefix"), STAMP_LENGTH, type_=sa.Text) + picked.c.stamps
    claimed = (
        threads.update()
        .where(threads.c.uid == picked.c.uid, threads.c.uid == _among(picked.c.uid))
        .values(
            status="running",
            revision=picked.c.revision + ONE,
            lease=text("prefix") + sa.func.lpad(low_bits, 12, "0", type_=sa.Text),
            due_at=sql.now + number("duration"),
            stamps=sa.func.left(stamps, STAMP_LENGTH * STAMPS_KEPT),
            updated_at=sql.now,
        )
        .returning(*picked.c, threads.c.lease.label("new_lease"))
        .cte("claimed")
    )
    first = _only_checkpoint(sql, claimed)
    rows = sa.select(sql.now, *(claimed.c[name] for name in threads.c.keys()), first)  # noqa: SIM118
    rows = rows.select_from(claimed.outerjoin(first, sa.true()))
    return rows.add_cte(*_placing(sql, claimed, uses, within)) if has_quotas else rows


def _picked(sql: Statements, orders: sa.CTE, by_uid: bool) -> sa.CTE:
    """The rows as they are once locked, which may be newer than the statement."""
    each, graph, version, lane = sql.tables.threads.alias(), orders.c.graph, orders.c.version, orders.c.lane
    if by_uid:
        # As a CASE, so that the planner sees no way but the key.
        is_free = sa.case((each.c.lease.is_(None), each.c.version <= version), else_=sa.false())
        found = sa.select(each).where(each.c.uid == orders.c.uid, is_free).limit(ONE)
    else:
        found = statements.waiting(each, graph, version, *each.c).where(each.c.lane == lane)
        found = found.limit(statements.due_count(sql, graph, version, lane, orders.c.size))
    front = found.with_for_update(skip_locked=True).lateral()
    rows = sa.select(front, orders.c.place).select_from(orders.join(front, front.c.due_at <= sql.now))
    return rows.cte("picked").prefix_with("MATERIALIZED")


def _only_checkpoint(sql: Statements, claimed: sa.CTE) -> sa.FromClause:
    """Of a thread that is still as it was created, and so as the statement sees it."""
    checkpoints, later, journal = sql.tables.checkpoints, sql.tables.checkpoints.alias(), sql.tables.journal
    last = sa.select(later.c.seq).where(later.c.uid == claimed.c.uid).order_by(later.c.seq.desc()).limit(ONE)
    entry = sa.select(journal.c.seq).where(journal.c.uid == claimed.c.uid).limit(ONE)
    is_all = (last.correlate(claimed).scalar_subquery() == ONE, entry.correlate(claimed).scalar_subquery().is_(None))
    found = sa.select(*(checkpoints.c[name] for name in CheckpointRow._fields))
    found = found.where(checkpoints.c.uid == claimed.c.uid, checkpoints.c.seq == ONE, claimed.c.revision == ONE)
    return found.where(*is_all).limit(ONE).lateral()


def _within_ceilings(sql: Statements) -> sa.CTE:
    """Locks the quotas in one order, so that claims cannot deadlock, and then sees their newest counts."""
    quotas, ceilings = sql.tables.quotas, _rows("ceilings")
    wanted = sa.select(quotas).where(quotas.c.quota == _among(ceilings.c.quota)).order_by(quotas.c.quota)
    locked = wanted.with_for_update().cte("locked").prefix_with("MATERIALIZED")
    last_end = sa.func.greatest(locked.c.last_end, sql.now + ceilings.c.period).label("last_end")
    rows = sa.select(locked.c.quota, locked.c.taken, last_end, ceilings.c.period)
    return rows.where(locked.c.quota == ceilings.c.quota, locked.c.taken <= ceilings.c.most).cte("within_ceilings")


def _placing(sql: Statements, claimed: sa.CTE, uses: sa.CTE, within: sa.CTE) -> list[sa.CTE]:
    quotas, places = sql.tables.quotas, sql.tables.places
    ends_at = sa.case((within.c.period > ZERO, within.c.last_end), else_=ZERO)
    number = within.c.taken + sa.func.row_number().over(partition_by=within.c.quota)
    rows = sa.select(within.c.quota, ends_at, number, claimed.c.uid, claimed.c.new_lease)
    rows = rows.where(claimed.c.place == uses.c.place, uses.c.quota == within.c.quota)
    placed = places.insert().from_select(list(places.c), rows).returning(places.c.quota).cte("placed")
    count = sa.select(sa.func.count()).where(placed.c.quota == within.c.quota).scalar_subquery()
    counted = quotas.update().where(quotas.c.quota == within.c.quota, quotas.c.quota == _among(placed.c.quota))
    freed = places.delete().where(places.c.quota == _among(placed.c.quota), statements.is_free(sql))
    return [counted.values(taken=within.c.taken + count, last_end=within.c.last_end).cte("counted"), freed.cte("freed")]


def _tick(sql: Statements) -> sa.ClauseElement:
    threads, checkpoints, row = sql.tables.threads, sql.tables.checkpoints, new_thread_values(sql)
    ticked = statements.next_tick(sql).returning(ONE).cte("ticked")
    creation = statements.insert(sql, threads).from_select(list(row), sa.select(*row.values()).select_from(ticked))
    created = creation.returning(threads.c.uid).cte("created")
    first = [parameter(f"first_{name}", checkpoints.c[name]) for name in CheckpointRow._fields]
    addition = checkpoints.insert().from_select(["uid", *CheckpointRow._fields], sa.select(created.c.uid, *first))
    return sa.select(created.c.uid).add_cte(addition.cte("added"))
