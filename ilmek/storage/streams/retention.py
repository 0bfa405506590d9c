"""Dropping the events of runs that ended a day ago."""

from ilmek.storage.commits import retrying
from ilmek.storage.port import Port
from ilmek.storage.streams.cursors import KEPT_FOR
from ilmek.storage.streams.port import StoredEvents

_BATCH = 500


async def drop_old_events(port: Port, uid: int | None = None) -> None:
    """Of one thread or of all. A run's end goes last, so this may be interrupted, or run twice at once."""
    if (storage := port.extension(StoredEvents)) is None:
        return
    while ends := await retrying(port, storage.read_ends, age=KEPT_FOR, uid=uid, limit=_BATCH):
        for owner, cursor in dict(sorted(ends)).items():
            while await retrying(port, storage.drop_events, owner, through=cursor, limit=_BATCH) == _BATCH:
                pass
