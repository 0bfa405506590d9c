"""A mailbox as one call has read it."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import islice

from ilmek.storage.commits import required, retrying
from ilmek.storage.extensions import Attachment
from ilmek.storage.mail.extensions import Mailboxes, SignalRow
from ilmek.storage.port import Port

_PAGE = 100


class MailboxReader:
    """Only the holder of a thread takes its signals, so what it has read stays true, and is read once."""

    def __init__(self, port: Port, thread_id: str) -> None:
        self._port, self._thread_id = port, thread_id
        self._mailboxes = required(port, Mailboxes, "a signal")
        self._rows: dict[str, dict[str, SignalRow]] = {}  # by name and key, oldest first
        self._read_until: dict[str, int] = {}
        self._gone: set[str] = set()  # staged as taken before they were read
        self._watched: frozenset[str] = frozenset()
        self._watched_at = 0  # the thread's revision; a signal that ends the watch moves it

    def free(self, name: str, held: Container[str]) -> Iterator[SignalRow]:
        return (row for key, row in self._rows.get(name, {}).items() if key not in held)

    async def read(self, wanted: Mapping[str, int], held: Container[str]) -> None:
        """Read until each name has that many free signals, or has no more."""
        names = list(wanted)
        while names := [name for name in names if not self._has(name, wanted[name], held)]:
            after = {name: self._read_until.get(name, 0) for name in names}
            limit = max(_PAGE, *(wanted[name] for name in names))
            rows = await retrying(self._port, self._mailboxes.read_signals, self._thread_id, after, limit)
            counts = dict.fromkeys(names, 0)
            for row in rows:
                counts[row.name] += 1
                self._add(row)
            names = [name for name in names if counts[name] == limit]

    def _has(self, name: str, count: int, held: Container[str]) -> bool:
        return next(islice(self.free(name, held), count - 1, None), None) is not None

    def _add(self, row: SignalRow) -> None:
        if row.at > self._read_until.get(row.name, 0):  # else another task's read has brought it meanwhile
            self._read_until[row.name] = row.at
            if row.key not in self._gone:
                self._rows.setdefault(row.name, {})[row.key] = row

    async def watch(self, lease: str, names: Collection[str], revision: int) -> None:
        """From now a signal with one of these names changes the thread's revision. Read after this."""
        if revision != self._watched_at or not self._watched.issuperset(names):
            await retrying(self._port, self._mailboxes.write_watch, self._thread_id, lease, names)
            self._watched, self._watched_at = frozenset(names), revision

    def taking(self, name: str, keys: Sequence[str]) -> Attachment:
        self._remove(name, keys)
        return self._mailboxes.taking(keys)

    def setting_aside(self, name: str, key: str, reason: str) -> Attachment:
        self._remove(name, [key])
        return self._mailboxes.setting_aside(key, reason)

    def _remove(self, name: str, keys: Sequence[str]) -> None:
        rows = self._rows.get(name, {})
        self._gone.update(key for key in keys if rows.pop(key, None) is None)
