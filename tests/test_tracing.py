"""OpenTelemetry spans, read from the SDK's in-memory exporter."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import requires

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from opentelemetry.util._once import Once

from ilmek import START, InMemoryCheckpointer, ResumeError, Retry, Send, Worker, graph, recover, resume, run
from ilmek_sql import SQLCheckpointer, transaction
from tests.support.graphs import Effects, Log, one_node, side_by_side
from tests.support.processes import ROOT


class Spans(InMemorySpanExporter):
    def all(self):
        return sorted(self.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.all() if span.name == name]

    def values(self, name, attribute):
        return [span.attributes.get(attribute) for span in self.named(name)]

    def paths(self):
        """Each span's name after those of its ancestors."""
        by_id = {span.context.span_id: span for span in self.all()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.all()))

    def errors(self):
        failed = [span for span in self.all() if span.status.status_code is StatusCode.ERROR]
        return [(span.name, span.attributes["error.type"]) for span in failed]


@pytest.fixture
def no_provider(monkeypatch):
    """OpenTelemetry lets a process set its provider once, and has no public way to take that back."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())


@pytest.fixture
def spans(no_provider, caplog):
    exporter, provider = Spans(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    yield exporter
    # The SDK only logs a bad attribute, or a context that was left in the wrong task.
    assert [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")] == []


@pytest.fixture
def thread():
    return {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}


def own_span(name):
    return trace.get_tracer("application").start_as_current_span(name)


def traced(name):
    with own_span(name):
        return name


async def checkout(state, ctx):
    await ctx.step("order", traced, "create order")
    await ctx.interrupt()
    await ctx.step("charge", traced, "charge card")


async def test_a_run_its_nodes_and_their_steps_are_spans(spans, checkpointer):
    async def a(state, ctx):
        await ctx.step("charge", lambda: 1)
        await ctx.step("charge", lambda: 2)

    g = graph("shop", Log).node("a", a).node("b", lambda state: None).edge(START, "a").edge("a", "b").compile()
    result = await run(g, thread_id="t", checkpointer=checkpointer)

    node = {"ilmek.attempt": 1, "ilmek.replayed": False, "ilmek.paused": False}
    assert [(span.name, dict(span.attributes)) for span in spans.all()] == [
        (
            "run shop",
            {"ilmek.graph": "shop", "ilmek.thread_id": "t", "ilmek.run_id": result.run_id, "ilmek.status": "done"},
        ),
        ("node a", {"ilmek.node": "a", "ilmek.task": "a", "ilmek.superstep": 0} | node),
        ("step charge", {"ilmek.key": "charge#0", "ilmek.replayed": False}),
        ("step charge", {"ilmek.key": "charge#1", "ilmek.replayed": False}),
        ("node b", {"ilmek.node": "b", "ilmek.task": "b", "ilmek.superstep": 1} | node),
    ]
    assert spans.paths() == [
        "run shop",
        "run shop > node a",
        *["run shop > node a > step charge"] * 2,
        "run shop > node b",
    ]
    assert {span.instrumentation_scope.name for span in spans.all()} == {"ilmek"}


async def test_the_applications_spans_nest_around_a_run_and_inside_nodes_and_steps(spans):
    async def overlapping(name):
        with own_span(name):
            await all_inside.wait()

    async def a(state, ctx):
        await asyncio.gather(ctx.step("one", overlapping, "own 1"), ctx.step("two", overlapping, "own 2"))
        await ctx.step("sync", traced, "own sync")
        traced("own in node")

    async def b(state, ctx):
        await ctx.step("three", overlapping, "own 3")

    all_inside = asyncio.Barrier(3)
    with own_span("request"):
        await run(side_by_side(a=a, b=b, c=lambda state: {"log": traced("own in sync node")}))
        traced("own after")

    assert [path for path in spans.paths() if "own" in path] == [
        "request > own after",
        "request > run g > node a > own in node",
        "request > run g > node a > step one > own 1",
        "request > run g > node a > step sync > own sync",
        "request > run g > node a > step two > own 2",
        "request > run g > node b > step three > own 3",
        "request > run g > node c > own in sync node",
    ]


async def test_a_transaction_is_a_step(spans, database_url):
    async def book(session):
        traced("own")

    async def a(state, ctx):
        await transaction(ctx, "book", book)

    async with SQLCheckpointer(database_url) as checkpointer:
        await run(one_node(a), checkpointer=checkpointer)
    assert spans.paths()[-1] == "run g > node a > step book > own"


async def test_a_subgraphs_nodes_fall_under_the_node_that_calls_it(spans, thread):
    child = graph("child", Log).node("inner", checkout).edge(START, "inner").compile()

    async def a(state, ctx):
        await ctx.call("sub", child)

    g = one_node(a)
    await run(g, **thread)
    assert spans.paths()[-1] == "run g > node a > node inner > step order > create order"
    await resume(g, True, **thread)
    for name in ("node a", "node inner"):
        assert spans.values(name, "ilmek.paused") == [True, False]
        assert spans.values(name, "ilmek.replayed") == [False, True]
    assert spans.errors() == []


async def test_each_send_has_its_own_span(spans):
    def work(item: int):
        return None

    await run(graph("g", Log).node("work", work).router(START, lambda s: [Send("work", 1), Send("work", 2)]).compile())
    assert sorted(spans.values("node work", "ilmek.task")) == ["work#0", "work#1"]


async def test_a_replay_is_marked_and_new_work_is_not(spans, checkpointer):
    g, thread = one_node(checkout), {"thread_id": "t", "checkpointer": checkpointer}
    await run(g, **thread)
    await resume(g, True, **thread)
    assert spans.values("node a", "ilmek.replayed") == [False, True]
    assert spans.values("step order", "ilmek.replayed") == [False, True]
    assert spans.values("step charge", "ilmek.replayed") == [False]
    assert len(spans.named("create order")) == 1

    spans.clear()
    await run(g, **thread)
    assert spans.values("node a", "ilmek.replayed") == spans.values("step order", "ilmek.replayed") == [False]


async def test_a_loops_next_visit_is_no_replay(spans, thread):
    async def a(state, ctx):
        return {"n": await ctx.step("add", lambda: state.n + 1)}

    await run(graph("g", Log).node("a", a).edge(START, "a").edge("a", "a", lambda s: s.n < 3).compile(), **thread)
    assert spans.values("node a", "ilmek.replayed") == spans.values("step add", "ilmek.replayed") == [False] * 3


async def test_each_attempt_of_a_retry_is_a_span(spans):
    effects = Effects()

    async def a(state, ctx):
        await ctx.step("once", effects.do, "once")
        effects.append("attempt")
        if effects.count("attempt") == 1:
            raise ConnectionError

    await run(one_node(a, retry=Retry(delay=0)))
    assert spans.values("node a", "ilmek.attempt") == [1, 2]
    assert spans.values("node a", "ilmek.replayed") == spans.values("step once", "ilmek.replayed") == [False, True]
    assert spans.errors() == [("node a", "ConnectionError")]


async def in_a_task_group(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(ctx.interrupt(key="one"))
        group.create_task(ctx.interrupt(key="two"))


async def in_the_applications_span(ctx):
    with own_span("own"):
        await ctx.interrupt()


@pytest.mark.parametrize(
    ("wait", "status"),
    [
        (lambda ctx: ctx.interrupt(), "interrupted"),
        (lambda ctx: ctx.sleep("nap", 3600), "sleeping"),
        (in_a_task_group, "interrupted"),
        (in_the_applications_span, "interrupted"),
    ],
    ids=["a pause", "a sleep", "a task group", "an own span"],
)
async def test_a_pause_is_not_an_error(spans, thread, wait, status):
    async def a(state, ctx):
        await wait(ctx)

    await run(one_node(a), **thread)
    assert {(span.status.status_code, len(span.events)) for span in spans.all()} == {(StatusCode.UNSET, 0)}
    assert spans.values("node a", "ilmek.paused") == [True]
    assert spans.values("run g", "ilmek.status") == [status]


async def test_a_failure_marks_its_step_its_node_and_the_run(spans, thread):
    async def a(state, ctx):
        await ctx.step("divide", lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        await run(side_by_side(a=a, b=lambda state: None), **thread)
    assert spans.errors() == [(name, "ZeroDivisionError") for name in ("run g", "node a", "step divide")]


async def test_a_failure_that_the_node_catches_marks_only_its_step(spans, thread):
    async def a(state, ctx):
        with suppress(ZeroDivisionError):
            await ctx.step("divide", lambda: 1 / 0)
        await ctx.interrupt()

    g = one_node(a)
    await run(g, **thread)
    await resume(g, True, **thread)
    assert spans.errors() == [("step divide", "ZeroDivisionError")] * 2
    assert spans.values("step divide", "ilmek.replayed") == [False, True]


async def test_a_refused_call_is_a_failed_run_with_no_nodes(spans, thread):
    with pytest.raises(ResumeError):
        await resume(one_node(checkout), True, **thread)
    assert (spans.paths(), spans.errors()) == (["run g"], [("run g", "ResumeError")])


async def test_a_cancelled_run_ends_its_spans_without_an_error(spans, thread):
    inside = asyncio.Event()

    async def hang():
        inside.set()
        await asyncio.Future()

    async def a(state, ctx):
        await ctx.step("hang", hang)

    task = asyncio.create_task(run(one_node(a), **thread))
    await inside.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert spans.paths() == ["run g", "run g > node a", "run g > node a > step hang"]
    assert spans.errors() == []


async def test_no_state_or_other_value_is_recorded(spans, thread):
    def decline(card):
        raise ValueError(f"declined {card}")

    async def a(state, ctx):
        ctx.emit("private event")
        await ctx.step("look up", lambda argument: "private result", "private argument")
        return {"log": [await ctx.interrupt("private payload"), "private update"]}

    async def b(state, ctx):
        await ctx.step("charge", decline, state.log)

    g = graph("g", Log).node("a", a).node("b", b).edge(START, "a").edge("a", "b").compile()
    await run(g, {"log": ["private input"]}, deps="private deps", **thread)
    with pytest.raises(ValueError, match="private"):
        await resume(g, "private answer", **thread)

    exported = "".join(span.to_json() for span in spans.all())
    assert "step charge" in exported
    assert "private" not in exported


async def test_streamed_submitted_and_a_workers_runs_are_traced(spans, thread):
    g = one_node(checkout)
    with own_span("request"):
        async with run(g, **thread).stream() as events:
            async for _ in events:
                assert trace.get_current_span().name == "request"
        await resume(g, True, **thread).submit()
    await Worker(g, thread["checkpointer"]).advance("t")
    assert spans.values("run g", "ilmek.status") == ["interrupted", "queued", "done"]
    assert spans.values("run g", "ilmek.thread_id") == ["t"] * 3
    assert {"request > run g > node a > step order", "run g > node a > step charge"} <= set(spans.paths())


async def test_a_provider_set_after_a_first_run_is_used_by_the_next(no_provider, thread, request):
    g = one_node(checkout)
    await run(g, **thread)
    spans = request.getfixturevalue("spans")
    await recover(g, **thread)
    assert spans.paths() == ["run g"]


@pytest.mark.parametrize("provider", [None, trace.NoOpTracerProvider()], ids=["unset", "no-op"])
async def test_with_no_provider_nodes_and_steps_make_no_call_into_opentelemetry(no_provider, provider):
    if provider:
        trace.set_tracer_provider(provider)
    calls = []

    async def a(state, ctx):
        await ctx.step("effect", Effects().do, "effect")

    def watch(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("opentelemetry"):
            calls.append(frame.f_code.co_name)

    g, profiler = side_by_side(a=a, b=a), sys.getprofile()
    sys.setprofile(watch)
    try:
        await run(g)
    finally:
        sys.setprofile(profiler)
    assert calls == ["get_tracer_provider", "get_meter_provider"]


def test_an_application_that_does_not_import_opentelemetry_never_loads_it():
    code = """
import asyncio, sys
import ilmek, ilmek_sql
from tests.support.graphs import one_node

async def a(state, ctx):
    return {"n": await ctx.step("one", lambda: 1)}

assert asyncio.run(ilmek.run(one_node(a))).state.n == 1
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_opentelemetry_is_only_an_extra():
    [requirement] = [each for each in requires("ilmek") if "opentelemetry" in each and "dev" not in each]
    assert requirement.startswith("opentelemetry-api")
    assert "otel" in requirement.partition("extra ==")[2]
