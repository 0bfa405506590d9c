"""The tests of `StoredEvents`."""

from collections.abc import Sequence

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.extensions import Attachments
from ilmek.storage.rows import Transition
from ilmek.storage.streams.port import EventBatch, EventPage, EventRow, StoredEvents
from ilmek.testing.samples import AWKWARD, FAR_FUTURE, a_thread, create, next_of, offered


async def _add(backend: Checkpointer, rows: Sequence[EventRow], uid: int = 1, lease: str = "held") -> bool:
    adding = offered(backend, StoredEvents).adding(uid, rows)
    return await offered(backend, Attachments).write_append(uid, lease, (), None, [adding])


async def _page(backend: Checkpointer, thread_id: str = "t1", after: int = 0, limit: int = 100) -> EventPage:
    page = await offered(backend, StoredEvents).read_events(thread_id, after=after, limit=limit)
    assert page is not None
    return page._replace(rows=list(page.rows))


def _batches(*cursors: int, ended_at: int | None = None) -> list[EventRow]:
    return [EventRow(cursor, ended_at, f"{cursor} {AWKWARD}") for cursor in cursors]


class EventsSuite:
    async def test_events_are_read_in_pages_by_cursor(self, checkpointer: Checkpointer) -> None:
        assert await offered(checkpointer, StoredEvents).read_events("t1", after=0, limit=1) is None
        await create(checkpointer)
        await create(checkpointer, a_thread(2))
        assert await _page(checkpointer) == EventPage(1, 1, 0, [])
        assert await _add(checkpointer, _batches(9, 10))
        assert await _add(checkpointer, _batches(FAR_FUTURE, ended_at=7))
        assert await _add(checkpointer, _batches(11), uid=2)
        assert (await _page(checkpointer, limit=2)).rows == _batches(9, 10)
        assert (await _page(checkpointer, after=9)).rows == _batches(10) + _batches(FAR_FUTURE, ended_at=7)
        assert (await _page(checkpointer, after=FAR_FUTURE)).rows == []

    async def test_events_are_stored_once_and_only_with_their_write(self, checkpointer: Checkpointer) -> None:
        events, writes = offered(checkpointer, StoredEvents), offered(checkpointer, Attachments)
        row = await create(checkpointer)
        assert not await _add(checkpointer, _batches(1), lease="lost")
        assert await _add(checkpointer, _batches(2))
        release = Transition(next_of(row, lease=None))
        assert await writes.write_transition(release, [events.adding(1, [EventRow(2, None, "other"), *_batches(3)])])
        assert not await writes.write_transition(release, [events.adding(1, _batches(4))])
        assert await _page(checkpointer) == EventPage(1, 2, 0, _batches(2, 3))

    async def test_many_threads_events_are_written_and_read_at_once(self, checkpointer: Checkpointer) -> None:
        events = offered(checkpointer, StoredEvents)
        for uid in (1, 2, 3):
            await create(checkpointer, a_thread(uid))
        assert await _add(checkpointer, _batches(1))
        batches = [
            EventBatch(1, "held", [EventRow(1, None, "other"), *_batches(2)]),
            EventBatch(2, "lost", _batches(3)),
            EventBatch(2, "held", _batches(4)),
            EventBatch(9, "held", _batches(5)),
        ]
        first, lost, second, unknown = await events.write_batches(batches)
        assert not lost and not unknown
        pages = await events.read_pages([("t2", 0), ("t9", 0), ("t1", 0), ("t1", 1), ("t3", 0)], limit=9)
        assert [page and list(page.rows) for page in pages] == [
            _batches(4) * second,
            None,
            _batches(1) + _batches(2) * first,
            _batches(2) * first,
            [],
        ]

    async def test_ends_of_runs_are_found_by_age(self, checkpointer: Checkpointer) -> None:
        events, now = offered(checkpointer, StoredEvents), (await checkpointer.read_thread("t1")).now
        hour = 3_600 * 10**6
        for uid in (1, 2):
            await create(checkpointer, a_thread(uid))
            rows = _batches(1) + _batches(2, ended_at=now - 2 * hour) + _batches(3, ended_at=now)
            assert await _add(checkpointer, rows, uid)
        assert sorted(await events.read_ends(age=hour, uid=None, limit=9)) == [(1, 2), (2, 2)]
        assert sorted(await events.read_ends(age=0, uid=2, limit=9)) == [(2, 2), (2, 3)]
        assert len(await events.read_ends(age=0, uid=None, limit=3)) == 3

    async def test_dropping_events_raises_the_floor_first(self, checkpointer: Checkpointer) -> None:
        events = offered(checkpointer, StoredEvents)
        for uid in (1, 2):
            await create(checkpointer, a_thread(uid))
            assert await _add(checkpointer, _batches(1, 2) + _batches(3, ended_at=1) + _batches(4), uid)
        assert await events.drop_events(1, through=3, limit=2) == 2
        assert await _page(checkpointer) == EventPage(1, 1, 3, _batches(4))
        assert list(await events.read_ends(age=0, uid=1, limit=9)) == [(1, 3)]
        assert await events.drop_events(1, through=3, limit=2) == 1
        assert await events.drop_events(1, through=1, limit=2) == 0
        assert await _page(checkpointer) == EventPage(1, 1, 3, _batches(4))
        assert len((await _page(checkpointer, "t2")).rows) == 4

    async def test_events_go_with_their_thread(self, checkpointer: Checkpointer) -> None:
        events = offered(checkpointer, StoredEvents)
        await create(checkpointer)
        assert await _add(checkpointer, _batches(1, 2, ended_at=1))
        await events.drop_events(1, through=1, limit=9)
        assert await checkpointer.drop_thread(1)
        assert await events.drop_events(1, through=2, limit=9) == 0
        await create(checkpointer)
        assert await _page(checkpointer) == EventPage(1, 1, 0, [])
