"""`rekey`, and the command line with keys."""

import asyncio
import base64
import itertools
import signal

import pytest

from ilmek import ArgumentError, run
from ilmek.storage.deltas import as_snapshot
from ilmek_sql import SQLCheckpointer
from ilmek_sql.encryption.cipher import Cipher
from tests.cli.conftest import Command
from tests.encryption.clinic import NEW, OLD, OTHER, SECRET, SHEETS, finish, leave_unfinished, secret
from tests.encryption.test_storage import COLUMNS, dump, read_all
from tests.support.databases import connect, query
from tests.support.graphs import until
from tests.support.processes import talking_to

NEW_PREFIX = Cipher([NEW]).prefix


def count(url, *, is_new):
    condition = f"{'=' if is_new else '!='} '{NEW_PREFIX}'"
    return sum(
        query(url, f"SELECT count(*) FROM {table} WHERE {column} != '' AND substr({column}, 1, 17) {condition}")[0][0]
        for table, column in COLUMNS
    )


def command_with(url, *keys):
    command = Command(url)
    command.env["ILMEK_KEYS"] = ",".join(base64.b64encode(key).decode() for key in keys) or None
    return command


@pytest.mark.parametrize("before", [None, [OLD]], ids=["plain", "old key"])
async def test_it_moves_every_value_and_changes_nothing_else(database_url, before):
    async with SQLCheckpointer(database_url, keys=before) as store:
        await leave_unfinished(store)
        await run(SHEETS, {"lines": [secret("long") * 10_000]}, thread_id="long", checkpointer=store)
        rows = {info.thread_id: await store.raw_rows(info.thread_id) for info in await store.threads()}
    values, passed = count(database_url, is_new=False), set()
    async with SQLCheckpointer(database_url, keys=[NEW, OLD]) as store:
        report = await store.rekey(on_progress=lambda column, rows: passed.add(tuple(column.split("."))))
        assert (report.moved, report.is_complete, passed) == (values, True, set(COLUMNS))
        assert (count(database_url, is_new=True), (await store.rekey()).moved) == (values, 0)
    query(database_url, "VACUUM")
    assert SECRET.encode() not in dump(database_url)
    async with SQLCheckpointer(database_url, keys=[NEW]) as store:
        assert {thread_id: await store.raw_rows(thread_id) for thread_id in rows} == rows
        await finish(store)


async def test_it_needs_a_key(having):
    with pytest.raises(ArgumentError, match="keys="):
        await having().rekey()


async def test_a_value_that_changes_after_it_was_read_is_not_put_back(having, monkeypatch):
    await leave_unfinished(having(OLD))
    store, live = having(NEW, OLD), having(NEW, OLD)
    for _ in range(3):
        await run(SHEETS, {"lines": ["long" * 50]}, thread_id="pruned", checkpointer=having(OLD))
    read, changes = store._client.read_page, {"ilmek_signals": finish, "ilmek_checkpoints": lambda store: store.prune()}

    async def read_then_change(values, build, table, *shape):
        rows = await read(values, build, table, *shape)
        if change := changes.pop(table, None):
            await change(live)
        return rows

    monkeypatch.setattr(store._client, "read_page", read_then_change)
    assert (await store.rekey()).is_complete
    assert not changes
    await read_all(having(NEW))
    signals = (await live.raw_rows("receiving"))["ilmek_signals"]
    assert [each["value"] for each in signals if each["state"] == "taken"] == [None]


async def test_a_value_is_not_bound_to_a_row_that_has_changed_since_it_was_read(having, monkeypatch):
    """A prune with no keys makes a snapshot of a row, and its plain `tasks` stay the very same text."""
    plain, store = having(), having(NEW)
    for _ in range(3):
        await run(SHEETS, {"lines": ["long" * 50]}, thread_id="t", checkpointer=plain)
    before, uid = await plain.stored_state("t"), (await plain.read_thread("t")).thread.uid
    rows = await plain.read_checkpoints(uid, before=None, limit=1)
    assert rows[-1].tasks
    assert not rows[-1].is_snapshot
    read, snapshots = store._client.read_page, [(uid, rows[-1].seq, as_snapshot(rows), rows[-1].tasks)]

    async def read_then_snapshot(values, build, table, column, *shape):
        rows = await read(values, build, table, column, *shape)
        if column == "tasks" and snapshots:
            await plain.write_snapshot(*snapshots.pop())
        return rows

    monkeypatch.setattr(store._client, "read_page", read_then_snapshot)
    assert (await store.rekey()).is_complete
    assert (snapshots, await store.stored_state("t")) == ([], before)


@pytest.mark.parametrize("backend", ["postgres"])
async def test_the_entries_that_a_rekey_hides_from_one_prune_go_with_the_next(having, storage_url):
    store, waiting = having(NEW), "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    await run(SHEETS, thread_id="t", checkpointer=store)
    with connect(storage_url) as connection, connection.transaction():
        assert connection.execute("UPDATE ilmek_journal SET value = value").rowcount
        pruning = asyncio.create_task(store.prune("t"))
        await until(lambda: connection.execute(waiting).fetchall())
    await pruning
    await store.prune("t")
    assert query(storage_url, "SELECT * FROM ilmek_journal") == []


@pytest.mark.parametrize("backend", ["postgres"])
async def test_a_locked_row_is_left_and_reported(having, storage_url):
    await leave_unfinished(having(OLD))
    with connect(storage_url) as connection, connection.transaction():
        connection.execute("SELECT FROM ilmek_pauses FOR UPDATE")
        report = await having(NEW, OLD).rekey()
    assert (report.left, report.is_complete, count(storage_url, is_new=False)) == (1, False, 1)


async def test_a_process_that_still_writes_with_the_old_key_is_noticed(having, monkeypatch):
    store, behind = having(NEW, OLD), having(OLD)
    read = store._client.read_page

    async def write_then_read(*arguments):
        await behind.deliver("t", "result", 1)
        return await read(*arguments)

    monkeypatch.setattr(store._client, "read_page", write_then_read)
    assert not (await store.rekey()).is_complete


def test_the_command_says_what_stands_in_the_way(storage_url):
    asyncio.run(leave_unfinished(SQLCheckpointer(storage_url, keys=[OLD])))
    asyncio.run(SQLCheckpointer(storage_url, keys=[OTHER]).deliver("t", "result", 1))
    query(storage_url, "UPDATE ilmek_pauses SET node = 'other'")
    command = command_with(storage_url, NEW, OLD)
    refusal = command("db", "rekey", code=1)
    assert "may be dropped" not in refusal.stdout
    assert (
        f"keep the old keys: the key whose id is {Cipher([OTHER]).key_ids[0]} is needed for 1 value" in refusal.stderr
    )
    assert "1 damaged value" in refusal.stderr
    assert count(storage_url, is_new=False) == 2


def test_the_command_names_a_bad_variable(sqlite_url):
    command = command_with(sqlite_url)
    assert "set ILMEK_KEYS" in command.error("db", "rekey")
    assert "ILMEK_KEYS is empty" in command.error("threads", ILMEK_KEYS="")
    # As "$NEW,$OLD" reads if NEW failed to load. Success would tell the team to drop the only key in use.
    assert "key 1 in keys or ILMEK_KEYS is empty" in command.error("db", "rekey", ILMEK_KEYS=f",{OLD.hex()}")
    line = command.error("threads", ILMEK_KEYS=f"{NEW.hex()},hunter2")
    assert "key 2 in keys or ILMEK_KEYS has 7 characters" in line
    assert "hunter2" not in line


def test_show_and_export_open_what_their_keys_can(storage_url):
    asyncio.run(leave_unfinished(SQLCheckpointer(storage_url, keys=[NEW])))
    plain, keyed = command_with(storage_url), command_with(storage_url, OTHER, NEW)
    for thread_id, values in {
        "failed": ["error"],
        "asking": ["input", "step", "payload", "waiting"],
        "receiving": ["signal", "unsound", "validator"],
        "refusing": ["refused", "reducer"],
    }.items():
        shown, exported = keyed("show", thread_id, "--json").stdout, keyed.json("export", thread_id)
        assert all(secret(value) in shown and secret(value) in str(exported["rows"]) for value in values)
        assert "$ilmek1$" not in str(exported)
    assert "ILMEK_KEYS" in plain.error("show", "asking")
    exported = plain.json("export", "asking")
    assert SECRET not in str(exported)
    assert "ILMEK_KEYS" in exported["unreadable"]["state"]
    assert exported["rows"]["ilmek_pauses"][0]["document"].startswith(NEW_PREFIX)


@pytest.mark.long
async def test_it_survives_kills_beside_live_runs(database_url):
    url, turns = database_url, dict.fromkeys(map(str, range(40)), 0)

    async def take_turn(thread_id, store):
        await run(SHEETS, {"lines": [secret(turns[thread_id])]}, thread_id=thread_id, checkpointer=store)
        turns[thread_id] += 1

    async def keep_running(store, thread_ids):
        for thread_id in itertools.takewhile(lambda _: not is_over, itertools.cycle(thread_ids)):
            await take_turn(thread_id, store)
            if turns[thread_id] % 3 == 0:
                await store.prune(thread_id, keep=2)

    for keys in (None, [OLD]):
        async with SQLCheckpointer(url, keys=keys) as store:
            await asyncio.gather(*(take_turn(thread_id, store) for thread_id in turns))
    # So many plain entries that no rekey can finish before its kill.
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 30000)"
    query(url, f"{numbers} INSERT INTO ilmek_journal SELECT 7, 1, n, 'fill', 'k#' || n, 'step', n, 0 FROM numbers")

    def moved():
        return query(url, "SELECT count(*) FROM ilmek_journal WHERE uid = 7 AND substr(value, 1, 1) = '$'")[0][0]

    command, is_over = command_with(url, NEW, OLD), False
    async with SQLCheckpointer(url, keys=[NEW, OLD]) as store, asyncio.TaskGroup() as live:
        for lane in range(2):
            live.create_task(keep_running(store, list(turns)[lane:20:2]))
        for _ in range(3):
            before = moved()
            async with talking_to(command.process("db", "rekey")) as process:
                await until(lambda before=before: moved() > before, 60)
                process.kill()
                assert await process.wait() == -signal.SIGKILL
        assert moved() < 30_000
        async with talking_to(command.process("db", "rekey")) as process:
            assert "the other keys may be dropped" in await process.rest()
            assert await process.wait() == 0
        is_over = True
    assert (count(url, is_new=False), min(turns[str(number)] for number in range(20)) > 2) == (0, True)
    async with SQLCheckpointer(url, keys=[NEW]) as store:
        await read_all(store)
        assert [entry.value for entry in await store.read_entries(7)] == list(map(str, range(1, 30_001)))
        for thread_id, taken in turns.items():
            assert (await store.stored_state(thread_id))["lines"][::2] == list(map(secret, range(taken)))
