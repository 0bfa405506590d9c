"""Finding a pause by its token alone, and keeping answers when the rest of a journal is pruned."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from ilmek.errors import ArgumentError
from ilmek.storage.commits import required, retrying
from ilmek.storage.damage import reading
from ilmek.storage.extensions import Extension
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.fates import scope_of, uid_of
from ilmek.storage.journal.waits import Wait
from ilmek.storage.listings import Pending, pending_of
from ilmek.storage.port import Port
from ilmek.storage.rows import PauseRow

# As rows store them. Without what closed or removed a pause, an answer that came too late would seem to have counted.
ANSWER_KINDS = (
    *sorted(kind + mark for kind in kinds.PAUSE_KINDS | {kinds.STOPPED} for mark in ("", "+")),
    kinds.FORGOTTEN,
)


class PauseRecords(Extension):
    """What `find_pause` and `prune(keep_answers=True)` need."""

    description = "records of pauses"

    @abstractmethod
    async def read_pause(self, token: str) -> PauseRow | None:
        """A row of the inbox, whether or not its deadline has come."""

    @abstractmethod
    async def read_thread_id(self, uid: int) -> str | None:
        """The id of the thread with this `uid`, if there is one."""

    @abstractmethod
    async def drop_entries(self, uid: int, *, before: int, limit: int, spared: Sequence[str]) -> int:
        """As the port's `drop_entries`, but entries of these kinds stay."""


async def find_pause(port: Port, token: object) -> Pending | None:
    records = required(port, PauseRecords, "find_pause")
    if not isinstance(token, str):
        raise ArgumentError(f"a token must be a str, not {type(token).__name__}; pass Pending.token")
    if not re.fullmatch("[0-9a-f]{1,255}", token):
        return None
    if listed := await retrying(port, records.read_pause, token):
        with reading(listed.thread_id):
            return pending_of(Wait.load_from_inbox(listed.document), listed.thread_id)
    if (uid := uid_of(token)) is None or (thread_id := await retrying(port, records.read_thread_id, uid)) is None:
        return None
    rows = await retrying(port, port.read_entries, uid, scope=scope_of(token))
    with reading(thread_id):
        for row in reversed(rows):
            if row.kind.removesuffix("+") == kinds.PAUSE and (wait := Wait.load(Entry.load(row).value)).token == token:
                return pending_of(wait, thread_id)
    return None
