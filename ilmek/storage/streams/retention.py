"""Dropping the events of runs that ended a day ago."""

import asyncio
import logging
import random

from ilmek.errors import StorageError
from ilmek.logs import log
from ilmek.storage.commits import retrying
from ilmek.storage.port import Port
from ilmek.storage.streams.cursors import KEPT_FOR
from ilmek.storage.streams.port import StoredEvents

_BATCH = 500
_GAP = 60.0  # seconds between a worker's rounds, on average


async def drop_old_events(port: Port, uid: int | None = None) -> None:
    """Of one thread or of all. A run's end goes last, so this may be interrupted, or run twice at once."""
    if (storage := port.extension(StoredEvents)) is None:
        return
    while ends := await retrying(port, storage.read_ends, age=KEPT_FOR, uid=uid, limit=_BATCH):
        for owner, cursor in dict(sorted(ends)).items():
            while await retrying(port, storage.drop_events, owner, through=cursor, limit=_BATCH) == _BATCH:
                pass


async def keep_dropping_old_events(port: Port) -> None:
    """For a worker, until cancelled. The gaps vary, so that workers which started together seldom meet."""
    while True:
        try:
            await drop_old_events(port)
        except StorageError as error:
            log(logging.WARNING, "could not drop old events: %s", error)
        await asyncio.sleep(_GAP * random.uniform(0.5, 1.5))
