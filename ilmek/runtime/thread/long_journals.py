"""Reading a thread whose journal is long, by caching it and then reading only the new entries.

A journal is cached only while no run holds its thread. Every later entry then has a higher `seq`, so the cached
entries stay a prefix of that superstep's journal.
"""

from ilmek.storage.commits import read_state
from ilmek.storage.journal.fold import Journal, read_journal
from ilmek.storage.local import CachedJournal, StateCache
from ilmek.storage.port import Port
from ilmek.storage.rows import Loaded

_WORTH_KEEPING = 16  # entries
_WORTH_REPLACING = 4  # new entries


class JournalReader:
    """For one reading: `read`, then `fold`."""

    def __init__(self, port: Port, cache: StateCache, thread_id: str) -> None:
        self._port, self._cache, self._thread_id = port, cache, thread_id
        self._cached = cache.get_journal(thread_id)

    async def read(self, known: int | None, request_id: str | None) -> Loaded:
        """As the port's `read_state` gives it, with every entry."""
        cached = self._cached
        if cached is None:
            return await read_state(self._port, self._thread_id, known=known, request_id=request_id)
        last = cached.rows[-1]
        since = last.scope, last.seq
        loaded = await read_state(self._port, self._thread_id, known=known, request_id=request_id, since=since)
        entries, count = loaded.entries, len(cached.rows)
        if loaded.thread is not None and loaded.thread.uid == cached.uid and entries:
            if entries[0] == last:
                return loaded._replace(entries=[*cached.rows, *entries[1:]])
            if len(entries) >= count and entries[count - 1] == last:  # the backend can only read them all
                return loaded
        self._cached = None
        self._cache.put_journal(self._thread_id, None)
        if loaded.checkpoints and loaded.checkpoints[-1].scope == last.scope:  # made again, or restored from a backup
            return await self.read(known, request_id)
        return loaded

    def fold(self, loaded: Loaded) -> Journal:
        """The journal of these rows, as a copy that the caller may change."""
        cached, rows, row = self._cached, loaded.entries, loaded.thread
        assert row is not None
        if not rows:
            return Journal()
        new = rows[len(cached.rows) :] if cached else rows
        journal = cached.content.extended(new) if cached else read_journal(new)
        if row.lease is not None or not journal.asked or len(new) < (_WORTH_REPLACING if cached else _WORTH_KEEPING):
            return journal
        size = (cached.size if cached else 0) + CachedJournal.size_of(new)
        rows = [*cached.rows, *new] if cached else rows
        self._cache.put_journal(self._thread_id, CachedJournal(row.uid, rows, journal, size))
        return journal.extended(())
