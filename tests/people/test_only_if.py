"""`only_if`: a test of the thread that no other write can come after."""

import asyncio

import pytest

from ilmek import ArgumentError, ThreadStateError, recover, resume, run
from tests.support.graphs import one_node


async def ask(state, ctx):
    await ctx.interrupt("Go on?")


g = one_node(ask)


def as_owner(me, checkpointer, thread_id="t"):
    return {
        "by": me,
        "only_if": lambda info: info.started_by == me,
        "thread_id": thread_id,
        "checkpointer": checkpointer,
    }


async def test_no_call_touches_a_thread_that_fails_the_test(checkpointer):
    await run(g, request_id="1", **as_owner("owner", checkpointer))
    before, other = await checkpointer.describe("t"), as_owner("other", checkpointer)
    for call in (
        lambda: run(g, if_busy="stop", **other),
        lambda: run(g, discard="always", **other).submit(),
        lambda: run(g, request_id="1", **other),
        lambda: resume(g, True, **other),
        lambda: recover(g, **other),
    ):
        with pytest.raises(ThreadStateError, match="only_if"):
            await call()
    assert await checkpointer.describe("t") == before
    assert (await resume(g, True, **as_owner("owner", checkpointer))).status == "done"


async def test_of_those_who_create_one_id_at_once_only_one_stores_anything(checkpointer):
    calls = [run(g, if_busy="enqueue", **as_owner(f"person-{n}", checkpointer)).submit() for n in range(5)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(each, ThreadStateError) for each in outcomes) == 4
    assert not any((await checkpointer.stored_mail("t")).values())


async def test_an_async_test_would_always_pass_and_is_refused():
    for wrong in (ask, True):
        with pytest.raises(ArgumentError, match="only_if"):
            await run(g, only_if=wrong)
