"""One thread for each tick."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field

from ilmek import ArgumentError, InMemoryCheckpointer, InvalidUpdateError, Limit, Schedule, Worker
from ilmek.storage import Ticks
from ilmek.storage.listings import to_datetime, to_microseconds
from ilmek.workers.schedules import Scheduler
from tests.operating.support import count, reaches, state_of
from tests.support.graphs import one_node, until
from tests.workers.support import Desk, after_some_polls, limited
from tests.workers.test_turns import only_workers

G = one_node(count)
DAY = 86_400


async def move_to(clock, checkpointer, moment):
    now = (await checkpointer.read_thread("any")).now
    clock.advance(datetime.fromisoformat(moment) - to_datetime(now))


async def ticks_of(checkpointer):
    return [info.thread_id.split("-")[1] for info in await checkpointer.threads()]


async def is_known(checkpointer, schedule):
    return (await checkpointer.extension(Ticks).read_ticks([schedule._name]))[1]


async def test_a_schedule_begins_with_its_next_tick_and_runs_the_latest_that_it_missed(
    make_checkpointer, clock, working
):
    desk, checkpointer = Desk(is_open=True), make_checkpointer()
    g = limited(desk.node, Limit(concurrency=1, per="tenant"))
    schedules = [Schedule(g, "0 9 * * mon-FRI", tz="europe/istanbul", input={"n": 7})]
    await move_to(clock, checkpointer, "2040-01-02T06:01Z")  # a Monday, just after nine there
    async with working(g, checkpointer, schedules=schedules), working(g, make_checkpointer(), schedules=schedules):
        await until(lambda: is_known(checkpointer, schedules[0]))
        await after_some_polls()
        assert await ticks_of(checkpointer) == []
        clock.advance(DAY)
        await until(lambda: desk.began)
        await reaches(checkpointer, "done", *desk.began)
        assert (await state_of(g, checkpointer, desk.began[0])).n == 7
        assert await ticks_of(checkpointer) == ["20400103T060000Z"]
        assert await checkpointer.expire(0) == 1
    async with working(g, checkpointer, schedules=schedules):
        await after_some_polls()
    clock.advance(12 * DAY)  # to a Sunday
    async with working(g, checkpointer, schedules=schedules):
        await until(lambda: len(desk.began) > 1)
        await after_some_polls()
    assert await ticks_of(checkpointer) == ["20400113T060000Z"] and len(desk.began) == 2


async def test_ticks_go_on_while_every_slot_is_busy(checkpointer, clock, working):
    desk = Desk()
    g = limited(desk.node)
    schedule = Schedule(g, "*/10 * * * * *")
    async with working(g, checkpointer, concurrency=1, schedules=[schedule]):
        await until(lambda: is_known(checkpointer, schedule))
        clock.advance(10)
        await until(lambda: desk.inside)
        clock.advance(10)
        await until(lambda: checkpointer.threads(status="queued"))


@only_workers
async def test_a_worker_that_was_frozen_repeats_no_tick_that_has_expired(checkpointer, clock):
    schedule = Schedule(G, "@daily")
    quick, frozen = (Scheduler([schedule], checkpointer, {"g": G}) for _ in range(2))
    await quick.tick()
    clock.advance(DAY)
    start, thawed = frozen._start, asyncio.Event()

    async def start_late(*args):
        await quick.tick()
        [info] = await checkpointer.threads()
        await checkpointer.delete_thread(info.thread_id)
        await start(*args)
        thawed.set()

    frozen._start = start_late
    await frozen.tick()
    assert thawed.is_set() and await checkpointer.threads() == []


def ticks_seen(schedule, start, end, step):
    """What a worker that looks every `step` would start."""
    last = now = to_microseconds(datetime.fromisoformat(start))
    while now < to_microseconds(datetime.fromisoformat(end)):
        now += step // timedelta(microseconds=1)
        if tick := schedule._latest_tick(last, now):
            last = tick
            yield to_datetime(tick).astimezone(schedule.tz).strftime("%d %H:%M%z")


@pytest.mark.parametrize("minutes", [11, 29])
@pytest.mark.parametrize(
    ("cron", "start", "end", "ticks"),
    [
        ("30 2 * * *", "03-24T00:00", "03-26T12:00", ["24 02:30+0100", "25 03:00+0200", "26 02:30+0200"]),
        ("30 2 * * *", "10-27T00:00", "10-29T12:00", ["27 02:30+0200", "28 02:30+0200", "29 02:30+0100"]),
        ("0,30 2,3 * * *", "03-25T00:00", "03-25T12:00", ["25 03:00+0200", "25 03:30+0200"]),
        ("30 * * * *", "03-25T00:00", "03-25T02:00", ["25 01:30+0100", "25 03:30+0200"]),
        ("30 * * * *", "10-28T00:00", "10-28T02:00", ["28 02:30+0200", "28 02:30+0100"]),
        ("30 2 * * *", "10-28T01:10", "10-29T12:00", ["29 02:30+0100"]),
    ],
)
def test_daylight_saving_neither_drops_nor_doubles_a_tick(cron, start, end, ticks, minutes):
    schedule = Schedule(G, cron, tz=ZoneInfo("Europe/Berlin"))
    assert list(ticks_seen(schedule, f"2040-{start}Z", f"2040-{end}Z", timedelta(minutes=minutes))) == ticks


def test_years_of_downtime_are_not_walked_through():
    now = to_microseconds(datetime(2040, 1, 1, tzinfo=UTC))
    assert Schedule(G, "* * * * * *")._latest_tick(0, now + 1) == now


class Report(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    kinds: set[str] = set()
    days: int = 1


def test_a_schedule_is_known_by_what_it_says_and_not_by_how():
    g, kinds = one_node(lambda state: None, Report), list("abcdefgh")
    same = [
        Schedule(g, "0 0 * * *", input={"days": 2, "kinds": set(kinds)}),
        Schedule(g, " 0  0 * * * ", tz="utc", input={"kinds": frozenset(kinds), "days": 2}),
        Schedule(g, "@Daily", tz=UTC, input=Report(days=2, kinds=kinds)),
        Schedule(g, "@daily", input={"days": 2, "kinds": sorted(kinds)}),
    ]
    others = [
        Schedule(g, "@daily"),
        Schedule(g, "@hourly"),
        Schedule(g, "@daily", tz="Asia/Tokyo"),
        Schedule(one_node(count, name="other"), "@daily"),
    ]
    assert len({each._name for each in same}) == 1
    assert len({each._name for each in same + others}) == 5


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Schedule(G, "9am"), ArgumentError, "minute, hour"),
        (lambda: Schedule(G, "61 * * * *"), ArgumentError, "Bad minute"),
        (lambda: Schedule(G, "0 0 30 2 *"), ArgumentError, "day-of-month"),
        (lambda: Schedule(G, 60), ArgumentError, "cron expression"),
        (lambda: Schedule(G, "@daily", tz="Istanbul"), ArgumentError, "Europe/Istanbul"),
        (lambda: Schedule(G, "@daily", input={"n": "many"}), InvalidUpdateError, "n"),
        (lambda: Worker(G, InMemoryCheckpointer(), schedules=["@daily"]), ArgumentError, "a list such as"),
        (
            lambda: Worker(one_node(count, name="other"), InMemoryCheckpointer(), schedules=[Schedule(G, "@daily")]),
            ArgumentError,
            "worker's graphs",
        ),
    ],
)
def test_mistakes_are_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()
