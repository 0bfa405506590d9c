"""Fill ./console.db if it is empty, and hand over to `ilmek serve`, which also gets any arguments."""

import asyncio
import logging
import os
import sys

from examples.refunds.payments import create_engine, create_tables
from ilmek_sql import SQLCheckpointer

from .threads import add_threads

URL = "sqlite:///console.db"


async def prepare() -> None:
    engine = create_engine(URL)
    await create_tables(engine)
    await engine.dispose()
    async with SQLCheckpointer(URL) as checkpointer:
        if not await checkpointer.threads(limit=1):
            await add_threads(checkpointer)


logging.disable()  # some of the threads fail on purpose
asyncio.run(prepare())
application = ["--app", "examples.console.graphs:graphs", "--deps", "examples.console.graphs:Deps"]
serve = [sys.executable, "-m", "ilmek_sql.cli", "serve", "--url", URL, *application, "--by", "manager"]
os.execv(sys.executable, [*serve, *sys.argv[1:]])
