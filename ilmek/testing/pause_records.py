"""The tests of `PauseRecords`."""

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.people.records import PauseRecords
from ilmek.testing.samples import AWKWARD, a_pause, a_thread, an_entry, create, next_of, offered, seqs


class PauseRecordsSuite:
    async def test_a_pause_is_found_by_its_token_while_it_is_listed(self, checkpointer: Checkpointer) -> None:
        records, pause = offered(checkpointer, PauseRecords), a_pause("aa", deadline=1, document=AWKWARD)
        row = await create(checkpointer, opened=[pause, a_pause("aab")])
        assert [await records.read_pause(token) for token in ("aa", "a")] == [pause, None]
        await create(checkpointer, next_of(row), closed=["aa"])
        assert await records.read_pause("aa") is None

    async def test_a_thread_is_found_by_its_uid(self, checkpointer: Checkpointer) -> None:
        records = offered(checkpointer, PauseRecords)
        await create(checkpointer, a_thread(2**63 - 1, thread_id=AWKWARD))
        assert [await records.read_thread_id(uid) for uid in (2**63 - 1, 1)] == [AWKWARD, None]

    async def test_spared_kinds_of_entry_are_not_dropped(self, checkpointer: Checkpointer) -> None:
        records = offered(checkpointer, PauseRecords)
        kinds = ["answer", "step", "answer+", "step", "step", "step"]
        entries = [an_entry(seq, scope=1 + seq // 3)._replace(kind=kind) for seq, kind in enumerate(kinds, 1)]
        for uid in (1, 2):
            await create(checkpointer, a_thread(uid), entries=entries)
        counts = [await records.drop_entries(1, before=3, limit=2, spared=["answer", "answer+"]) for _ in range(3)]
        assert counts == [2, 1, 0]
        assert seqs(await checkpointer.read_entries(1)) == [1, 3, 6]
        assert list(await checkpointer.read_entries(2)) == entries
        assert await records.drop_entries(3, before=3, limit=2, spared=[]) == 0
