"""What the database holds, and what is refused."""

import asyncio
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa

from ilmek import StorageError, run
from ilmek.storage import Mailboxes, StoredEvents, WaitingInputs
from ilmek.testing import CheckpointerSuite
from ilmek_sql import SQLCheckpointer
from ilmek_sql.encryption.cipher import MARK
from ilmek_sql.encryption.columns import ENCRYPTED
from ilmek_sql.queries.tables import tables_in
from tests.encryption.clinic import NEW, OLD, SECRET, SHEETS, finish, leave_unfinished, secret, use_the_other_writes
from tests.support.databases import connect, query
from tests.support.postgres import find_binaries

# Ids, names, statuses, labels, actors, digests of those, and random marks.
READABLE = {
    "ilmek_threads": "thread_id graph status lease request_id progress stamps details lane",
    "ilmek_journal": "task key kind",
    "ilmek_pauses": "token thread_id graph node",
    "ilmek_requests": "request_id",
    "ilmek_tags": "name tag",
    "ilmek_quotas": "quota",
    "ilmek_places": "quota lease",
    "ilmek_schedules": "schedule",
    "ilmek_revisions": "revision oldest_code",
    "ilmek_mailboxes": "thread_id watched",
    "ilmek_signals": "key thread_id name request_id sender state",
    "ilmek_inputs": "request_id outcome",
}
TABLES = tables_in(None).metadata.tables
COLUMNS = [(table, column) for table, columns in ENCRYPTED.items() for column in columns]


class TestWithKeys(CheckpointerSuite):
    @pytest.fixture
    def checkpointer(self, having, storage_url):
        """A plain row would open, so only the tables can show that a kind of write does not encrypt."""
        yield having(NEW, OLD)
        for table, column in COLUMNS:
            assert all(value.startswith(MARK) for (value,), _ in rows_with(storage_url, table, column))


def test_each_column_that_is_no_number_is_either_encrypted_or_readable():
    found = [
        (table.name, column.name)
        for table in TABLES.values()
        for column in table.c
        if not isinstance(column.type, sa.Integer | sa.Boolean)
    ]
    readable = [(table, column) for table, columns in READABLE.items() for column in columns.split()]
    assert sorted(found) == sorted(readable + COLUMNS)


def dump(url):
    if url.startswith("sqlite"):
        path = Path(sa.make_url(url).database)
        # Another process reads them, since closing a file would drop this one's locks on it.
        return subprocess.check_output(["cat", *path.parent.glob(f"{path.name}*")])
    return subprocess.check_output([Path(find_binaries() or "") / "pg_dump", url])


@pytest.mark.parametrize("keys", [[NEW], None], ids=["keys", "none"])
async def test_a_dump_holds_no_value(database_url, keys):
    async with SQLCheckpointer(database_url, keys=keys) as store:
        await leave_unfinished(store)
        for table, column in COLUMNS:
            values = [value for (value,) in query(database_url, f"SELECT {column} FROM {table} WHERE {column} != ''")]
            assert values
            assert all(value.startswith(MARK) == bool(keys) for value in values)
        dumps = [dump(database_url)]
        await finish(store)
        await use_the_other_writes(store, database_url)
        on = {"checkpointer": store}  # concurrent runs share their statements
        await asyncio.gather(*(run(SHEETS, {"lines": [secret("shared")]}, **on) for _ in range(20)))
        dumps.append(dump(database_url))
    for each in dumps:
        assert (SECRET.encode() in each) == (keys is None)
        assert all(word in each for word in (b"asking", b"echo#0", b"north", b"nurse-1", b"result", b"laboratory"))


async def read_all(store):
    for info in await store.threads():
        uid = (await store.read_state(info.thread_id)).thread.uid
        await store.read_checkpoints(uid, before=None, limit=100)
        await store.journal(info.thread_id)
        await store.extension(StoredEvents).read_events(info.thread_id, after=0, limit=100)
        await store.extension(WaitingInputs).read_inputs(uid, first=1, limit=100)
        for set_aside in (False, True):
            await store.extension(Mailboxes).read_mailbox(info.thread_id, set_aside=set_aside, limit=100)
    await store.pending()


def put(url, table, column, key, value):
    """Set a column of the row with this primary key."""
    mark = "?" if url.startswith("sqlite") else "%s"
    where = " AND ".join(f"{each.name} = {mark}" for each in TABLES[table].primary_key)
    with connect(url) as connection:
        assert connection.execute(f"UPDATE {table} SET {column} = {mark} WHERE {where}", (value, *key)).rowcount == 1


def rows_with(url, table, column, *more):
    key = ", ".join(each.name for each in TABLES[table].primary_key)
    rows = query(url, f"SELECT {', '.join([column, *more])}, {key} FROM {table} WHERE {column} != '' ORDER BY {key}")
    return [(row[: 1 + len(more)], row[1 + len(more) :]) for row in rows]


async def test_a_changed_byte_or_a_value_from_another_place_is_refused(having, storage_url):
    store = having(NEW)
    await leave_unfinished(store)
    samples = {each: rows_with(storage_url, *each) for each in COLUMNS}
    for (table, column), [((value,), key), *others] in samples.items():
        changed = [f"{value[:at]}{'B' if value[at] == 'A' else 'A'}{value[at + 1 :]}" for at in (0, 20, 60)]
        moved = [rows[0] for each, rows in samples.items() if each != (table, column)] + others[:1] + others[-1:]
        for wrong in (*changed, value[:-4], *(text for (text,), _ in moved)):
            put(storage_url, table, column, key, wrong)
            with pytest.raises(StorageError, match=rf"value in {table}\.{column} is damaged"):
                await read_all(store)
        put(storage_url, table, column, key, value)
    await read_all(store)
    await finish(store)


@pytest.mark.parametrize(
    "change",
    [
        "ilmek_journal SET uid = (SELECT uid FROM ilmek_threads WHERE thread_id = 'failed'), scope = 1, seq = seq + 99"
        " WHERE uid = (SELECT uid FROM ilmek_threads WHERE thread_id = 'asking')",
        "ilmek_journal SET key = 'other#0' WHERE key = 'echo#0'",
        "ilmek_journal SET kind = 'answer' WHERE key = 'echo#0'",
        "ilmek_signals SET thread_id = 'asking'",
        "ilmek_signals SET name = 'other'",
        "ilmek_signals SET sender = 'doctors'",
        "ilmek_pauses SET thread_id = 'failed'",
        "ilmek_inputs SET number = number + 9",
        "ilmek_events SET cursor = cursor + 999",
    ],
)
async def test_a_row_that_is_moved_is_refused_and_its_thread_can_be_deleted(having, storage_url, change):
    store = having(NEW)
    await leave_unfinished(store)
    query(storage_url, f"UPDATE {change}")
    with pytest.raises(StorageError, match="moved from another place"):
        await read_all(store)
    for info in await store.threads():
        await store.delete_thread(info.thread_id)
    assert await store.threads() == []


async def test_one_threads_checkpoints_do_not_open_as_anothers(having, storage_url):
    for name in ("rich", "poor"):
        await run(SHEETS, {"lines": [name]}, thread_id=name, checkpointer=having(NEW))
    rich, poor = (f"(SELECT uid FROM ilmek_threads WHERE thread_id = '{name}')" for name in ("rich", "poor"))
    query(storage_url, f"DELETE FROM ilmek_checkpoints WHERE uid = {poor}")
    query(storage_url, f"UPDATE ilmek_checkpoints SET uid = {poor} WHERE uid = {rich}")
    with pytest.raises(StorageError, match=r'thread "poor".* moved from another place'):
        await run(SHEETS, thread_id="poor", checkpointer=having(NEW))


@pytest.mark.parametrize("before", [(), (OLD,)], ids=["plain", "old key"])
async def test_rows_from_before_still_open(having, before):
    await leave_unfinished(having(*before))
    await finish(having(NEW, OLD))
