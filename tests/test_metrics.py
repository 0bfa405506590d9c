"""OpenTelemetry metrics, read from the SDK's in-memory reader."""

import asyncio
import gc
import sys
import weakref
from functools import partial

import pytest
from opentelemetry import metrics
from opentelemetry.metrics import _internal
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.util._once import Once

from ilmek import InMemoryCheckpointer, LeaseLostError, ResumeError, Retry, Worker, recover, resume, run
from ilmek.metrics import gauges
from ilmek_sql import SQLCheckpointer
from tests.support.clock import lapse
from tests.support.databases import connect, query
from tests.support.graphs import Gate, one_node, until
from tests.support.released_backend import ReleasedBackend, Tables

GAUGES = ["ilmek.queue.depth", "ilmek.queue.age", "ilmek.pauses.open", "ilmek.pauses.age"]


class Reader(InMemoryMetricReader):
    def points(self):
        """By name, and then by the values of their attributes."""
        data = self.get_metrics_data()
        found = [each for scope in data.resource_metrics[0].scope_metrics for each in scope.metrics] if data else []
        return {
            metric.name: {tuple(point.attributes.values()): point for point in metric.data.data_points}
            for metric in found
        }

    def values(self, name):
        return {key: point.value for key, point in self.points().get(name, {}).items()}

    def backlog(self):
        points = self.points()
        return [points[name]["g",].value for name in GAUGES if name in points]


@pytest.fixture
def no_provider(monkeypatch):
    """OpenTelemetry lets a process set its provider once, and has no public way to take that back."""
    monkeypatch.setattr(_internal, "_METER_PROVIDER", None)
    monkeypatch.setattr(_internal, "_METER_PROVIDER_SET_ONCE", Once())
    monkeypatch.setattr(_internal, "_PROXY_METER_PROVIDER", _internal._ProxyMeterProvider())


@pytest.fixture
def reader(no_provider, caplog):
    metrics.set_meter_provider(MeterProvider([reader := Reader()], shutdown_on_exit=False))
    yield reader
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


async def ask(state, ctx):
    await ctx.interrupt(timeout=state.n or None)


ASK = one_node(ask)


async def test_runs_and_the_attempts_of_steps_are_counted_and_timed(reader, on):
    failures = [ConnectionError("a secret"), ConnectionError("a secret")]

    async def charge(delay) -> None:
        await asyncio.sleep(delay)
        if failures:
            raise failures.pop()

    async def pay(state, ctx):
        await ctx.step("charge order 7", partial(charge, 0.02), retry=Retry(2, delay=0))
        await ctx.interrupt()

    async def call(state, ctx):
        await ctx.call("child", child)

    g, child = one_node(call), one_node(pay, name="child")
    with pytest.raises(ConnectionError):
        await run(g, **on)
    await recover(g, **on)
    await resume(g, 1, **on).submit()
    with pytest.raises(ResumeError):
        await resume(g, 1, **on)
    await recover(g, **on)
    runs = {("g", "error", "ConnectionError"): 1, ("g", "interrupted"): 1, ("g", "done"): 1}
    steps = {("g", "a", "charge", "ConnectionError"): 2, ("g", "a", "charge"): 1}
    assert (reader.values("ilmek.runs"), reader.values("ilmek.steps")) == (runs, steps)
    run_times, step_times = map(reader.points().get, ("ilmek.run.duration", "ilmek.step.duration"))
    assert {key: point.count for key, point in (run_times | step_times).items()} == runs | steps
    assert 0.019 < step_times["g", "a", "charge"].sum < run_times["g", "interrupted"].sum
    assert 0.025 in step_times["g", "a", "charge"].explicit_bounds


async def test_a_takeover_and_the_run_that_it_ended_are_counted(reader, on, checkpointer):
    gate = Gate()
    held = await gate.hold(run(one_node(gate.node), **on))
    await lapse(checkpointer, "t")
    await recover(one_node(lambda state: None), **on)
    gate.opened.set()
    with pytest.raises(LeaseLostError):
        await held
    assert reader.values("ilmek.takeovers") == {("g",): 1}
    assert reader.values("ilmek.runs") == {("g", "done"): 1, ("g", "lost", "LeaseLostError"): 1}


async def test_the_gauges_follow_the_database_and_count_it_once(reader, make_checkpointer, clock):
    first, second = make_checkpointer(), make_checkpointer()
    await run(ASK, {"n": 1_000}, thread_id="expires", checkpointer=first)
    clock.advance(100)
    await run(ASK, thread_id="open", checkpointer=first)
    await run(ASK, thread_id="queued", checkpointer=second).submit()
    clock.advance(500)
    assert reader.backlog() == [1, pytest.approx(500, abs=90), 2, pytest.approx(600, abs=90)]
    clock.advance(500)
    assert reader.backlog() == [2, pytest.approx(1_000, abs=90), 1, pytest.approx(1_000, abs=90)]
    for thread_id in ("expires", "open", "queued"):
        await first.cancel(thread_id)
    assert reader.backlog() == [0, 0, 0, 0]
    await first.aclose()
    await second.aclose()
    assert reader.backlog() == []


async def test_an_idle_worker_reports_its_backlog_and_a_busy_one_its_runs(reader, checkpointer):
    serving = asyncio.create_task(Worker(ASK, checkpointer).serve())
    try:
        await until(lambda: reader.backlog() == [0, 0, 0, 0])
        await run(ASK, checkpointer=checkpointer).submit()
        await until(lambda: reader.values("ilmek.runs") == {("g", "interrupted"): 1})
        assert reader.backlog()[::2] == [0, 1]
    finally:
        serving.cancel()
        await asyncio.wait([serving])


async def test_a_stuck_database_gives_no_gauge_and_no_connection_is_left(reader, postgres_url, monkeypatch, caplog):
    def connections():
        return query(postgres_url, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")[0][0]

    async with SQLCheckpointer(postgres_url) as checkpointer:
        await run(ASK, checkpointer=checkpointer)
        with monkeypatch.context() as patch, connect(postgres_url) as blocker, blocker.transaction():
            patch.setattr(gauges, "_PATIENCE", 0.5)
            blocker.execute("LOCK TABLE ilmek_pauses")
            assert reader.backlog() == []
        await until(lambda: "could not read the queue" in caplog.text)
        assert reader.backlog()[::2] == [0, 1]
    await until(lambda: connections() == 1)


async def test_a_checkpointer_is_not_kept_alive_and_a_foreign_one_is_never_read(reader):
    await run(ASK, checkpointer=(dropped := InMemoryCheckpointer()))
    await run(ASK, checkpointer=(foreign := ReleasedBackend(Tables())))
    dropped = weakref.ref(dropped)
    await until(lambda: gc.collect() is None or dropped() is None)
    assert (reader.backlog(), len(await foreign.pending())) == ([], 1)


async def test_with_no_provider_a_call_costs_the_same_whatever_its_steps(no_provider):
    async def calls_for(steps):
        async def node(state, ctx):
            for _ in range(steps):
                await ctx.step("step", asyncio.sleep, 0)

        files = []
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        try:
            await run(one_node(node), checkpointer=InMemoryCheckpointer())
        finally:
            sys.setprofile(None)
        return sum("/metrics/" in file for file in files)

    assert 0 < await calls_for(1) == await calls_for(50) <= 3
