"""The tests of `RowBatches`."""

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.details import DetailedRow, details_of
from ilmek.storage.stopping.batches import RowBatches
from ilmek.testing.samples import AWKWARD, a_thread, create, offered


class BatchesSuite:
    async def test_a_batch_has_the_named_rows_that_exist(self, checkpointer: Checkpointer) -> None:
        batches = offered(checkpointer, RowBatches)
        plain = await create(checkpointer, a_thread(1, thread_id=AWKWARD))
        detailed = await create(checkpointer, DetailedRow.of(a_thread(2, thread_id="2"), {"stop": True}))
        await create(checkpointer, a_thread(3))
        rows = await batches.read_rows([AWKWARD, "2", *(f"missing {n}" for n in range(40_000))])
        assert {row: details_of(row) for row in rows} == {plain: {}, detailed: details_of(detailed)}
        assert not await batches.read_rows(["missing"])
