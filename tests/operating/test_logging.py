import logging

import pytest
from pydantic import BaseModel

from ilmek import Retry, Worker, run
from tests.operating.support import count, on
from tests.support.graphs import one_node

SECRET = "4111-1111"


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.DEBUG, "ilmek")
    return lambda: [record for record in caplog.records if record.name.partition(".")[0] == "ilmek"]


async def test_records_name_the_thread_the_run_and_the_node_and_never_quote_state(checkpointer, records):
    run_ids = []

    async def node(state, ctx):
        run_ids.append(ctx.run_id)
        await ctx.step("read", str, state.log)
        raise ValueError(f"declined {state.log}")

    g = one_node(node, retry=Retry(attempts=2, delay=0))
    await run(g, {"log": [SECRET]}, **on(checkpointer)).submit()
    await Worker(g, checkpointer).advance("t")
    assert {record.thread_id for record in records()} == {"t"}
    assert [(r.run_id, r.node) for r in records() if r.levelno == logging.INFO] == [(run_ids[0], "a")] * 2
    [warning] = [record for record in records() if record.levelno >= logging.WARNING]
    assert warning.getMessage() == "could not finish thread 't': ValueError"
    for record in records():
        assert {"thread_id", "run_id", "node"} <= vars(record).keys()
        assert SECRET not in repr(vars(record))


async def test_a_thread_that_does_not_fit_is_logged_with_its_cause_and_without_its_value(checkpointer, records):
    class Numbers(BaseModel):
        log: list[int] = []
        n: int = 0

    await run(one_node(count), {"log": [SECRET]}, **on(checkpointer)).submit()
    await Worker(one_node(count, Numbers), checkpointer).advance("t")
    [record] = records()
    assert '"log"' in record.getMessage()
    assert SECRET not in repr(vars(record))


async def test_a_thread_id_cannot_forge_a_log_line(checkpointer, records):
    class Other(BaseModel):
        required: int

    thread_id = "t\nERROR \x1b[2J"
    await run(one_node(count), **on(checkpointer, thread_id)).submit()
    await Worker(one_node(count, Other), checkpointer).advance(thread_id)
    [record] = records()
    assert record.thread_id == thread_id
    assert record.getMessage().isprintable()
