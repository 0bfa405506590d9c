"""Listings that cost one walk along one index, whatever the planner knows about the table.

Given `WHERE graph = ? ORDER BY created_at LIMIT 100`, PostgreSQL sorts the graph's every row when its statistics are
missing or stale. So a page is asked for as a range of an index's whole key, in that key's order, which no other plan
gives without a sort. The walk may run past the rows wanted, by a page at most, and those are dropped afterwards.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from ilmek_sql.queries.statements import (
    HIGHEST,
    LOWEST,
    Expression,
    Statements,
    Values,
    number,
    parameter,
    text,
    with_time,
)


def page_values(limit: int, after: tuple[int, str] | None, newest_first: bool = False, /, **filters: object) -> Values:
    time, name = after or (HIGHEST if newest_first else LOWEST, "")
    return {"limit": min(limit, HIGHEST), "after_time": time, "after_name": name, **filters}


def given(**filters: str | None) -> dict[str, str]:
    return {name: value for name, value in filters.items() if value is not None}


def thread_filters(graph: str | None, status: str | None) -> tuple[dict[str, str], bool | None]:
    """The columns to match, and whether the lease must have lapsed; `None` if that does not matter."""
    lapsed = status == "stalled" if status in ("running", "stalled") else None
    return given(graph=graph, status="running" if lapsed else status), lapsed


def threads(sql: Statements, filters: Sequence[str], lapsed: bool | None) -> sa.ClauseElement:
    return with_time(sql, walk(sql.tables.threads, filters, ("created_at", "thread_id"), has_status(sql, lapsed)))


def has_status(sql: Statements, lapsed: bool | None) -> Expression:
    return sa.true() if lapsed is None else has_lapsed(sql) if lapsed else ~has_lapsed(sql)


def has_lapsed(sql: Statements) -> Expression:
    table = sql.tables.threads
    return sa.or_(table.c.lease.is_(None), table.c.due_at.is_(None), table.c.due_at <= sql.now)


def due(sql: Statements) -> sa.ClauseElement:
    table = sql.tables.threads
    keep = table.c.version <= number("version")
    return with_time(sql, walk(table, ("graph",), ("due_at", "thread_id"), keep, until=sql.now))


def pauses(sql: Statements, filters: Sequence[str]) -> sa.ClauseElement:
    table, keep = sql.tables.pauses, is_open(sql)
    if "thread_id" in filters:
        keep = sa.and_(keep, *(table.c[name] == text(name) for name in filters))
        filters = ("thread_id",)
    return with_time(sql, walk(table, filters, ("created_at", "token"), keep))


def is_open(sql: Statements) -> Expression:
    deadline = sql.tables.pauses.c.deadline
    return sa.or_(deadline.is_(None), deadline > sql.now)


def walk(
    table: sa.Table,
    prefix: Sequence[str],
    order: tuple[str, str],
    keep: Expression,
    until: Expression | None = None,
    newest_first: bool = False,
) -> sa.Subquery:
    key = [table.c[name] for name in (*prefix, *order)]
    names = (*prefix, "after_time", "after_name")
    # A value inside a subquery is hidden from the planner, which then cannot misjudge it.
    start = [sa.select(parameter(name, column)).scalar_subquery() for name, column in zip(names, key, strict=True)]

    def is_inside(rows: sa.FromClause) -> Expression:
        in_time = sa.true() if until is None else rows.c[order[0]] <= until
        return sa.and_(in_time, *(rows.c[name] == text(name) for name in prefix))

    rows = sa.select(table).where(
        *beyond(key, start, newest_first, has_prefix=bool(prefix)), sa.case((is_inside(table), keep), else_=sa.true())
    )
    if until is not None:
        rows = rows.where(table.c[order[0]].is_not(None))
    walked = rows.order_by(*in_order(key, newest_first)).limit(number("limit")).subquery()
    return sa.select(walked).where(is_inside(walked)).subquery()


def beyond(
    key: Sequence[Expression], start: Sequence[Expression], newest_first: bool, *, has_prefix: bool
) -> list[Expression]:
    """The range of an index that lies past `start`. With a prefix, it ends where the key's first column changes."""
    if newest_first:
        return [sa.tuple_(*key) < sa.tuple_(*start), *([key[0] >= start[0]] if has_prefix else [])]
    return [sa.tuple_(*key) > sa.tuple_(*start), *([key[0] <= start[0]] if has_prefix else [])]


def in_order(key: Sequence[Expression], newest_first: bool) -> list[Expression]:
    return [column.desc() if newest_first else column for column in key]
