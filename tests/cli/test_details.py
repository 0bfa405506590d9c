"""`stats`, `export` and `delete`."""

import asyncio
import base64
import json

import pytest

from ilmek import run
from ilmek_sql import SQLCheckpointer
from tests.cli import shop
from tests.cli.conftest import Command
from tests.support.databases import connect, our_tables, query


def test_stats_counts_by_graph_and_status(cli, database):
    assert (cli("stats").stderr, cli.json("stats")) == ("No threads found.\n", [])
    for thread_id in "abc":
        database.start(shop.approval, thread_id)
    database.start(shop.instant, "d")
    database.queue(shop.instant, "e")
    counts = cli.json("stats")
    assert [(each["graph"], each["status"], each["count"]) for each in counts] == [
        ("approval", "interrupted", 3),
        ("instant", "done", 1),
        ("instant", "queued", 1),
    ]
    assert [each["waiting_since"] for each in counts[:2]] == [cli.json("show", "a")["updated_at"], None]
    heading, done, _ = cli("stats", "--graph", "instant").stdout.splitlines()
    assert (heading.split()[:3], done.split()) == (["GRAPH", "STATUS", "THREADS"], ["instant", "done", "1", "-"])


def test_stats_counts_a_status_of_newer_code(cli, database, storage_url):
    database.start(shop.instant, "a")
    query(storage_url, "UPDATE ilmek_threads SET status = 'archived'")
    assert [(each["status"], each["count"]) for each in cli.json("stats")] == [("archived", 1)]


OF_NO_THREAD = ("ilmek_alembic_version", "ilmek_revisions", "ilmek_places", "ilmek_quotas", "ilmek_schedules")


def row_counts(url):
    with connect(url) as connection:
        names = [name for name in our_tables(connection) if name not in OF_NO_THREAD]
    return {name: query(url, f"SELECT count(*) FROM {name}")[0][0] for name in names}


def test_export_has_every_row_of_one_thread_and_delete_leaves_none(cli, database, storage_url):
    database.start(shop.approval, "other")
    others = row_counts(storage_url)
    database.wait(
        run(shop.approval, {"note": "çay"}, thread_id="a", checkpointer=database.checkpointer, request_id="r")
    )
    document, shown = json.loads(cli("export", "a").stdout), cli.json("show", "a")
    assert {name: others[name] + len(rows) for name, rows in document["rows"].items()} == row_counts(storage_url)
    assert [row["request_id"] for row in document["rows"]["ilmek_requests"]] == ["r"]
    assert "quote çay" in document["rows"]["ilmek_journal"][0]["value"]
    assert all(document[part] == shown[part] for part in ("state", "pending", "journal"))
    assert (document["thread"]["status"], document["unreadable"]) == ("interrupted", {})
    assert cli("delete", "a").stdout == 'Deleted thread "a", which was interrupted.\n'
    assert row_counts(storage_url) == others
    for name in ("delete", "export"):
        assert 'there is no thread "a"' in cli.error(name, "a")


@pytest.mark.parametrize(
    ("table", "column", "value", "part", "reason"),
    [
        ("ilmek_checkpoints", "state", "{oops", "state", "damaged"),
        ("ilmek_journal", "value", "{oops", "journal", "damaged"),
        ("ilmek_pauses", "document", "[]", "pending", "damaged"),
        ("ilmek_journal", "kind", "teleport", "journal", "newer code"),
    ],
)
def test_a_thread_that_cannot_be_read_is_exported_and_deleted(
    cli, database, storage_url, table, column, value, part, reason
):
    database.start(shop.approval, "a")
    query(storage_url, f"UPDATE {table} SET {column} = '{value}'")
    result = cli("export", "a")
    document = json.loads(result.stdout)
    assert {row[column] for row in document["rows"][table]} == {value}
    assert document[part] is None and reason in document["unreadable"][part] and reason in result.stderr
    assert cli.json("delete", "a") == {"thread_id": "a", "status": "interrupted"}
    assert not any(row_counts(storage_url).values())


@pytest.mark.parametrize("backend", ["sqlite"])
def test_cells_of_the_wrong_type_are_exported(cli, database, storage_url):
    database.start(shop.approval, "a")
    query(storage_url, "UPDATE ilmek_journal SET value = CAST(x'ff00' AS TEXT), at = 'noon'")
    query(storage_url, "UPDATE ilmek_threads SET created_at = 'dawn'")
    document = cli.json("export", "a")
    row = document["rows"]["ilmek_journal"][0]
    assert (base64.b64decode(row["value"]["base64"]), row["at"]) == (b"\xff\0", "noon")
    assert {"thread", "journal"} <= set(document["unreadable"])
    cli("delete", "a")
    assert not any(row_counts(storage_url).values())


def test_export_takes_the_tables_of_a_later_release(cli, database, storage_url):
    database.start(shop.instant, "a")
    query(storage_url, "CREATE TABLE ilmek_later (thread_id TEXT, n INTEGER)")
    try:
        query(storage_url, "INSERT INTO ilmek_later VALUES ('a', 1), ('b', 2)")
        assert cli.json("export", "a")["rows"]["ilmek_later"] == [{"thread_id": "a", "n": 1}]
    finally:
        query(storage_url, "DROP TABLE ilmek_later")


def test_stats_and_export_keep_to_the_schema(postgres_url):
    async def start():
        async with SQLCheckpointer(postgres_url, schema="Shop Flows") as checkpointer:
            await run(shop.approval, thread_id="a", checkpointer=checkpointer)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(start())
    cli, schema = Command(postgres_url), ("--schema", "Shop Flows")
    assert [each["count"] for each in cli.json("stats", *schema)] == [1]
    assert len(cli.json("export", "a", *schema)["rows"]["ilmek_pauses"]) == 1
