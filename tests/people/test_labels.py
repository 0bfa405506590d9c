"""Labels, who started a thread, and the listings by them."""

import pytest

from ilmek import Actor, ArgumentError, LimitError, ResumeError, StorageError, recover, resume, resume_keyed, run
from tests.support.databases import query
from tests.support.graphs import Gate, one_node, side_by_side, until
from tests.support.released_backend import ReleasedBackend, Tables

ACME, OTHER = {"tenant": "acme"}, {"tenant": "other"}


async def ask(state, ctx):
    await ctx.interrupt("ok?")
    return {"log": [f"{ctx.started_by} {ctx.labels}"]}


ASK = one_node(ask)


async def listed(read, **filters):
    return [each.thread_id for each in await read(**filters)]


async def test_labels_and_the_starter_stay_with_the_thread(on, checkpointer, make_checkpointer):
    async def call(state, ctx):
        return {"log": (await ctx.call("inner", ASK)).log}

    g = one_node(call)
    await run(g, by=Actor("clerk", ["sales"]), labels=ACME, **on)
    result = await resume(g, True, by="approver", thread_id="t", checkpointer=make_checkpointer())
    assert result.state.log == ["clerk {'tenant': 'acme'}"]
    await run(g, by="another", **on)
    info = await checkpointer.describe("t")
    assert (info.started_by, info.labels) == ("clerk", ACME)
    assert {info} == set(await checkpointer.threads(started_by="clerk", labels=ACME))
    assert await checkpointer.threads(started_by="another") == []


async def test_a_thread_that_began_with_no_name_has_no_starter(on, checkpointer):
    await run(ASK, **on)
    assert (await resume(ASK, True, by="approver", **on)).state.log == ["None {}"]
    info = await checkpointer.describe("t")
    assert (info.started_by, info.labels) == (None, {})


async def test_they_need_no_checkpointer():
    g = one_node(lambda state, ctx: {"log": [ctx.started_by, ctx.labels.pop("tenant"), ctx.labels["tenant"]]})
    assert (await run(g, by="clerk", labels=ACME)).state.log == ["clerk", "acme", "acme"]


async def test_filters_combine_and_page_in_both_directions(checkpointer):
    for n in range(8):
        labels = {"tenant": ["acme", "other"][n % 2], "şehir": ["İzmir", ""][n // 4]}
        await run(ASK, thread_id=f"t{n}", checkpointer=checkpointer, labels=labels, by=f"clerk-{n % 3}")
    await resume(ASK, True, thread_id="t2", checkpointer=checkpointer)
    threads, pending = checkpointer.threads, checkpointer.pending
    assert await listed(threads, labels=ACME) == ["t0", "t2", "t4", "t6"]
    assert await listed(threads, labels=ACME, status="interrupted", started_by="clerk-0") == ["t0", "t6"]
    assert await listed(threads, labels={**OTHER, "şehir": ""}, graph="g", newest_first=True) == ["t7", "t5"]
    assert await listed(threads, labels={"acme": "tenant"}) == []
    assert await listed(pending, labels={"şehir": "İzmir"}, node="a") == ["t0", "t1", "t3"]
    assert await listed(pending, labels=ACME, thread_id="t4") == ["t4"]
    assert await listed(pending, labels=OTHER, thread_id="t4") == []
    for read in (threads, pending):
        first = await read(newest_first=True, limit=3)
        assert await listed(read, newest_first=True, limit=2, after=first[-1]) == ["t4", "t3"]


async def test_a_later_call_adds_labels_and_only_run_changes_one(on, checkpointer):
    g = side_by_side(a=ask, b=ask)
    first, second = (await run(g, labels={**ACME, "kind": "refund"}, **on)).pending
    with pytest.raises(ResumeError):
        await resume_keyed(g, {"unknown": True}, labels={"lost": "yes"}, **on)
    with pytest.raises(ArgumentError, match='label "tenant", which only run may change'):
        await resume_keyed(g, {first.token: True}, labels=OTHER, **on)
    await resume_keyed(g, {first.token: True}, labels={**ACME, "urgent": "yes"}, **on)
    labels = {"tenant": "acme", "kind": "refund", "urgent": "yes"}
    assert [info.labels for info in await checkpointer.threads(labels=labels)] == [labels]
    assert await checkpointer.pending(labels=labels) == [second]
    result = await run(g, labels=OTHER, discard="always", **on)
    assert await checkpointer.pending(labels=labels | OTHER) == result.pending
    assert await checkpointer.pending(labels=ACME) == await checkpointer.threads(labels=ACME) == []


async def test_labels_given_beside_a_live_run_outlast_it(on, checkpointer):
    gate = Gate()

    async def eager(state, ctx):
        await ctx.interrupt(eager=True)
        await ctx.interrupt(key="next")

    g = side_by_side(a=eager, b=gate.node)
    holder = await gate.hold(run(g, **on))
    await until(checkpointer.pending)
    await resume(g, True, labels=OTHER, **on)
    gate.opened.set()
    result = await holder
    assert await checkpointer.pending(labels=OTHER) == result.pending != []


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_no_tag_outlives_its_pause_or_thread(on, checkpointer, storage_url):
    def names():
        return sorted(name for (name,) in query(storage_url, "SELECT DISTINCT name FROM ilmek_tags"))

    await run(ASK, labels=ACME, **on)
    [pause] = (await run(ASK, discard="always", **on)).pending
    assert names() == [pause.token, "t"]
    await resume(ASK, True, **on)
    assert names() == ["t"]
    await run(ASK, **on)
    await checkpointer.cancel("t")
    assert names() == ["t"]
    assert await checkpointer.expire(0) == 1
    assert names() == []


async def test_the_longest_labels_fit(checkpointer):
    def text(seed):
        return "".join(chr(0x20000 + (seed * 7919 + n * n) % 40_000) for n in range(255))

    labels = {text(n): text(n + 20) for n in range(20)}
    await run(ASK, thread_id=text(40), checkpointer=checkpointer, labels=labels, by=text(41))
    assert await listed(checkpointer.pending, labels=labels) == [text(40)]
    with pytest.raises(LimitError, match="20 labels, not 21"):
        await resume(ASK, True, thread_id=text(40), checkpointer=checkpointer, labels=ACME)
    assert await listed(checkpointer.threads, started_by=text(41), status="interrupted") == [text(40)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"labels": ["tenant"]}, ArgumentError, "labels must be a dict"),
        ({"labels": {"tenant": 7}}, ArgumentError, 'the label "tenant" must be a str, not int'),
        ({"labels": {"": "a"}}, LimitError, "name is empty"),
        ({"labels": {"a": "\0"}}, LimitError, "NUL"),
        ({"labels": {str(n): "" for n in range(21)}}, LimitError, "20 labels"),
        ({"by": 7}, ArgumentError, "by must be a str or an Actor, not int"),
        ({"by": ""}, LimitError, "by is empty"),
    ],
)
async def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        await run(ASK, **options)


async def test_a_backend_with_only_the_port_refuses_by_name():
    store = ReleasedBackend(Tables())
    on = {"thread_id": "t", "checkpointer": store}
    for options in ({"labels": ACME}, {"by": "clerk"}):
        with pytest.raises(StorageError, match=r"ilmek\.storage\.DetailedRows"):
            await run(ASK, **options, **on)
    assert await store.threads() == []
    await run(ASK, **on).submit()
    await recover(ASK, by="operator", **on)
    assert [(entry.kind, entry.by) for entry in await store.journal("t")] == [("recover", "operator")]
    for read in (store.threads(labels=ACME), store.pending(actor="clerk"), store.pending(newest_first=True)):
        with pytest.raises(StorageError, match=r"ilmek\.storage\.Tags"):
            await read


async def test_an_input_that_waits_does_not_move_the_work_before_it_to_another_tenant(on, checkpointer):
    g = one_node(lambda state: None)
    await run(g, labels={"tenant": "acme"}, **on).submit()
    with pytest.raises(ArgumentError, match="once the earlier work is over"):
        await run(g, labels={"tenant": "other"}, if_busy="enqueue", **on).submit()
    await run(g, labels={"tenant": "acme", "plan": "gold"}, if_busy="enqueue", **on).submit()
    assert (await checkpointer.describe("t")).labels == {"tenant": "acme", "plan": "gold"}
