"""What a stop or a cancellation adds to the journal. Neither has a graph, and so no draft to stage it on."""

from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import REVISION_SHIFT, Entry
from ilmek.storage.people.actors import Actor
from ilmek.storage.rows import EntryRow, ThreadRow


def entries_of_call(call: str, row: ThreadRow, scope: int, by: Actor | None, *, marks: bool = False) -> list[EntryRow]:
    """`row` is the one that they commit with. `marks` adds the entry that keeps older code off a stopped thread."""
    seq, now = row.revision << REVISION_SHIFT, row.updated_at
    entries = [Entry(scope, seq + 1, "", "", kinds.STOP, "null", now, {})] if marks else []
    if by is not None:
        entries.append(Entry(scope, seq + 2, "", call, kinds.SIGNED, "null", now, {"by": by.id}))
    return [entry.row() for entry in entries]
