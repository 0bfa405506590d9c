from ilmek import run
from ilmek.storage import Counts, ThreadRow, Transition
from tests.core.support import asks
from tests.support.graphs import one_node


async def test_the_oldest_wait_is_that_of_the_thread_which_paused_first(checkpointer, backend):
    for thread_id in "ab":
        await run(one_node(asks), thread_id=thread_id, checkpointer=checkpointer)
    [count] = await checkpointer.stats()
    assert (count.graph, count.status, count.count) == ("g", "interrupted", 2)
    assert count.waiting_since == (await checkpointer.describe("a")).updated_at
    assert (checkpointer.extension(Counts) is not None) == (backend in ("sqlite", "postgres"))


async def test_threads_are_counted_across_pages(checkpointer, monkeypatch):
    monkeypatch.setattr("ilmek.storage.upkeep.retention._BATCH", 4)
    for uid in range(9):
        row = ThreadRow(f"t{uid}", uid, "gh"[uid % 2], 1, "done", 1, None, None, None, None, 0, "", "", 10, 10)
        await checkpointer.write_transition(Transition(row))
    assert [(each.graph, each.count) for each in await checkpointer.stats()] == [("g", 5), ("h", 4)]
