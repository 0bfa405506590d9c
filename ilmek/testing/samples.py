"""Rows and helpers that the suite's parts share."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import SkipTest

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.port import E
from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow, ThreadRow, Transition

FAR_FUTURE = 2**62
AWKWARD = "İlmek 縫い目 🧶 ' \" \\ %s %(x)s $1 ? :x ; -- {a,NULL} \\u0000 \n\t"


def a_thread(uid: int = 1, **changes: Any) -> ThreadRow:
    row = ThreadRow(f"t{uid}", uid, "g", 1, "running", 1, "held", None, None, None, 0, "", "", 10, 10)
    return row._replace(**changes)


def next_of(row: ThreadRow, **changes: Any) -> ThreadRow:
    return row._replace(revision=row.revision + 1, **changes)


def a_checkpoint(seq: int, **changes: Any) -> CheckpointRow:
    return CheckpointRow(seq, seq - 1 or None, seq, seq, 1, seq == 1, f'{{"n":{seq}}}', "[]", None, 10)._replace(
        **changes
    )


def an_entry(seq: int, scope: int = 1, value: str = "1") -> EntryRow:
    return EntryRow(scope, seq, "node", f"step#{seq}", "step", value, 10)


def a_pause(token: str, **changes: Any) -> PauseRow:
    return PauseRow(token, "t1", "g", "node", 10, None, "{}")._replace(**changes)


async def stored(backend: Checkpointer, thread_id: str = "t1") -> ThreadRow:
    row = (await backend.read_thread(thread_id)).thread
    assert row is not None
    return row


async def create(backend: Checkpointer, row: ThreadRow | None = None, **parts: Any) -> ThreadRow:
    row = row or a_thread()
    assert await backend.write_transition(Transition(row, **parts))
    return await stored(backend, row.thread_id)


async def open_pauses(backend: Checkpointer, **options: Any) -> list[PauseRow]:
    defaults: dict[str, Any] = {"graph": None, "node": None, "thread_id": None, "limit": 10_000, "after": None}
    return list(await backend.read_pauses(**defaults | options))


def seqs(rows: Sequence[CheckpointRow | EntryRow]) -> list[int]:
    return [row.seq for row in rows]


def offered(backend: Checkpointer, kind: Callable[..., E]) -> E:
    """The backend's extension of this kind. Without one, the test is skipped."""
    if (extension := backend.extension(kind)) is None:
        raise SkipTest(f"the backend does not offer {kind.__name__}")
    return extension
