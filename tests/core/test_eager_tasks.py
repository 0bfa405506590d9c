"""Under `asyncio.eager_task_factory`, a task runs, and may end, before `create_task` returns."""

import asyncio
import sys

import pytest

from ilmek import resume, run
from tests.operating.support import ask, count, on, reaches, serving
from tests.support.forking import ROOT
from tests.support.graphs import Gate, one_node


@pytest.fixture
async def eager():
    if sys.version_info < (3, 12):
        pytest.skip("eager tasks need Python 3.12")
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)


def test_no_task_of_ours_is_left_to_the_factory():
    outside = ("ilmek/web/", "ilmek/testing/", "ilmek_sql/cli/")  # these use only the public API, or their own loop
    names = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("ilmek*/**/*.py")]
    assert "ilmek/aio.py" in names
    assert [n for n in names if not n.startswith(outside) and ".create_task(" in (ROOT / n).read_text()] == []


async def test_calls_and_a_worker_finish_their_threads(eager, checkpointer):
    async def unwaiting(state):
        return {"n": 1}

    assert (await run(one_node(unwaiting))).state.n == 1
    await run(asking := one_node(ask), **on(checkpointer, "asks"))
    assert (await resume(asking, "yes", **on(checkpointer, "asks"))).state.log == ["yes"]
    await run(g := one_node(count), **on(checkpointer)).submit()
    async with serving(g, checkpointer):
        await reaches(checkpointer, "done")


async def test_calls_made_at_once_all_end(eager, checkpointer):
    g = one_node(count)
    calls = asyncio.gather(*(run(g, **on(checkpointer, str(n))) for n in range(20)))
    assert [result.status for result in await asyncio.wait_for(calls, 10)] == ["done"] * 20


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_a_run_hears_of_a_stop_from_elsewhere(eager, make_checkpointer):
    gate = Gate()

    async def node(state, ctx):
        await ctx.step("wait", gate.wait, stoppable=True)

    running = await gate.hold(run(one_node(node), **on(make_checkpointer())))
    await asyncio.sleep(0.2)
    await make_checkpointer().stop("t")
    assert (await asyncio.wait_for(running, 10)).status == "cancelled"
