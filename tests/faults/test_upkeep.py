"""Faults at the writes that are made outside a run, and a lost reply while another call changes the thread."""

import itertools

import pytest

from ilmek import StorageError, get_thread, history, resume, resume_keyed, run, update_state
from ilmek.storage.port import TransientStorageError
from tests.faults.tap import Tap
from tests.support.graphs import Effects, one_node, side_by_side

both_sides = pytest.mark.parametrize("side", ["before", "after"])


def failing(backend, side, point=1, *, fatal=False, meanwhile=None):
    writes = itertools.count(1)

    async def hook(at, method):
        if at == side and next(writes) == point:
            if meanwhile:
                await meanwhile()
            if fatal:
                tap.die()
            raise TransientStorageError("connection lost")

    tap = Tap(backend, hook)
    return tap


async def ask(state, ctx):
    if ctx.deps is not None:
        await ctx.step("draft", ctx.deps.do, "draft")
    return {"log": [await ctx.interrupt()]}


@both_sides
async def test_an_update_whose_connection_is_lost_folds_once(checkpointer, side):
    g = one_node(lambda _: None)
    await run(g, thread_id="t", checkpointer=checkpointer)
    await update_state(g, {"log": ["edit"]}, thread_id="t", checkpointer=failing(checkpointer, side))
    assert (await get_thread(g, thread_id="t", checkpointer=checkpointer)).state.log == ["edit"]


@both_sides
async def test_an_answer_whose_connection_is_lost_is_kept_beside_one_given_meanwhile(checkpointer, side):
    g = side_by_side(a=ask, b=ask)
    first, second = (await run(g, thread_id="t", checkpointer=checkpointer)).pending

    async def answer_the_other():
        await resume_keyed(g, {second.token: "B"}, thread_id="t", checkpointer=checkpointer)

    tap = failing(checkpointer, side, meanwhile=answer_the_other)
    await resume_keyed(g, {first.token: "A"}, thread_id="t", checkpointer=tap)
    thread = await get_thread(g, thread_id="t", checkpointer=checkpointer)
    assert (thread.status, thread.state.log) == ("done", ["A", "B"])


async def test_a_cancel_whose_reply_is_lost_spares_the_run_that_followed_it(checkpointer):
    g = one_node(ask)

    async def start():
        await run(g, thread_id="t", checkpointer=checkpointer)

    await start()
    await failing(checkpointer, "after", meanwhile=start).cancel("t")
    assert (await checkpointer.describe("t")).status == "interrupted"


@both_sides
async def test_a_fork_whose_connection_is_lost_branches_once(checkpointer, side):
    g, effects = one_node(ask), Effects()
    options = {"thread_id": "t", "deps": effects}
    paused = await run(g, checkpointer=checkpointer, **options)
    await resume(g, "yes", checkpointer=checkpointer, **options)
    tap = failing(checkpointer, side)
    forked = await resume(g, "no", checkpoint_id=paused.checkpoint_id, checkpointer=tap, **options)
    snapshots = await history(g, thread_id="t", checkpointer=checkpointer)
    assert [snapshot.parent_id for snapshot in snapshots].count(paused.checkpoint_id) == 2
    assert (forked.state.log, effects) == (["no"], ["draft"])


@both_sides
@pytest.mark.parametrize("point", [1, 2, 3], ids=["snapshot", "checkpoints", "journals"])
async def test_a_prune_that_dies_leaves_a_waiting_thread_whole(checkpointer, side, point):
    g, effects = one_node(ask), Effects()
    options = {"thread_id": "t", "checkpointer": checkpointer, "deps": effects}
    await run(g, **options)
    await resume(g, "first", **options)
    await run(g, **options)
    with pytest.raises(StorageError):
        await failing(checkpointer, side, point, fatal=True).prune("t")
    assert (await history(g, thread_id="t", checkpointer=checkpointer))[0].state.log == ["first"]
    await checkpointer.prune("t")
    assert len(await checkpointer.journal("t")) == 1
    assert (await resume(g, "second", **options)).state.log == ["first", "second"]
    assert effects == ["draft", "draft"]
