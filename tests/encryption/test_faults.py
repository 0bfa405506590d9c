"""Lost replies, crashes and Procrastinate, with keys."""

import logging

import pytest
from procrastinate.schema import SchemaManager

from ilmek import run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.procrastinate import Fleet
from tests.encryption.clinic import CASES, NEW, OTHER, SECRET, secret
from tests.encryption.test_storage import dump
from tests.faults.test_commit_points import test_a_lost_connection_at_any_write_goes_unnoticed as lose_each_reply
from tests.operating.test_fleet import app_on
from tests.support.databases import query


@pytest.mark.long
async def test_a_write_that_is_repeated_with_other_ciphertext_changes_nothing(having):
    await lose_each_reply(having(NEW), "after")


async def test_a_fleets_jobs_and_logs_hold_no_value_and_a_missing_key_makes_no_more_jobs(postgres_url, caplog):
    caplog.set_level(logging.DEBUG)
    query(postgres_url, SchemaManager.get_schema())
    async with (
        app_on(postgres_url).open_async() as app,
        SQLCheckpointer(postgres_url, keys=[NEW]) as store,
        SQLCheckpointer(postgres_url, keys=[OTHER]) as stranger,
    ):
        fleet = Fleet(app, CASES, store, sweep=60)
        for plan, checkpointer in {"fail": store, "ask": store, "locked": stranger}.items():
            given = {"plan": plan, "notes": [secret("input")]}
            await fleet.submit(run(CASES, given, thread_id=plan, checkpointer=checkpointer))
        await app.run_worker_async(wait=False, install_signal_handlers=False)  # it ends when no job is left
        found = {info.thread_id: (info.status, info.crashes) for info in await store.threads()}
    assert found == {"fail": ("error", 0), "ask": ("interrupted", 0), "locked": ("queued", 0)}
    dumped = dump(postgres_url)
    assert (b"ilmek.advance" in dumped, SECRET.encode() in dumped) == (True, False)
    assert ("encrypted with the key" in caplog.text, SECRET in caplog.text) == (True, False)
