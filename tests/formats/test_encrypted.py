"""What was encrypted in the first format still opens."""

import json

from ilmek_sql import SQLCheckpointer
from tests.encryption.clinic import NEW, SECRET, finish
from tests.encryption.test_storage import COLUMNS, read_all
from tests.formats.encrypted import SAMPLE
from tests.formats.test_released_formats import restore


async def test_encrypted_threads_open_and_finish(database_url):
    stored = json.loads(SAMPLE.read_text())
    assert SECRET not in str(stored)
    assert all(any(row[column] for row in stored["tables"][table]) for table, column in COLUMNS)
    restore(database_url, stored["revision"], stored["tables"])
    async with SQLCheckpointer(database_url, keys=[NEW]) as checkpointer:
        await read_all(checkpointer)
        await finish(checkpointer)
