"""Stored events: a row for each batch, and for each thread the cursor up to which they have been dropped."""

import asyncio
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ilmek.storage.extensions import Attachment
from ilmek.storage.streams.port import EventBatch, EventPage, EventRow, StoredEvents
from ilmek_sql.client import Client
from ilmek_sql.queries.changes import Rows, by_shape, insertion
from ilmek_sql.queries.statements import ONE, Expression, Statements, Values, number, text

_BATCH_COLUMNS = [f"new_{name}" for name in ("place", "uid", *EventRow._fields)]


class SQLEvents(StoredEvents):
    def __init__(self, client: Client) -> None:
        self._client = client

    def adding(self, uid: int, rows: Sequence[EventRow]) -> Attachment:
        return insertion(self._client.sql.tables.events, [(uid, *row) for row in rows])

    async def write_batches(self, batches: Sequence[EventBatch]) -> Sequence[bool]:
        client = self._client
        if client.database.dialect == "sqlite":  # its writer commits them together
            changes = [by_shape([self.adding(uid, rows)]) for uid, _, rows in batches]
            writes = [
                client.append(each.uid, each.lease, (), None, own) for each, own in zip(batches, changes, strict=True)
            ]
            return [outcome is True for outcome in await asyncio.gather(*writes, return_exceptions=True)]
        seal = client.encryption.seal
        rows = [(place, each.uid, *seal(row, each.uid)) for place, each in enumerate(batches) for row in each.rows]
        values: Values = {"uids": [str(each.uid) for each in batches], "leases": [each.lease for each in batches]}
        for name, column in zip(_BATCH_COLUMNS, zip(*rows, strict=True), strict=True):
            values[name] = [None if value is None else str(value) for value in column]
        stored = {place for (place,) in await client.read(values, _batches)}  # like an append, it may be cancelled
        return [place in stored for place in range(len(batches))]

    async def read_events(self, thread_id: str, *, after: int, limit: int) -> EventPage | None:
        return self._page_of(await self._client.read({"thread_id": thread_id, "after": after, "limit": limit}, _page))

    async def read_pages(self, wanted: Sequence[tuple[str, int]], *, limit: int) -> Sequence[EventPage | None]:
        values = [{"thread_id": thread_id, "after": after, "limit": limit} for thread_id, after in wanted]
        return [self._page_of(rows) for rows in await self._client.read_each(values, _page)]

    async def read_ends(self, *, age: int, uid: int | None, limit: int) -> Sequence[tuple[int, int]]:
        rows = await self._client.read_page({"age": age, "owner": uid, "limit": limit}, _ends, uid is not None)
        return [(owner, cursor) for owner, cursor in rows]

    async def drop_events(self, uid: int, *, through: int, limit: int) -> int:
        values = {"owner": uid, "through": through, "limit": limit}
        await self._client.write(values, _floor_raising)
        return await self._client.write(values, _removal)

    def _page_of(self, rows: Rows) -> EventPage | None:
        if not rows:
            return None
        uid, revision, floor = rows[0][:3]
        batches = sorted(EventRow._make(row[3:]) for row in rows if row[3] is not None)
        return EventPage(uid, revision, floor, self._client.encryption.open_all(batches, uid))


def _batches(sql: Statements) -> sa.ClauseElement:
    """For PostgreSQL: an append for each thread whose row is not locked. Gives their places, from 0."""
    threads, events = sql.tables.threads, sql.tables.events

    def unnested(*names: str, with_ordinality: str | None = None) -> sa.FromClause:
        arrays = sa.func.unnest(*(sa.bindparam(name, None, postgresql.ARRAY(sa.Text)) for name in names))
        return arrays.table_valued(*names, with_ordinality=with_ordinality).render_derived()

    wanted, rows = unnested("uids", "leases", with_ordinality="number"), unnested(*_BATCH_COLUMNS)
    held = sa.select(threads.c.uid).where(
        threads.c.uid == sa.cast(wanted.c.uids, sa.BigInteger), threads.c.lease == wanted.c.leases
    )
    lock = held.correlate(wanted).with_for_update(read=True, key_share=True, skip_locked=True).scalar_subquery()
    allowed = sa.select((wanted.c.number - ONE).label("place")).where(lock.is_not(None))
    gate = allowed.cte("gate").prefix_with("MATERIALIZED")
    fields = [sa.cast(rows.c[f"new_{column.name}"], column.type) for column in events.c]
    chosen = sa.select(*fields).where(sa.cast(rows.c.new_place, sa.BigInteger).in_(sa.select(gate.c.place)))
    addition = postgresql.insert(events).from_select(list(events.c), chosen).on_conflict_do_nothing()
    return sa.select(gate.c.place).add_cte(addition.cte("added"))


def _page(sql: Statements) -> sa.ClauseElement:
    threads, events, floors = sql.tables.threads, sql.tables.events, sql.tables.event_floors
    stored_floor = sa.select(floors.c.cursor).where(floors.c.uid == threads.c.uid).scalar_subquery()
    columns = threads.c.uid, threads.c.revision, sa.func.coalesce(stored_floor, sa.literal_column("0")).label("floor")
    found = sa.select(*columns).where(threads.c.thread_id == text("thread_id")).cte("found")
    uid, floor = (sa.select(column).correlate(None).scalar_subquery() for column in (found.c.uid, found.c.floor))
    later = sa.select(*(events.c[name] for name in EventRow._fields))
    later = later.where(events.c.uid == uid, events.c.cursor > _greater(sql, number("after"), floor))
    page = later.order_by(events.c.cursor).limit(number("limit")).subquery()
    return sa.select(found, page).select_from(found.outerjoin(page, sa.true()))


def _ends(sql: Statements, in_one_thread: bool) -> sa.ClauseElement:
    events = sql.tables.events
    old = sa.select(events.c.uid, events.c.cursor).where(events.c.ended_at <= sql.now - number("age"))
    if in_one_thread:
        return old.where(events.c.uid == number("owner")).order_by(events.c.cursor).limit(number("limit"))
    return old.order_by(events.c.ended_at).limit(number("limit"))


def _floor_raising(sql: Statements) -> sa.ClauseElement:
    """It goes through the thread's row, so that a thread which is being deleted leaves no floor behind."""
    threads, floors = sql.tables.threads, sql.tables.event_floors
    owner = sa.select(threads.c.uid, number("through")).where(threads.c.uid == number("owner"))
    insert = sqlite.insert(floors) if sql.dialect.name == "sqlite" else postgresql.insert(floors)
    return insert.from_select(
        ["uid", "cursor"], owner.with_for_update(read=True, key_share=True)
    ).on_conflict_do_update(
        index_elements=["uid"], set_={"cursor": _greater(sql, floors.c.cursor, insert.excluded.cursor)}
    )


def _removal(sql: Statements) -> sa.ClauseElement:
    events, other = sql.tables.events, sql.tables.events.alias()
    old = sa.select(other.c.cursor).where(other.c.uid == number("owner"), other.c.cursor <= number("through"))
    last = sa.select(sa.func.max(old.order_by(other.c.cursor).limit(number("limit")).subquery().c.cursor))
    return events.delete().where(events.c.uid == number("owner"), events.c.cursor <= last.scalar_subquery())


def _greater(sql: Statements, one: Expression, other: Expression) -> Expression:
    return (sa.func.max if sql.dialect.name == "sqlite" else sa.func.greatest)(one, other)
