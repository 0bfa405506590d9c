"""`deps_for` gives each run its own deps."""

import asyncio
import contextlib

import pytest

from ilmek import ArgumentError, InMemoryCheckpointer, Worker
from tests.operating.support import count, reaches, serving, state_of, status
from tests.support.graphs import one_node, until
from tests.workers.support import submit
from tests.workers.test_turns import only_workers

LOGS_DEPS = one_node(lambda state, ctx: {"log": [ctx.deps.upper()]})


def plainly(info):
    return info.labels["tenant"]


async def awaited(info):
    return plainly(info)


@pytest.mark.parametrize("deps_for", [plainly, awaited])
async def test_each_run_gets_the_deps_of_its_thread(checkpointer, working, deps_for):
    for tenant in "ab":
        await submit(LOGS_DEPS, checkpointer, tenant, labels={"tenant": tenant})
    async with working(LOGS_DEPS, checkpointer, deps_for=deps_for):
        await reaches(checkpointer, "done", *"ab")
    assert [(await state_of(LOGS_DEPS, checkpointer, name)).log for name in "ab"] == [["A"], ["B"]]


async def test_a_context_manager_is_left_when_its_run_has_ended_and_sees_a_failure(checkpointer, working):
    ends = {}

    @contextlib.asynccontextmanager
    async def session(info):
        try:
            yield info.labels.get("tenant")
            ends[info.thread_id] = await status(checkpointer, info.thread_id)
        except AttributeError:
            ends[info.thread_id] = "rolled back"
            raise

    await submit(LOGS_DEPS, checkpointer, "good", labels={"tenant": "a"})
    await submit(LOGS_DEPS, checkpointer, "bad")
    async with working(LOGS_DEPS, checkpointer, deps_for=session):
        await until(lambda: len(ends) == 2)
    assert ends == {"good": "done", "bad": "rolled back"}


async def test_a_thread_whose_deps_fail_stays_queued_and_is_tried_later(make_checkpointer, working, caplog):
    checkpointer, tenants = make_checkpointer(lease=0.5), {"b": "b"}
    await submit(LOGS_DEPS, checkpointer, *"ab")
    async with working(LOGS_DEPS, checkpointer, concurrency=1, deps_for=lambda info: tenants[info.thread_id]):
        await reaches(checkpointer, "done", "b")
        assert "could not finish thread 'a': KeyError" in caplog.text
        tenants["a"] = "a"
        await reaches(checkpointer, "done", "a")


@only_workers
async def test_the_lease_is_renewed_while_deps_are_slow_to_come(make_checkpointer):
    checkpointer, ends = make_checkpointer(lease=0.3), set()

    async def has_renewed_twice():
        ends.add((await checkpointer.describe("t")).due_at)
        return len(ends) > 2

    async def slow(info):
        await until(has_renewed_twice)
        return "late"

    await submit(LOGS_DEPS, checkpointer, "t")
    async with serving(LOGS_DEPS, checkpointer, concurrency=1, deps_for=slow):
        await reaches(checkpointer, "done")


async def test_a_worker_that_stops_while_deps_are_awaited_leaves_the_thread_queued(checkpointer, working):
    waiting = asyncio.Event()

    async def never(info):
        waiting.set()
        await asyncio.Event().wait()

    await submit(LOGS_DEPS, checkpointer, "t")
    async with working(LOGS_DEPS, checkpointer, deps_for=never):
        await waiting.wait()
    assert await status(checkpointer) == "queued"


async def undecorated(info):
    yield


@pytest.mark.parametrize(
    ("options", "message"),
    [({"deps_for": {}}, "function"), ({"deps": 1, "deps_for": plainly}, "both"), ({"deps_for": undecorated}, "yields")],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(ArgumentError, match=message):
        Worker(one_node(count), InMemoryCheckpointer(), **options)
