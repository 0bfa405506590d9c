"""The queue's statements that both databases share.

Every walk over threads is ordered by (`due_at`, `uid`) within a lane, which only `ilmek_threads_by_lane` gives. It
leaves it to an outer query to drop those that are not due, or a planner with poor statistics would take
`ilmek_threads_due`, and read every lane.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ilmek.storage.queue.claims import IDLE_QUOTA, WAITING
from ilmek_sql.queries.statements import ONE, Expression, Statements, Values, number, text, with_time

ZERO: Expression = sa.literal_column("0")


def listed(name: str, items: Any) -> tuple[Values, int]:
    """The values for `name_0` and so on, and how many there are. Padded with nulls, so that few statements serve."""
    size = 1 << (len(items) - 1).bit_length()
    return {f"{name}_{place}": item for place, item in enumerate(items)}, size


def _names(name: str, size: int) -> list[Expression]:
    return [text(f"{name}_{place}") for place in range(size)]


def insert(sql: Statements, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """Leaves out a row whose key is taken."""
    return (sqlite.insert(table) if sql.dialect.name == "sqlite" else postgresql.insert(table)).on_conflict_do_nothing()


def next_due(sql: Statements, size: int) -> sa.ClauseElement:
    threads = sql.tables.threads
    first = sa.select(threads.c.due_at).where(threads.c.due_at.is_not(None))
    first = first.order_by(threads.c.due_at, threads.c.thread_id).limit(ONE)
    return sa.select(sql.now, *(first.where(threads.c.graph == g).scalar_subquery() for g in _names("graph", size)))


def waiting(threads: sa.FromClause, graph: Expression, version: Expression, *columns: Expression) -> sa.Select[Any]:
    """A graph's threads that stand in a lane, in order."""
    statuses: list[Expression] = [sa.literal_column(f"'{status}'") for status in WAITING]
    # As a CASE, so that the planner sees no way through an index of statuses.
    fits = sa.case((threads.c.status.in_(statuses), threads.c.version <= version), else_=sa.false())
    found = sa.select(*columns).where(
        threads.c.graph == graph, threads.c.due_at.is_not(None), threads.c.lease.is_(None)
    )
    return found.where(fits).order_by(threads.c.lane, threads.c.due_at, threads.c.uid).correlate_except(threads)


def due_count(
    sql: Statements, graph: Expression, version: Expression, lane: Expression, most: Expression
) -> Expression:
    each = sql.tables.threads.alias()
    front = waiting(each, graph, version, each.c.due_at).where(each.c.lane == lane).limit(most).subquery()
    return sa.select(sa.func.count()).where(front.c.due_at <= sql.now).scalar_subquery()


def lanes(sql: Statements) -> sa.ClauseElement:
    """Leaps from each lane to the next, with one descent of the index for each."""
    graph, version, threads = text("graph"), number("version"), sql.tables.threads
    first, later, head = (threads.alias() for _ in range(3))
    start = waiting(first, graph, version, first.c.lane).where(first.c.lane >= text("start")).limit(ONE)
    found = sa.select(start.scalar_subquery().label("name"), ONE.label("place")).cte("lanes", recursive=True)
    leap = waiting(later, graph, version, later.c.lane).where(later.c.lane > found.c.name).limit(ONE)
    goes_on = (found.c.name.is_not(None), found.c.place < number("limit"))
    found = found.union_all(sa.select(leap.scalar_subquery(), found.c.place + ONE).where(*goes_on))
    count = due_count(sql, graph, version, found.c.name, number("most"))
    front = waiting(head, graph, version, *head.c).where(head.c.lane == found.c.name).limit(ONE)
    heads: sa.FromClause
    if sql.dialect.name == "sqlite":  # it has no LATERAL
        heads, is_first = threads, threads.c.uid == front.with_only_columns(head.c.uid).scalar_subquery()
    else:  # a join that is planned while the table is small may walk all of it, however it grows
        heads, is_first = front.lateral(), sa.true()
    rows = sa.select(found.c.name, count.label("due"), heads).select_from(found.join(heads, is_first))
    return with_time(sql, rows.subquery())


def lane(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    found = waiting(threads, text("graph"), number("version"), *threads.c).where(
        threads.c.lane == text("lane"),
        threads.c.due_at >= number("after_time"),
        sa.or_(threads.c.due_at > number("after_time"), threads.c.uid > number("after_uid")),
    )
    front = found.limit(number("limit")).subquery()
    return with_time(sql, sa.select(front).where(front.c.due_at <= sql.now).subquery())


def is_held(sql: Statements, places: sa.FromClause) -> Expression:
    threads = sql.tables.threads.alias()
    lease = sa.select(threads.c.lease).where(threads.c.uid == places.c.holder).correlate(places).scalar_subquery()
    return lease.is_not_distinct_from(places.c.lease)


def is_free(sql: Statements) -> Expression:
    places = sql.tables.places
    return sa.and_(places.c.ends_at <= sql.now, sa.or_(places.c.ends_at > ZERO, ~is_held(sql, places)))


def usage(sql: Statements, size: int) -> sa.ClauseElement:
    """Places with a period end in the order of their numbers, so the first that lasts says how many do."""
    quotas, places = sql.tables.quotas, sql.tables.places
    own = places.c.quota == quotas.c.quota
    held = sa.select(sa.func.count()).where(own, places.c.ends_at == ZERO, is_held(sql, places)).scalar_subquery()
    first = sa.select(places).where(own, places.c.ends_at > sql.now).order_by(places.c.ends_at, places.c.number)
    number, end = (
        first.with_only_columns(places.c[name]).limit(ONE).scalar_subquery() for name in ("number", "ends_at")
    )
    used = held + sa.func.coalesce(quotas.c.taken - number + ONE, ZERO)
    rows = sa.select(quotas.c.quota, quotas.c.taken, used.label("used"), end.label("frees_at"))
    return with_time(sql, rows.where(quotas.c.quota.in_(_names("quota", size))).subquery())


def new_quotas(sql: Statements, size: int) -> sa.ClauseElement:
    names = sa.union_all(*(sa.select(name.label("name")) for name in _names("quota", size))).subquery()
    rows = sa.select(names.c.name, sql.now * sa.literal_column("1000"), sql.now).where(names.c.name.is_not(None))
    return insert(sql, sql.tables.quotas).from_select(list(sql.tables.quotas.c), rows.order_by(names.c.name))


def _idle_quotas(sql: Statements) -> sa.Select[Any]:
    quotas = sql.tables.quotas.alias()
    idle = sa.select(quotas.c.quota).where(quotas.c.last_end < sql.now - sa.literal_column(f"{IDLE_QUOTA}"))
    return idle.with_for_update(skip_locked=True)


def place_removal(sql: Statements) -> sa.ClauseElement:
    places = sql.tables.places
    return places.delete().where(places.c.quota.in_(_idle_quotas(sql)), is_free(sql))


def quota_removal(sql: Statements) -> sa.ClauseElement:
    quotas, places = sql.tables.quotas, sql.tables.places
    has_places = sa.exists().where(places.c.quota == quotas.c.quota)
    return quotas.delete().where(quotas.c.quota.in_(_idle_quotas(sql)), ~has_places)


def ticks(sql: Statements, size: int) -> sa.ClauseElement:
    schedules = sql.tables.schedules
    return with_time(sql, sa.select(schedules).where(schedules.c.schedule.in_(_names("schedule", size))).subquery())


def new_schedule(sql: Statements) -> sa.ClauseElement:
    return insert(sql, sql.tables.schedules).values(schedule=text("name"), tick=sql.now)


def next_tick(sql: Statements) -> sa.Update:
    schedules = sql.tables.schedules
    is_behind = (schedules.c.schedule == text("name"), schedules.c.tick < number("due"))
    return schedules.update().where(*is_behind).values(tick=number("due"))
