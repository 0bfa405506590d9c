"""Alembic owns the schema."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from ilmek import ArgumentError, StorageError, get_thread, run
from ilmek_sql import SchemaStatus, SQLCheckpointer, transaction
from ilmek_sql.queries.tables import VERSION_TABLE, tables_in
from ilmek_sql.schema import REVISIONS, alembic_config
from tests.sql import programs
from tests.sql.helpers import counter
from tests.support.databases import connect, query
from tests.support.forking import ROOT, run_python
from tests.support.graphs import one_node
from tests.support.processes import child

LATEST = REVISIONS[-1]
OUR_TABLES = {*tables_in(None).metadata.tables, VERSION_TABLE}
ODD_SCHEMA = 'My "Odd" şema; %s :x $1.a'


def sync_engine(url):
    return sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"), poolclass=sa.NullPool)


def table_names(url, schema=None):
    return set(sa.inspect(sync_engine(url)).get_table_names(schema))


def definitions(url):
    """The database's own account of its columns and indexes, which sees collations and partial indexes too."""
    if url.startswith("sqlite"):
        stored = query(url, "SELECT tbl_name, sql FROM sqlite_master")
        rows = [(table, *(sql or "").split()) for table, sql in stored]  # an added column is laid out differently
    else:
        rows = query(url, "SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'")
        columns = "table_name, ordinal_position, column_name, data_type, is_nullable, collation_name, column_default"
        rows += query(url, f"SELECT {columns} FROM information_schema.columns WHERE table_schema = 'public'")
    return {row for row in rows if row[0] != VERSION_TABLE}


async def migrate(url, **options):
    async with SQLCheckpointer(url, **options):
        pass


def alembic(url, *arguments):
    environment = {**os.environ, "ILMEK_DATABASE_URL": url}
    done = run_python("-m", "alembic", *arguments, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_script(url, script):
    with connect(url) as connection:
        getattr(connection, "executescript", connection.execute)(script)


def test_the_code_knows_every_revision():
    scripts = ScriptDirectory.from_config(alembic_config())
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == REVISIONS


async def test_migrations_equal_the_metadata(database_url):
    metadata, engine = tables_in(None).metadata, sync_engine(database_url)
    await migrate(database_url)
    migrated = definitions(database_url)
    assert "No new upgrade operations" in alembic(database_url, "check")
    metadata.drop_all(engine)
    metadata.create_all(engine)
    assert migrated and definitions(database_url) == migrated


async def test_alembic_from_the_checkout(database_url):
    alembic(database_url, "upgrade", "head")
    assert (await run(counter, checkpointer=SQLCheckpointer(database_url, migrate=False))).state.n == 1
    alembic(database_url, "downgrade", "base")
    assert table_names(database_url) == {VERSION_TABLE}
    assert alembic(database_url, "upgrade", "head", "--sql") == SQLCheckpointer(database_url).upgrade_sql()
    await migrate(database_url)
    assert table_names(database_url) == OUR_TABLES


@pytest.mark.parametrize(("url", "advice"), [("", "set ILMEK_DATABASE_URL"), ("threads.db", "sqlite:///")])
def test_alembic_names_a_missing_or_wrong_url(monkeypatch, url, advice):
    monkeypatch.setenv("ILMEK_DATABASE_URL", url)
    with pytest.raises(CommandError, match=advice):
        command.upgrade(Config(ROOT / "alembic.ini"), "head")


async def test_the_offline_script_makes_a_working_database(database_url):
    checkpointer = SQLCheckpointer(database_url, migrate=False)
    assert await checkpointer.schema_status() == SchemaStatus(None, LATEST)
    run_script(database_url, checkpointer.upgrade_sql())
    assert await checkpointer.schema_status() == SchemaStatus(LATEST, LATEST)
    assert (await run(counter, checkpointer=checkpointer)).state.n == 1


async def test_without_migrate_nothing_is_created(database_url, tmp_path):
    checkpointer = SQLCheckpointer(database_url, migrate=False)
    await checkpointer.schema_status()
    checkpointer.upgrade_sql()
    with pytest.raises(StorageError, match="ilmek db upgrade"):
        await checkpointer.threads()
    assert list(tmp_path.iterdir()) == []
    query(database_url, "CREATE TABLE theirs (n integer)")
    with pytest.raises(StorageError, match=r"has no ilmek tables.*ilmek db upgrade"):
        await checkpointer.threads()
    assert table_names(database_url) == {"theirs"}
    await migrate(database_url)
    assert await checkpointer.threads() == []


async def test_a_failed_migration_leaves_nothing(database_url):
    query(database_url, "CREATE TABLE ilmek_requests (n integer)")
    with pytest.raises(StorageError, match="already exists"):
        await migrate(database_url)
    assert table_names(database_url) == {"ilmek_requests"}


async def test_an_applications_own_history_lives_beside_ours(database_url, tmp_path):
    config = Config(tmp_path / "alembic.ini")
    config.set_main_option("script_location", str(tmp_path / "app"))
    command.init(config, str(tmp_path / "app"))
    (tmp_path / "app" / "env.py").write_text(
        "from alembic import context\n"
        "context.configure(**context.config.attributes)\n"
        "with context.begin_transaction():\n"
        "    context.run_migrations()\n"
    )
    metadata = sa.MetaData()
    sa.Table("customers", metadata, sa.Column("id", sa.Integer, primary_key=True))
    await migrate(database_url)
    with sync_engine(database_url).begin() as connection:
        config.attributes.update(
            connection=connection,
            target_metadata=metadata,
            include_name=lambda name, type_, parents: not (type_ == "table" and name.startswith("ilmek_")),
        )
        command.revision(config, "customers", autogenerate=True)
        command.upgrade(config, "head")
    assert table_names(database_url) == OUR_TABLES | {"customers", "alembic_version"}
    await migrate(database_url, migrate=False)


async def test_eight_processes_open_one_empty_database_and_run(database_url):
    async with child(programs.crowd, database_url) as process:
        assert (await process.rest()).split() == ["0"] * 8
    async with SQLCheckpointer(database_url, migrate=False) as checkpointer:
        ids = [info.thread_id for info in await checkpointer.threads()]
        assert [await checkpointer.stored_state(each) for each in ids] == [{"n": 5}] * 24


async def test_several_databases_migrate_at_once_in_one_process(tmp_path):
    urls = [f"sqlite:///{tmp_path}/{n}.db" for n in range(4)]
    with ThreadPoolExecutor() as pool:
        in_threads = [asyncio.wrap_future(pool.submit(asyncio.run, migrate(url))) for url in urls[:2]]
        await asyncio.gather(*in_threads, *map(migrate, urls))
    assert [table_names(url) for url in urls] == [OUR_TABLES] * 4


@pytest.mark.parametrize("how", ["first use", "script", "alembic"])
async def test_a_schema_of_any_name_keeps_threads_apart(postgres_url, how):
    async def one(session):
        return 1

    async def work(state, ctx):
        return {"n": await transaction(ctx, "one", one)}

    await migrate(postgres_url)
    theirs = SQLCheckpointer(postgres_url, schema=ODD_SCHEMA, migrate=how == "first use")
    if how == "script":
        run_script(postgres_url, theirs.upgrade_sql())
    elif how == "alembic":
        alembic(postgres_url, "-x", f"schema={ODD_SCHEMA}", "upgrade", "head")
    async with theirs, SQLCheckpointer(postgres_url) as public:
        assert (await run(one_node(work), thread_id="t", checkpointer=theirs)).state.n == 1
        assert await get_thread(counter, thread_id="t", checkpointer=public) is None
        await theirs.delete_thread("t")
        assert await theirs.threads() == []
    assert table_names(postgres_url, ODD_SCHEMA) == OUR_TABLES


@pytest.mark.parametrize("schema", ["", "ş" * 32, "a\0b", 5, "on_sqlite"])
def test_a_schema_that_cannot_work_is_refused(sqlite_url, schema):
    with pytest.raises(ArgumentError, match="SQLite has no schemas" if schema == "on_sqlite" else "63 bytes"):
        SQLCheckpointer(sqlite_url, schema=schema)
