"""Limits and schedules across real worker processes, some of which are killed."""

import asyncio
import contextlib
import os
import time
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path

import pytest

from ilmek.storage import Ticks
from ilmek.storage.listings import to_datetime
from tests.support.graphs import until
from tests.support.processes import child
from tests.workers.processes import ALL, EACH, PERIOD, RATE, SCHEDULES, TENANTS, note, work
from tests.workers.support import submit

pytestmark = [pytest.mark.long, pytest.mark.parametrize("engine", ["sqlite", "postgres", "fleet"])]

BACKLOG, SMALL, THREADS_EACH = 5_000, 50, 2
# The rate makes the whole backlog take over a minute, so by default the test ends once this many of it have run.
DRAINED = BACKLOG if os.environ.get("ILMEK_TEST_DRAIN") else 200


@pytest.fixture
def start(engine, working, storage_url, tmp_path, request):
    jobs_url = request.getfixturevalue("jobs_url") if engine == "fleet" else None

    async def start(stack, number, *arguments):
        log = tmp_path / "log"
        log.touch()
        workers = [
            await stack.enter_async_context(child(work, storage_url, jobs_url, log, *arguments)) for _ in range(number)
        ]
        for worker in workers:
            await worker.expect("ready")
        return workers

    return start


def lines_of(path):
    return [line.split() for line in path.read_text().split("\n")[:-1]]


def audit(lines):
    """Gives the most that ran at once, by tenant and in all, and the times of each tenant's claims."""
    inside, most, claims = {}, Counter(), defaultdict(list)
    for event, pid, *rest in lines:
        if event == "in":
            inside[pid, rest[0]] = rest[1]
            claims[rest[1]].append(float(rest[2]))
            most |= Counter(inside.values()) + Counter(all=len(inside))
        elif event == "out":
            inside.pop((pid, rest[0]), None)
        else:
            inside = {key: tenant for key, tenant in inside.items() if key[0] != pid}
    return most, claims


@pytest.mark.timeout(900)
async def test_no_limit_is_passed_and_small_tenants_finish_first_although_a_worker_is_killed(
    checkpointer, start, tmp_path
):
    log, small = tmp_path / "log", {f"small{n}-{m}": f"small{n}" for n in range(SMALL) for m in range(THREADS_EACH)}
    big = [f"big-{n}" for n in range(BACKLOG)]
    await asyncio.gather(*(submit(TENANTS, checkpointer, *big[n::20], labels={"tenant": "big"}) for n in range(20)))
    for thread_id, tenant in small.items():
        await submit(TENANTS, checkpointer, thread_id, labels={"tenant": tenant})

    async def has_done_enough():
        await asyncio.sleep(0.2)
        ended = {line[2] for line in lines_of(log) if line[0] == "out"}
        return ended >= {"big-0", *small} and len(ended) >= len(small) + DRAINED

    async with contextlib.AsyncExitStack() as stack:
        workers = await start(stack, 4, 5)
        marker = Path(f"{log}.killed")
        [[pid]] = await until(lambda: marker.exists() and lines_of(marker), timeout=120)
        [victim] = [worker for worker in workers if worker.pid == int(pid)]
        victim.kill()
        await victim.wait()
        note(log, "killed", pid)
        await until(has_done_enough, timeout=800)
    most, claims = audit(lines := lines_of(log))
    assert most.pop("all") <= ALL and 1 < max(most.values()) <= EACH
    times = sorted(claims["big"])
    assert min(later - earlier for earlier, later in zip(times, times[RATE:], strict=False)) > PERIOD - 1e-5
    # Those that the killed worker held had to wait out their lease.
    delayed = {line[2] for line in lines if line[:2] == ["in", pid]}
    first_runs = list(dict.fromkeys(line[2] for line in lines if line[0] == "in" and line[2] not in delayed))
    passed = [place for place, name in enumerate(first_runs) if name in small]
    assert passed[int(len(passed) * 0.9)] < 2 * len(small) and passed[-1] < BACKLOG / 5
    assert [line[2] for line in lines if line[0] == "out"].index("big-0") < BACKLOG / 2  # not behind its backlog
    assert len({line[1] for line in lines}) == 4


async def test_a_schedule_has_one_thread_for_each_tick_through_daylight_saving_and_a_restart(
    checkpointer, clock, start, tmp_path
):
    ahead, real, expected = tmp_path / "ahead", time.time() * 1e9 - time.monotonic() * 1e9, []

    async def move_to(moment):
        clock.advance(
            datetime.fromisoformat(f"2040-{moment}Z") - to_datetime((await checkpointer.read_thread("any")).now)
        )
        (tmp_path / "new").write_text(str(round(time.time_ns() - real - time.monotonic() * 1e9)))
        (tmp_path / "new").rename(ahead)

    def ticked():
        return sorted("-".join(thread_id.split("-")[:2]) for [thread_id] in lines_of(tmp_path / "log"))

    async def have_run(**ticks):
        expected.extend(f"{name}-2040{tick}00Z" for name, tick in ticks.items())

        async def is_calm():
            return len(ticked()) >= len(expected) and all(
                info.status == "done" for info in await checkpointer.threads()
            )

        await until(is_calm, timeout=60)
        await checkpointer.expire(0)

    async def are_known():
        return len((await checkpointer.extension(Ticks).read_ticks([each._name for each in SCHEDULES]))[1]) == 2

    await move_to("03-25T00:00")  # at 01:00 UTC, the clocks in Berlin skip from two to three
    async with contextlib.AsyncExitStack() as stack:
        await start(stack, 3, 30, ahead)
        await until(are_known, timeout=60)
        for moment, ticks in [
            ("03-25T00:31", {"hourly": "0325T0030"}),
            ("03-25T01:01", {"nightly": "0325T0100"}),
            ("03-25T01:31", {"hourly": "0325T0130"}),
        ]:
            await move_to(moment)
            await have_run(**ticks)
    await move_to("10-28T00:00")  # at 01:00 UTC, they go back from three to two
    async with contextlib.AsyncExitStack() as stack:
        first, *_ = await start(stack, 3, 30, ahead)
        await have_run(nightly="1027T0030", hourly="1027T2330")
        first.kill()
        for moment, ticks in [
            ("10-28T00:31", {"nightly": "1028T0030", "hourly": "1028T0030"}),
            ("10-28T01:31", {"hourly": "1028T0130"}),
            ("10-28T02:31", {"hourly": "1028T0230"}),
            ("10-29T01:31", {"nightly": "1029T0130", "hourly": "1029T0130"}),
        ]:
            await move_to(moment)
            await have_run(**ticks)
        await asyncio.sleep(0.5)
    assert ticked() == sorted(expected)
