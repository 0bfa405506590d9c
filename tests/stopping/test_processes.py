"""Stops, cancels and answers that come from another process."""

import asyncio
import json
from collections import Counter

import pytest

from ilmek import LeaseLostError, get_thread, resume_keyed, run
from ilmek.runtime.thread import listener
from ilmek.runtime.thread.leases import lease
from ilmek_sql import SQLCheckpointer
from tests.stopping import orders
from tests.stopping.driving import stories, url
from tests.stopping.orders import UNDOS
from tests.support.graphs import one_node, until
from tests.support.processes import child

__all__ = ["url"]


def names(notes, kind):
    return [note[1] for note in notes if note[0] == kind]


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("kills", [False, True], ids=["", "killed"])
@pytest.mark.parametrize("shape", ["saga", "subgraph"])
async def test_a_stop_at_each_point_lets_payments_finish_and_undoes_them_once(url, shape, kills):
    seen = Counter()
    async for story in stories(url, orders.scenario, shape, kills=kills):
        notes, where = story.before + story.after, story[2:]
        thread = await get_thread(orders.GRAPHS[shape], thread_id=story.thread_id, checkpointer=story.checkpointer)
        began, finished = names(notes, "began"), names(notes, "finished")
        assert thread.status == ("done" if story.status_at_stop == "done" else "cancelled"), where
        # A kill comes right after a commit, when no step is in flight but the one that saw the stop.
        assert list(dict.fromkeys(began)) == finished or (story.was_killed and set(began) == set(finished)), where
        assert all(count == 1 for name, count in Counter(began).items() if name != story.stopped_in), where
        assert len({tuple(note) for note in notes if note[0] == "began"}) == len(set(began)), where
        forward = [name for name in UNDOS if name in finished]
        undos = [name for name in finished if name in UNDOS.values()]
        assert undos == ([] if "ship" in finished else [UNDOS[name] for name in reversed(forward)]), where
        assert not undos or "apologise" in finished, where
        assert ("close" in finished) == ("cut short" in thread.state.log and "open" in finished), where
        assert ("apologise" in thread.state.log) == ("apologise" in finished and shape == "saga"), where
        # A run that has just been claimed, or has just paused and been answered, has yet to look.
        if story.stopped_in != "commit":
            assert not {*names(story.after, "began")} & ({*UNDOS, "thank"} - {story.stopped_in}), where
        assert await story.checkpointer.pending() == []
        seen.update([story.stopped_in, len(undos), *["killed"] * story.was_killed])
    assert seen.keys() >= {"commit", *UNDOS, "thank", 0, 1, 2}
    assert seen["commit"] >= 8 and (seen["killed"] >= 8 or not kills)


async def test_a_run_that_ends_before_it_is_watched_still_finds_the_stop(url, monkeypatch):
    monkeypatch.setattr(lease, "_WATCH_FROM", 600)

    async def node(state, ctx):
        await ctx.step("stop", other.stop, "t")
        return {"log": ["kept"]}

    async with SQLCheckpointer(url, lease=3600) as checkpointer, SQLCheckpointer(url) as other:
        result = await run(one_node(node), thread_id="t", checkpointer=checkpointer)
    assert (result.status, result.state.log) == ("cancelled", ["kept"])


async def listen(state, ctx):
    print("listening")
    step = ctx.step("talk", asyncio.Event().wait, stoppable=True)
    return {"log": list(await ctx.first({"talk": step, "answer": ctx.interrupt("Enough?")}))}


LISTENING = one_node(listen)


async def run_that_never_polls(url):
    """Neither its renewals nor its own look for answers can tell it anything in time."""
    lease._LONGEST_RENEWAL_GAP = listener._LONGEST_GAP = 600
    rest = listener.Listener._rest

    async def rest_long(self):
        await rest(self)
        self._gap = 600

    listener.Listener._rest = rest_long
    async with SQLCheckpointer(url, lease=3600) as checkpointer:
        try:
            result = await run(LISTENING, thread_id="t", checkpointer=checkpointer)
            print(json.dumps([result.status, *result.state.log]))
        except LeaseLostError as error:
            print(json.dumps([str(error).partition(";")[0]]))


@pytest.mark.parametrize(
    ("act", "expected"),
    [("stop", ["cancelled"]), ("cancel", ['thread "t" was cancelled']), ("answer", ["done", "answer", "yes"])],
)
async def test_a_quiet_run_hears_from_another_process(url, act, expected):
    async with SQLCheckpointer(url) as checkpointer, child(run_that_never_polls, url) as process:
        await process.expect("listening")
        [pause] = await until(checkpointer.pending)
        await asyncio.sleep(0.2)  # past the first look, which would find it without a hint
        if act == "answer":
            await resume_keyed(LISTENING, {pause.token: "yes"}, thread_id="t", checkpointer=checkpointer)
        else:
            await getattr(checkpointer, act)("t")
        assert json.loads(await process.line()) == expected
