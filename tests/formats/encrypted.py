"""`python -m tests.formats.encrypted` writes `ilmek1.json`: threads under a key. Once released, it never changes."""

import asyncio
import json
import sqlite3
import tempfile
from pathlib import Path

from ilmek_sql import SQLCheckpointer
from ilmek_sql.schema import REVISIONS
from tests.encryption.clinic import NEW, leave_unfinished
from tests.formats.threads import FILLED_BY_MIGRATIONS
from tests.support.databases import connect, our_tables, query

SAMPLE = Path(__file__).with_name("ilmek1.json")


async def write(url):
    async with SQLCheckpointer(url) as checkpointer:
        await leave_unfinished(checkpointer)
    # Stored tracebacks name their files by the path of this checkout, so they are encrypted only after that is cut.
    query(url, f"UPDATE ilmek_journal SET value = replace(value, '{Path(__file__).parents[2]}/', '')")
    async with SQLCheckpointer(url, keys=[NEW]) as checkpointer:
        await checkpointer.rekey()
    with connect(url) as connection:
        names = [name for name in our_tables(connection) if name not in FILLED_BY_MIGRATIONS]
        connection.row_factory = sqlite3.Row
        tables = {name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")] for name in names}
    return {"revision": REVISIONS[-1], "tables": {name: rows for name, rows in tables.items() if rows}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        stored = asyncio.run(write(f"sqlite:///{directory}/threads.db"))
    SAMPLE.write_text(json.dumps(stored, indent=1) + "\n")
