"""The test's side of `passes.py`."""

import itertools
import json
import signal
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from ilmek_sql import SQLCheckpointer
from tests.conftest import unavailable
from tests.stopping import passes
from tests.support.clock import lapse
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.processes import child


class Story(NamedTuple):
    thread_id: str
    checkpointer: SQLCheckpointer
    stopped_in: str  # "commit", or the name of what was in flight
    status_at_stop: str
    before: list  # the notes up to the stop
    after: list
    was_killed: bool


@contextmanager
def _reached(request):
    if request.param != "pgbouncer":
        yield request.getfixturevalue(f"{request.param}_url")
        return
    if find_pgbouncer() is None:
        unavailable("PgBouncer is missing: apt-get install pgbouncer")
    with pgbouncer(request.getfixturevalue("postgres_url")) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def url(request):
    with _reached(request) as url:
        yield url


async def stories(url, scenario, *arguments, kills):
    """A thread for each point of the scenario, stopped there by this process. With `kills`, its run dies soon after."""

    async def one_pass(thread_id, point, life):
        notes, stop = [], None
        process.tell(json.dumps([thread_id, point, life]))
        while (note := json.loads(await process.line()))[0] != "ended":
            if note[0] == "waiting":
                status = (await checkpointer.describe(thread_id)).status
                await checkpointer.stop(thread_id)
                stop = note[1], status, len(notes)
                process.tell(status)
            else:
                notes.append(note)
        assert note[1] in (0, -signal.SIGKILL if life else 0)
        return notes, stop, note[1] != 0

    serving = child(passes.serve, scenario.__module__, scenario.__name__, arguments, url)
    async with SQLCheckpointer(url) as checkpointer, serving as process:
        await checkpointer.threads()  # creates the tables
        assert await process.line(200) == "ready"
        for point in itertools.count(1):
            thread_id = f"{point} {kills}"
            notes, stop, was_killed = await one_pass(thread_id, point, 1 + point % 3 if kills else 0)
            if stop is None:
                return
            if was_killed:
                await lapse(checkpointer, thread_id)
                notes += (await one_pass(thread_id, -1, 0))[0]
            name, status, count = stop
            yield Story(thread_id, checkpointer, name, status, notes[:count], notes[count:], was_killed)
