"""How many threads a worker runs at once after their earlier workers died."""

import pytest

from ilmek import run
from ilmek.storage.commits import commit, next_revision
from ilmek.storage.rows import Transition
from tests.operating.support import on, reaches, serving
from tests.support.clock import lapse
from tests.support.graphs import Gate, one_node, until


@pytest.fixture
def backend():
    return "memory"


async def stall(g, checkpointer, thread_id, crashes, delay=None):
    await run(g, **on(checkpointer, thread_id)).submit(delay=delay)
    row = (await checkpointer.read_thread(thread_id)).thread
    dead = next_revision(row, status="running", lease="dead", crashes=crashes - 1, progress="1:0")
    await commit(checkpointer, Transition(dead))
    await lapse(checkpointer, thread_id)


@pytest.mark.parametrize(("crashes", "at_once"), [(1, 6), (2, 6), (3, 3), (4, 1)])
async def test_only_the_last_two_chances_of_a_thread_hold_others_back(checkpointer, crashes, at_once):
    gate, counts = Gate(), []

    async def node(state, ctx):
        counts.append(len(gate.inside) + 1)
        await gate.node(state, ctx)

    g = one_node(node)
    for thread_id in "abcdef":
        await stall(g, checkpointer, thread_id, crashes)
    async with serving(g, checkpointer, concurrency=6):
        await until(lambda: len(gate.inside) >= at_once)
        gate.opened.set()
        await reaches(checkpointer, "done", *"abcdef")
    assert max(counts) == at_once
