"""A call that draws its own thread id needs the database only for the time, which its process may know already."""

import asyncio

import pytest

from ilmek import ResumeError, resume, run
from ilmek.storage import local
from tests.support.graphs import one_node


async def nothing(state):
    return None


G = one_node(nothing)


@pytest.fixture
def reads(checkpointer, monkeypatch):
    def counted(thread_id, **options):
        seen.append(thread_id)
        return read_state(thread_id, **options)

    seen, read_state = [], checkpointer.read_state
    monkeypatch.setattr(checkpointer, "read_state", counted, raising=False)
    monkeypatch.setattr(local, "_CLOCK_KEPT", 10**9)
    return seen


async def test_only_the_first_reads_and_threads_keep_the_order_in_which_they_were_made(checkpointer, reads):
    options = [{}, {}, {"thread_id": "named"}, {}, {"request_id": "r"}, {}]
    made = [(await run(G, checkpointer=checkpointer, **each).submit()).thread_id for each in options]
    assert reads == made[::2]
    assert [each.thread_id for each in await checkpointer.threads()] == made
    with pytest.raises(ResumeError, match="no thread was named"):
        await resume(G, True, checkpointer=checkpointer)


async def test_an_old_reading_is_not_used(checkpointer, reads, monkeypatch):
    await run(G, checkpointer=checkpointer)
    monkeypatch.setattr(local, "_CLOCK_KEPT", 1000)
    await asyncio.sleep(0.005)
    await run(G, checkpointer=checkpointer)
    assert len(reads) == 2


def test_the_clock_follows_a_jump_either_way_and_not_a_slow_reply(monkeypatch):
    def reading(asked_at, now, answered_at):
        monkeypatch.setattr(local.time, "monotonic_ns", lambda: answered_at * 1000)
        clock.note(now, asked_at)
        return clock.now()

    clock = local.Clock()
    assert reading(0, 5_000, 10) == 5_000
    assert reading(100, 5_095, 900) == 5_890
    assert reading(1_000, 9_000, 1_010) == 9_000
    assert reading(2_000, 7_000, 2_010) == 7_000
