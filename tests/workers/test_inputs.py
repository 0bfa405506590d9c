"""A delay or a priority on an input that has to wait for its thread."""

import pytest

from ilmek import LimitError, Worker, get_thread, recover, run
from tests.support.graphs import one_node

G = one_node(lambda state: None)


def enqueue(word, on):
    return run(G, {"log": [word]}, if_busy="enqueue", **on)


@pytest.mark.parametrize("by", ["worker", "recover"])
async def test_an_input_keeps_its_delay_and_its_place(on, checkpointer, clock, by):
    worker = Worker(G, checkpointer)

    async def begun():
        for _ in range(4):
            await worker.advance("t")
        return (await get_thread(G, **on)).state.log

    await enqueue("now", on).submit()
    await enqueue("later", on).submit(delay=3600)
    await enqueue("behind", on).submit()
    await enqueue("latest", on).submit(delay=7200)
    if by == "recover":
        await recover(G, **on)
    assert await begun() == ["now"]
    assert await checkpointer.due(G.name, version=1) == []
    clock.advance(3601)
    assert await begun() == ["now", "later", "behind"]
    clock.advance(3600)
    assert await begun() == ["now", "later", "behind", "latest"]
    assert (await checkpointer.describe("t")).status == "done"


@pytest.mark.parametrize("backend", ["memory"])
async def test_a_thread_holds_only_so_many_delays(on):
    await enqueue("now", on).submit()
    for _ in range(100):
        await enqueue("later", on).submit(delay=3600)
    with pytest.raises(LimitError, match="100 inputs that wait with a delay"):
        await enqueue("later", on).submit(delay=3600)
