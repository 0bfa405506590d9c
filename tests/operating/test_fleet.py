"""Real Procrastinate workers on real PostgreSQL."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from procrastinate import App, PsycopgConnector
from procrastinate.schema import SchemaManager

from ilmek import ArgumentError, InMemoryCheckpointer, InvalidUpdateError, resume, resume_keyed, run
from ilmek_sql.procrastinate import Fleet
from tests.operating.crowd import outlive_poison, refund_everyone
from tests.operating.poison import POISON
from tests.operating.refunds import REFUND
from tests.operating.support import (
    FAR,
    SOON,
    ask,
    ask_within,
    at_version,
    count,
    in_background,
    nap,
    on,
    reaches,
    state_of,
    status,
)
from tests.support.databases import query, shared_database
from tests.support.graphs import Gate, one_node, until
from tests.support.processes import python


def app_on(url):
    return App(connector=PsycopgConnector(conninfo=url, min_size=1, max_size=4))


@pytest.fixture(scope="module")
def fleet_database(postgres_server):
    url = postgres_server.create_database()
    query(url, SchemaManager.get_schema())
    with shared_database(url) as database:
        yield database
    postgres_server.drop_database(url)


@pytest.fixture
def postgres_url(fleet_database):
    """Emptied, with our tables and Procrastinate's."""
    fleet_database.empty("procrastinate_periodic_defers", "procrastinate_jobs", "procrastinate_workers")
    return fleet_database.url


@pytest.fixture
async def app(postgres_url):
    async with app_on(postgres_url).open_async() as app:
        yield app


@pytest.fixture
async def checkpointer(fleet_database, postgres_url):
    yield fleet_database.lend(30.0)
    await fleet_database.take_back()


async def jobs(app, status="todo"):
    return list(await app.job_manager.list_jobs_async(task="ilmek.advance", status=status))


def without_the_sweep(app):
    """So that the sweep cannot make up for a job that should be there."""
    app.periodic_registry.periodic_tasks.clear()
    return app


async def drain(app):
    await without_the_sweep(app).run_worker_async(wait=False, install_signal_handlers=False, listen_notify=False)


def working(app, **options):
    return in_background(
        app.run_worker_async(install_signal_handlers=False, fetch_job_polling_interval=0.02, **options)
    )


async def sweep(app):
    await app.tasks["ilmek.sweep"].defer_async(timestamp=0)
    await drain(app)


def worker_process(url, max_crashes=5):
    command = "-m procrastinate --app tests.operating.fleet_app.app worker --concurrency 10"
    environment = {**os.environ, "ILMEK_DATABASE_URL": url, "MAX_CRASHES": str(max_crashes)}
    return python(*command.split(), "--fetch-job-polling-interval=0.1", env=environment)


@pytest.mark.long
async def test_three_workers_finish_300_refunds_although_one_is_killed(app, checkpointer, postgres_url, tmp_path):
    fleet = Fleet(app, REFUND, checkpointer)
    async with contextlib.AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(worker_process(postgres_url)) for _ in range(3)]
        await until(lambda: len(query(postgres_url, "SELECT id FROM procrastinate_workers")) == 3, timeout=60)
        await refund_everyone(postgres_url, checkpointer, fleet.submit, workers, tmp_path / "killed")
        survivor = next(worker for worker in workers if worker.returncode is None)
        survivor.signal(signal.SIGTERM)
        assert await survivor.wait() == 0


@pytest.mark.long
async def test_a_node_that_kills_its_process_does_not_take_the_fleet_down(app, checkpointer, postgres_url, tmp_path):
    submit, start_worker = Fleet(app, POISON, checkpointer).submit, partial(worker_process, postgres_url, 2)
    ends = await outlive_poison(checkpointer, submit, start_worker, tmp_path / "lives", ["a"])
    assert ends == {"poison": ("error", 2), "a": ("done", 2)}


@pytest.mark.parametrize("thread_id", ["t", "a\n)=(b'%s' \\", "😀" * 255], ids=["plain", "punctuation", "longest"])
async def test_wake_ups_merge_and_a_job_carries_only_the_thread_id(app, checkpointer, caplog, thread_id):
    caplog.set_level(logging.DEBUG)
    g = one_node(count)
    fleet = Fleet(app, g, checkpointer)
    for _ in range(2):
        queued = await fleet.submit(run(g, {"log": ["private"]}, request_id="1", **on(checkpointer, thread_id)))
        assert queued.status == "queued"
    [job] = await jobs(app)
    assert (job.task_kwargs, job.lock) == ({"thread_id": thread_id}, None)
    await app.tasks["ilmek.advance"].defer_async(thread_id=thread_id)
    await drain(app)
    assert len(await jobs(app, "succeeded")) == 2
    assert (await state_of(g, checkpointer, thread_id)).n == 1
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []
    assert not any("private" in repr(vars(record)) for record in caplog.records)


async def test_a_far_timer_swallows_neither_an_answer_nor_a_nearer_timer(app, checkpointer):
    async def node(state, ctx):
        await ask_within(FAR)(state, ctx)
        return await nap(SOON)(state, ctx)

    g = one_node(node)
    fleet = Fleet(app, g, checkpointer)
    await fleet.submit(run(g, **on(checkpointer)))
    await drain(app)
    [pause], [timer] = await checkpointer.pending(), await jobs(app)
    assert timer.scheduled_at == pause.deadline
    await fleet.submit(resume_keyed(g, {pause.token: "yes"}, **on(checkpointer)))
    async with working(app):
        await reaches(checkpointer, "done")
    assert await jobs(app) == [timer]


async def test_a_submit_passes_on_its_priority_and_is_not_run_before_its_delay(app, checkpointer):
    fleet = Fleet(app, g := one_node(count), checkpointer)
    await fleet.submit(run(g, **on(checkpointer)), priority=2, delay=FAR)
    await drain(app)
    info, [job] = await checkpointer.describe("t"), await jobs(app)
    assert (info.status, info.priority, job.scheduled_at) == ("queued", 2, info.due_at)


async def test_a_running_job_does_not_swallow_a_wake_up(app, checkpointer):
    gate = Gate()
    g = one_node(gate.node)
    fleet = Fleet(app, g, checkpointer)
    await fleet.submit(run(g, **on(checkpointer)))
    async with working(without_the_sweep(app)):
        await until(lambda: gate.inside)
        await checkpointer.cancel("t")
        await fleet.submit(run(g, **on(checkpointer)))
        gate.opened.set()
        await reaches(checkpointer, "done")


async def test_a_timer_job_that_comes_early_is_not_made_again(app):
    class Behind(InMemoryCheckpointer):
        async def describe(self, thread_id):
            info = await super().describe(thread_id)
            return info.model_copy(update={"due_at": info.created_at})

    g, checkpointer = one_node(nap(FAR)), Behind()
    await Fleet(app, g, checkpointer).submit(run(g, **on(checkpointer)))
    await drain(app)
    await drain(app)
    assert (len(await jobs(app, "succeeded")), await jobs(app)) == (2, [])


async def test_a_failure_to_defer_loses_nothing(app, checkpointer, postgres_url, caplog):
    g = one_node(count)
    never_opened = Fleet(app_on(postgres_url), g, checkpointer)
    assert (await never_opened.submit(run(g, **on(checkpointer)))).status == "queued"
    [record] = [record for record in caplog.records if record.name == "ilmek"]
    assert (record.thread_id, await jobs(app)) == ("t", [])
    assert "AppNotOpen" in record.getMessage()
    Fleet(app, g, checkpointer, sweep=60)
    async with working(app):  # a worker that starts runs the sweep that it has missed
        await reaches(checkpointer, "done")


async def test_the_sweep_goes_past_one_page(app, checkpointer):
    g = one_node(count)
    Fleet(app, g, checkpointer)
    await asyncio.gather(*(run(g, checkpointer=checkpointer).submit() for _ in range(101)))
    await app.tasks["ilmek.sweep"](timestamp=0)
    assert len(await jobs(app)) == 101


async def test_a_refused_call_raises_and_makes_no_job(app, checkpointer):
    g = one_node(count)
    with pytest.raises(InvalidUpdateError):
        await Fleet(app, g, checkpointer).submit(run(g, {"n": "many"}, **on(checkpointer)))
    assert await jobs(app) == []


async def test_a_thread_that_the_fleet_will_never_run_is_pointed_out(app, checkpointer, caplog):
    await Fleet(app, one_node(count), checkpointer).submit(run(one_node(count, name="other"), **on(checkpointer)))
    assert "not in this fleet" in caplog.text


async def test_a_failed_node_is_not_tried_again(app, checkpointer):
    ran = []
    g = one_node(lambda state: ran.append(1) or 1 / 0)
    await Fleet(app, g, checkpointer).submit(run(g, **on(checkpointer)))
    await drain(app)
    await sweep(app)
    assert (await status(checkpointer), ran, await jobs(app)) == ("error", [1], [])


async def test_an_old_worker_passes_a_newer_thread_on_without_spinning(app, checkpointer, postgres_url):
    Fleet(app, at_version(1, ask), checkpointer)
    async with app_on(postgres_url).open_async() as new_app:
        new = at_version(2, ask)
        fleet = Fleet(new_app, new, checkpointer)
        await run(at_version(1, ask), **on(checkpointer))
        await fleet.submit(resume(new, "yes", **on(checkpointer)))
        await drain(app)
        assert (await status(checkpointer), await jobs(app)) == ("queued", [])
        await app.tasks["ilmek.sweep"](timestamp=0)
        await drain(new_app)
    assert await status(checkpointer) == "done"


async def test_a_shutdown_hands_a_running_thread_to_the_next_worker(app, checkpointer):
    gate = Gate()
    g = one_node(gate.node)
    await Fleet(app, g, checkpointer).submit(run(g, **on(checkpointer)))
    async with working(without_the_sweep(app), shutdown_graceful_timeout=SOON):
        await until(lambda: gate.inside)
    assert await status(checkpointer) == "queued"
    gate.opened.set()
    await drain(app)
    assert await status(checkpointer) == "done"


async def test_the_sweep_closes_the_job_of_a_dead_worker_and_spares_a_live_one(app, checkpointer):
    gate = Gate()
    g = one_node(gate.node)
    fleet = Fleet(app, g, checkpointer)
    await fleet.submit(run(g, **on(checkpointer, "live")))
    async with working(without_the_sweep(app)) as worker:
        await until(lambda: gate.inside)
        worker.cancel()  # it waits for its job, and sends no more heartbeats
        await fleet.submit(run(g, **on(checkpointer)))
        await app.job_manager.fetch_job(None, await app.job_manager.register_worker())
        await app.job_manager.prune_stalled_workers(0)
        await app.tasks["ilmek.sweep"](timestamp=0)
        gate.opened.set()
        await asyncio.wait([worker])
    await drain(app)
    assert [await status(checkpointer, name) for name in ("live", "t")] == ["done", "done"]
    assert [job.task_kwargs for job in await jobs(app, "failed")] == [{"thread_id": "t"}]


async def test_two_fleets_share_an_app_on_their_own_queues(app, checkpointer):
    for queue in ("fast", "s" * 40):
        g = one_node(count, name=queue)
        await Fleet(app, g, checkpointer, queue=queue).submit(run(g, **on(checkpointer, queue)))
    async with working(app, queues=["s" * 40]):
        await reaches(checkpointer, "done", "s" * 40)
    assert await status(checkpointer, "fast") == "queued"


async def test_mistakes_are_explained():
    app, g, checkpointer = App(connector=PsycopgConnector()), one_node(count), InMemoryCheckpointer()
    with pytest.raises(ArgumentError, match=r"procrastinate\.App"):
        Fleet(g, g, checkpointer)
    for seconds in (0.5, 61, "* * * * *"):
        with pytest.raises(ArgumentError, match="sweep"):
            Fleet(app, g, checkpointer, sweep=seconds)
    with pytest.raises(ArgumentError, match="40 bytes"):
        Fleet(app, g, checkpointer, queue="ş" * 21)
    fleet = Fleet(app, g, checkpointer)
    with pytest.raises(ArgumentError, match="already has a Fleet"):
        Fleet(app, g, checkpointer)
    with pytest.raises(ArgumentError, match="not awaited"):
        await fleet.submit(await run(g))


def test_a_missing_procrastinate_names_the_extra():
    code = "import sys; sys.modules['procrastinate'] = None; import ilmek_sql; import ilmek_sql.procrastinate"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ilmek[procrastinate]" in done.stderr.splitlines()[-1]
