"""Revisions only add, and say the oldest code that runs on them."""

import asyncio
import io
import re

import pytest
from alembic import command
from alembic.script import ScriptDirectory

from ilmek import StorageError, run
from ilmek_sql import SchemaStatus, SQLCheckpointer
from ilmek_sql.schema import REVISIONS, alembic_config
from tests.sql.helpers import counter
from tests.sql.test_migrations import LATEST, alembic, migrate, run_script
from tests.support.databases import connect, query
from tests.support.graphs import until

HAS_NO_EFFECT = r"BEGIN|COMMIT|UPDATE ilmek_alembic_version .*"
# A column that old code does not write must fill itself, and must not be able to refuse a row.
NEW_COLUMN = r"ALTER TABLE \w+ ADD COLUMN (IF NOT EXISTS )?\w+ \w+( COLLATE \S+)?( DEFAULT \S+( NOT NULL)?)?"
PRIMARY_KEYS = {"ilmek_threads": "uid", "ilmek_pauses": "token"}


def script_of(dialect, before, after):
    script = io.StringIO()
    config = alembic_config(schema=None, dialect_name=dialect, output_buffer=script)
    command.upgrade(config, f"{before}:{after}", sql=True)
    return re.sub(r"--.*", "", script.getvalue())


def more_than_additions(script):
    """The statements that could break code which knows only the revision before, or hold up a large table."""
    new_tables, found = set(re.findall(r"CREATE TABLE (\w+)", script)), []
    for statement in filter(None, (" ".join(each.split()) for each in script.split(";"))):
        if index := re.fullmatch(r"CREATE (UNIQUE )?INDEX (IF NOT EXISTS )?\w+ ON (\w+) \((.*?)\).*", statement):
            is_unique, may_be_built_first, table, columns = index.groups()
            refuses_nothing = not is_unique or PRIMARY_KEYS.get(table) in columns.split(", ")
            is_fine = table in new_tables or (may_be_built_first and refuses_nothing)
        elif filling := re.fullmatch(r"INSERT INTO (\w+) .*", statement):
            is_fine = filling[1] in {*new_tables, "ilmek_revisions"}
        else:
            is_fine = re.fullmatch(rf"{HAS_NO_EFFECT}|{NEW_COLUMN}|CREATE TABLE (?!.*REFERENCES).*", statement)
        if not is_fine:
            found.append(statement)
    return found


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_every_revision_only_adds(revision, dialect):
    script = script_of(dialect, REVISIONS[REVISIONS.index(revision) - 1], revision)
    assert "ilmek_revisions" in script and more_than_additions(script) == []


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE ilmek_requests",
        "DROP INDEX ilmek_threads_due",
        "ALTER TABLE ilmek_threads DROP COLUMN error",
        "ALTER TABLE ilmek_threads RENAME error TO failure",
        "ALTER TABLE ilmek_threads ALTER COLUMN uid TYPE INTEGER",
        "ALTER TABLE ilmek_threads ADD COLUMN priority BIGINT NOT NULL",
        "CREATE UNIQUE INDEX IF NOT EXISTS one ON ilmek_threads (graph)",
        "CREATE INDEX locking ON ilmek_threads (graph)",
        "CREATE TABLE ilmek_mail (uid BIGINT REFERENCES ilmek_threads)",
        "UPDATE ilmek_threads SET status = 'done'",
        "DELETE FROM ilmek_journal",
    ],
)
def test_that_check_notices(statement):
    harmless = "ALTER TABLE ilmek_threads ADD COLUMN priority BIGINT DEFAULT '0' NOT NULL"
    assert more_than_additions(f"{harmless};\n{statement};") == [statement]


async def test_every_revision_records_older_code_that_runs_on_it(database_url):
    await migrate(database_url)
    scripts = ScriptDirectory.from_config(alembic_config())
    declared = {revision: scripts.get_revision(revision).module.oldest_code for revision in REVISIONS[1:]}
    assert dict(query(database_url, "SELECT revision, oldest_code FROM ilmek_revisions")) == declared
    assert all(oldest in REVISIONS[: REVISIONS.index(revision)] for revision, oldest in declared.items())


async def make_newer(url, oldest_code):
    await migrate(url)
    query(url, "ALTER TABLE ilmek_threads ADD COLUMN later bigint DEFAULT 0 NOT NULL")
    query(url, "ALTER TABLE ilmek_journal ADD COLUMN later text")
    query(url, "UPDATE ilmek_alembic_version SET version_num = '9999'")
    if oldest_code:
        query(url, f"INSERT INTO ilmek_revisions VALUES ('9999', '{oldest_code}')")


@pytest.mark.parametrize("oldest_code", [REVISIONS[0], LATEST])
async def test_this_code_starts_on_a_newer_schema_that_allows_it(database_url, oldest_code):
    await make_newer(database_url, oldest_code)
    for turn, migrates in enumerate((True, False), 1):
        async with SQLCheckpointer(database_url, migrate=migrates) as checkpointer:
            assert (await run(counter, thread_id="t", checkpointer=checkpointer)).state.n == turn
            status = await checkpointer.schema_status()
        assert status == SchemaStatus("9999", LATEST, oldest_code) and status.is_newer and status.is_usable


@pytest.mark.parametrize(("oldest_code", "says"), [("9998", "needs the code of revision 9998"), (None, "")])
async def test_any_other_newer_schema_is_refused(database_url, oldest_code, says):
    await make_newer(database_url, oldest_code)
    status = await SQLCheckpointer(database_url).schema_status()
    assert status.is_newer and not status.is_usable
    for migrates in (True, False):
        with pytest.raises(StorageError, match=rf"9999, which is newer.*{says}.*upgrade the ilmek package"):
            await migrate(database_url, migrate=migrates)


async def test_an_older_schema_is_upgraded_by_its_script(database_url):
    alembic(database_url, "upgrade", "0001")
    checkpointer = SQLCheckpointer(database_url, migrate=False)
    assert not (await checkpointer.schema_status()).is_usable
    with pytest.raises(StorageError, match=r"revision 0001.*ilmek db upgrade"):
        await checkpointer.threads()
    run_script(database_url, checkpointer.upgrade_sql("0001"))
    async with checkpointer:
        assert (await run(counter, checkpointer=checkpointer)).state.n == 1


def waiting_statements(url):
    sql = "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    return "".join(statement for (statement,) in query(url, sql))


def index_is_valid(url):
    new = "to_regclass('ilmek_threads_by_lease'), to_regclass('ilmek_threads_by_lane')"
    return query(url, f"SELECT indisvalid FROM pg_index WHERE indexrelid IN ({new})")


async def test_a_large_table_takes_writes_while_it_is_indexed(postgres_url, monkeypatch):
    monkeypatch.setattr("ilmek_sql.schema.indexes.LARGE_TABLE", 0)
    alembic(postgres_url, "upgrade", "0001")
    with connect(postgres_url) as slow, slow.transaction():
        slow.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")  # the build waits for this snapshot
        upgrade = asyncio.create_task(migrate(postgres_url))
        await until(lambda: "CONCURRENTLY" in waiting_statements(postgres_url))
        query(postgres_url, "SET lock_timeout = '1s'; DELETE FROM ilmek_threads")
        query(postgres_url, "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'CREATE %INDEX%'")
        with pytest.raises(StorageError, match="cancel"):
            await upgrade
    assert index_is_valid(postgres_url) == [(False,)]
    await migrate(postgres_url)
    assert index_is_valid(postgres_url) == [(True,), (True,)]


async def test_a_migration_that_cannot_get_its_lock_lets_others_by(postgres_url, monkeypatch):
    monkeypatch.setattr("ilmek_sql.schema.upgrades._LOCK_TIMEOUT", "50ms")
    alembic(postgres_url, "upgrade", "0001")
    with connect(postgres_url) as slow, slow.transaction():
        slow.execute("DELETE FROM ilmek_threads")
        with pytest.raises(StorageError, match=r"gave up.*another session is holding a lock"):
            await migrate(postgres_url, lease=0.01)
    await migrate(postgres_url)
