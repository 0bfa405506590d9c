"""The tests of `DetailedRows`."""

from typing import cast

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.details import DetailedRow, DetailedRows, ThreadDetails, details_of
from ilmek.storage.rows import ThreadRow, Transition
from ilmek.testing.samples import AWKWARD, a_thread, create, next_of, offered, stored


class DetailsSuite:
    async def test_details_come_with_every_read_of_a_row(self, checkpointer: Checkpointer) -> None:
        offered(checkpointer, DetailedRows)
        details = cast(ThreadDetails, {AWKWARD: [AWKWARD, 2**62, {"a": None}]})
        await create(checkpointer, DetailedRow.of(a_thread(lease=None, due_at=1), details))
        _, [listed] = await checkpointer.read_threads(graph=None, status=None, limit=1, after=None)
        _, [due] = await checkpointer.read_due("g", version=1, limit=1, after=None)
        for row in (await stored(checkpointer), (await checkpointer.read_state("t1")).thread, listed, due):
            assert row is not None and details_of(row) == details

    async def test_details_change_only_with_a_transition(self, checkpointer: Checkpointer) -> None:
        offered(checkpointer, DetailedRows)
        first, second = cast(ThreadDetails, {"a": 1}), cast(ThreadDetails, {"b": 2})
        row = await create(checkpointer, DetailedRow.of(a_thread(), first))
        assert await checkpointer.write_renewal(1, "held")
        assert not await checkpointer.write_transition(Transition(DetailedRow.of(row, second)))
        row = await create(checkpointer, next_of(await stored(checkpointer)))
        assert details_of(row) == first
        row = await create(checkpointer, DetailedRow.of(next_of(row), second))
        assert details_of(row) == second
        assert details_of(await create(checkpointer, ThreadRow._make(next_of(row)))) == {}
