"""One stretch of a listing by tags. Every lookup is a subquery of its own, which leaves a planner only the index."""

from typing import Literal, NamedTuple

import sqlalchemy as sa

from ilmek_sql.queries import pages
from ilmek_sql.queries.statements import ONE, Expression, Statements, number, text, with_time

Listed = Literal["threads", "pauses"]


class Shape(NamedTuple):
    table: Listed
    filters: tuple[str, ...]  # the table's own columns
    lapsed: bool | None
    wanted: int  # how many lists of tags
    has_unwanted: bool
    newest_first: bool


def stretch(sql: Statements, shape: Shape, leader: int | None) -> sa.ClauseElement:
    """The next keys in the index of one list of tags, or in the table's own; each with its row, if that passes."""
    table: sa.Table = getattr(sql.tables, shape.table)
    if shape.table == "threads":
        name, keep = table.c.thread_id, pages.has_status(sql, shape.lapsed)
    else:
        name, keep = table.c.token, pages.is_open(sql)
    if leader is None:
        prefix = ("thread_id",) if "thread_id" in shape.filters else shape.filters
        rows = pages.walk(table, prefix, ("created_at", name.name), sa.true(), newest_first=shape.newest_first)
        keys = sa.select(rows.c.created_at, rows.c[name.name].label("name")).subquery("walked")
    else:
        keys = _tagged_keys(sql, f"wanted_{leader}", shape.newest_first)
    # Older code deletes a thread and leaves its tags, which must not pass to a new thread with the same id.
    passes = [table.c.created_at == keys.c.created_at, keep, *(table.c[each] == text(each) for each in shape.filters)]
    passes += [_has_any(sql, keys, f"wanted_{place}") for place in range(shape.wanted) if place != leader]
    if shape.has_unwanted:
        passes.append(~_has_any(sql, keys, "unwanted"))
    # Only the name may choose the index: by any other column, each lookup would be a scan.
    is_wanted = sa.and_(name == keys.c.name, sa.case((sa.and_(*passes), ONE)).is_not(None))
    if sql.dialect.name == "sqlite":
        found = sa.select(keys, table).select_from(keys.outerjoin(table, is_wanted))
    else:
        row = sa.select(table).where(is_wanted).limit(ONE).lateral()
        found = sa.select(keys, row).select_from(keys.outerjoin(row, sa.true()))
    return with_time(sql, found.subquery())


def _tagged_keys(sql: Statements, parameter: str, newest_first: bool) -> sa.Subquery:
    """The walks of several tags, merged."""
    tags, given = sql.tables.tags.alias(), _each_of(sql, parameter)
    key = (tags.c.tag, tags.c.created_at, tags.c.name)
    start = (given.c.value, *(sa.select(each).scalar_subquery() for each in (number("after_time"), text("after_name"))))
    walk = sa.select(tags.c.created_at, tags.c.name).where(*pages.beyond(key, start, newest_first, has_prefix=True))
    walk = walk.order_by(*pages.in_order(key, newest_first)).limit(number("limit")).correlate(given)
    rows: sa.FromClause
    if sql.dialect.name == "sqlite":  # it has no LATERAL
        rows = sql.tables.tags.alias("chosen")
        is_chosen = sa.literal_column("chosen.rowid").in_(walk.with_only_columns(sa.literal_column("rowid")))
    else:
        rows, is_chosen = walk.lateral(), sa.true()  # type: ignore[assignment]
    order = (rows.c.created_at, rows.c.name)
    merged = sa.select(*order).select_from(given.join(rows, is_chosen)).distinct()
    return merged.order_by(*pages.in_order(order, newest_first)).limit(number("limit")).subquery("walked")


def _has_any(sql: Statements, keys: sa.Subquery, parameter: str) -> Expression:
    tags, given = sql.tables.tags.alias(), _each_of(sql, parameter)
    own = sa.select(ONE).where(
        tags.c.tag == given.c.value, tags.c.created_at == keys.c.created_at, tags.c.name == keys.c.name
    )
    has_it = own.correlate(given, keys).limit(ONE).scalar_subquery().is_not(None)
    return sa.select(ONE).select_from(given).where(has_it).limit(ONE).scalar_subquery().is_not(None)


def _each_of(sql: Statements, parameter: str) -> sa.TableValuedAlias:
    """The items of a JSON array of text, as the column `value`."""
    if sql.dialect.name == "sqlite":
        return sa.func.json_each(text(parameter)).table_valued("value")
    return sa.func.json_array_elements_text(sa.cast(text(parameter), sa.JSON)).table_valued("value")
