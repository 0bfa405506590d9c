"""What each released format stored opens whole, and its threads finish."""

import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa

from ilmek import LimitError, get_thread, history, recover, resume, resume_keyed, run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.schema import REVISIONS
from tests.formats.threads import ORDERS, PARCELS, PAYOUTS, POST, REPORTS, TALKS, TRIPS, YEARLY, World
from tests.operating.support import reaches, serving, status
from tests.people.payments import FOUR_EYES, ONE, TWO
from tests.streams.support import assert_ordered, take
from tests.support.processes import ROOT
from tests.workers.support import after_some_polls


def restore(url, revision, tables):
    command = [sys.executable, "-m", "alembic", "upgrade", revision]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"ILMEK_DATABASE_URL": url}, check=True, capture_output=True)
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        for name, rows in tables.items():
            connection.execute(sa.Table(name, sa.MetaData(), autoload_with=connection).insert(), rows)


@pytest.mark.parametrize("revision", REVISIONS)
async def test_stored_threads_finish_and_repeat_nothing(revision, database_url):
    stored = json.loads(Path(__file__).with_name(f"{revision}.json").read_text())
    restore(database_url, revision, stored["tables"])
    world = World(is_up=True)
    async with SQLCheckpointer(database_url) as checkpointer:
        options = {"checkpointer": checkpointer, "deps": world}

        snapshots = await history(ORDERS, thread_id="done", checkpointer=checkpointer)
        assert [len(snapshot.state.log) for snapshot in snapshots] == [4, 3, 2, 1]
        assert snapshots[0].state.log == ["hi", "çay\0"] * 2
        assert snapshots[0].state.prices == {1: Decimal("1.50"), 3: Decimal("1.50")}

        [pause] = await checkpointer.pending(graph="orders")
        assert (pause.id, pause.token) == ("item#2:contract/a#0/sign:interrupt#0", stored["token"])
        assert await checkpointer.find_pause(pause.token) == pause
        signed = await resume_keyed(ORDERS, {pause.token: "signed"}, thread_id="paused", **options)
        assert signed.state.log == ["pick 0", "declined 3", "draft+signed", "çay\0"]

        assert len(await checkpointer.due("orders")) == 2
        assert (await recover(ORDERS, thread_id="sleeping", **options)).state.log == ["woke"]
        repeated = await run(ORDERS, request_id="request-1", **options)
        assert repeated.status == "queued"
        assert (await recover(ORDERS, thread_id=repeated.thread_id, **options)).status == "done"

        assert (await recover(ORDERS, thread_id="failed", **options)).state.log == ["paid"]
    assert (world.effects, world.keys) == ([], [stored["idempotency_key"]])


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_a_stored_saga_keeps_its_race_and_runs_only_the_undos_that_are_left(revision, database_url):
    tables = json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"]
    kinds = {row["kind"].removesuffix("+") for row in tables["ilmek_journal"]}
    assert kinds >= {"abandoned", "woke", "heard", "withdrawn", "undoing", "retrying", "report"}
    restore(database_url, revision, tables)
    world = World(is_up=True)
    async with SQLCheckpointer(database_url) as checkpointer:
        result = await recover(PAYOUTS, thread_id="undoing", checkpointer=checkpointer, deps=world)
    assert (result.state.log, world.effects) == (["approved", "yes", "declined"], ["refund", "release"])


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_a_stored_approval_keeps_its_people_and_is_found_by_its_tags(revision, database_url):
    restore(database_url, revision, json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"])
    async with SQLCheckpointer(database_url) as checkpointer:
        [info] = await checkpointer.threads(started_by="clerk", labels={"tenant": "acme"})
        [pause] = await checkpointer.pending(actor=TWO, labels=info.labels)
        assert (pause.exclude, await checkpointer.pending(actor=ONE)) == (["clerk", ONE.id], [])
        result = await resume(FOUR_EYES, True, by=TWO, thread_id=info.thread_id, checkpointer=checkpointer)
        assert [entry.by for entry in await checkpointer.journal(info.thread_id)] == ["clerk", *result.state.log]
        assert await checkpointer.find_pause(pause.token) == pause


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_stored_events_are_read_and_their_stream_goes_on(revision, database_url):
    restore(database_url, revision, json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"])
    async with SQLCheckpointer(database_url) as checkpointer, checkpointer.subscribe("published") as live:
        on = {"thread_id": "published", "checkpointer": checkpointer}
        old, thread = await take(live), await get_thread(TALKS, **on)
        await recover(TALKS, **on)
        new = await take(live)
        with pytest.raises(LimitError):
            await checkpointer.subscribe("published", after=1).__aenter__()
    assert_ordered(old + new)
    assert old[-1].cursor <= thread.cursor < new[0].cursor
    assert [(event.text, event.replayed) for event in old + new if event.type == "token"] == [
        *(("çay\0", False), ("çay\0", True))
    ]
    assert old[-2].pending[0].payload == "More?"


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_a_stored_stop_is_wound_down_with_its_text(revision, database_url):
    tables = json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"]
    assert {row["kind"] for row in tables["ilmek_journal"]} >= {"stop", "stopped", "finishing"}
    restore(database_url, revision, tables)
    world = World(is_up=True)
    async with SQLCheckpointer(database_url) as checkpointer:
        result = await recover(TRIPS, thread_id="stopped", checkpointer=checkpointer, deps=world)
    assert (result.status, result.state.log, world.effects) == ("cancelled", ["Booking y"], ["refund"])


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_a_stored_queue_keeps_its_priorities_its_rates_and_its_schedule(revision, database_url):
    tables = json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"]
    restore(database_url, revision, tables)
    async with SQLCheckpointer(database_url) as checkpointer, serving(REPORTS, checkpointer):
        await reaches(checkpointer, "done", "urgent")
        await after_some_polls()
        assert [await status(checkpointer, name) for name in ("over", "plain")] == ["queued", "queued"]
    assert [row["schedule"] for row in tables["ilmek_schedules"]] == [YEARLY._name]


@pytest.mark.parametrize("revision", REVISIONS[1:])
async def test_stored_signals_inputs_and_children_are_each_used_once(revision, database_url):
    tables = json.loads(Path(__file__).with_name(f"{revision}.json").read_text())["tables"]
    kinds = {row["kind"].removesuffix("+") for row in tables["ilmek_journal"]}
    assert kinds >= {"receiving", "signal", "drained", "joining", "joined"}
    restore(database_url, revision, tables)
    async with SQLCheckpointer(database_url) as checkpointer:
        assert not await checkpointer.deliver("mail", "scan", "again", request_id="scanned")
        [large] = await checkpointer.due("parcels")
        await recover(PARCELS, thread_id=large.thread_id, checkpointer=checkpointer)
        assert len(await checkpointer.due("post")) == 1
        result = await recover(POST, thread_id="mail", checkpointer=checkpointer)
        assert result.state.log == ["scanned", "çay\0", "small", "çay\0", "large", "çay\0", "paid", "thanks", "replied"]
        await run(POST, {"plan": "post"}, thread_id="early", checkpointer=checkpointer)
        assert (await checkpointer.journal("early"))[0].value == "scanned"
