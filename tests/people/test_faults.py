"""Names and tags through a fault at each write, and through the model's random calls."""

import itertools

import pytest

from ilmek import InMemoryCheckpointer, StorageError, get_thread, recover, resume_keyed, run
from ilmek.storage import TransientStorageError
from ilmek_sql import SQLCheckpointer
from tests.faults import test_model as modelled
from tests.people.payments import FOUR_EYES, ONE, TWO
from tests.people.support import TagTap
from tests.support.clock import lapse
from tests.support.databases import query


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("fault", ["crash", "lost connection"])
async def test_a_fault_at_any_write_leaves_the_index_true(checkpointer, storage_url, fault, side):
    async def live(point):
        """Gives whether the thread made that many writes."""
        thread_id, writes, labels = f"t{point}", itertools.count(1), {"point": str(point)}

        async def hook(at, method):
            if at == side and method != "write_renewal" and next(writes) == point:
                if fault == "crash":
                    tap.die()
                raise TransientStorageError("connection lost")

        while True:
            thread = await get_thread(FOUR_EYES, thread_id=thread_id, checkpointer=checkpointer)
            pending = thread.pending if thread else []
            assert await checkpointer.pending(actor=TWO, labels=labels) == pending
            assert len(await checkpointer.threads(started_by="clerk", labels=labels)) == (thread is not None)
            if thread and thread.status == "done":
                break
            on = {"thread_id": thread_id, "checkpointer": (tap := TagTap(checkpointer, hook)), "deps": str}
            try:
                if thread is None:
                    await run(FOUR_EYES, by="clerk", labels=labels, **on)
                elif not pending:
                    await recover(FOUR_EYES, **on)
                else:
                    by = ONE if await checkpointer.pending(actor=ONE, labels=labels) else TWO
                    await resume_keyed(FOUR_EYES, {pending[0].token: True}, by=by, labels={by.id: "yes"}, **on)
            except StorageError:
                assert tap.dead
                await lapse(checkpointer, thread_id)
        assert thread.state.log == ["approver-1", "approver-2"]
        assert [entry.by for entry in await checkpointer.journal(thread_id)] == ["clerk", *thread.state.log, None]
        assert len(await checkpointer.threads(labels=labels | dict.fromkeys(thread.state.log, "yes"))) == 1
        return next(writes) > point

    point = 1
    while await live(point):
        point += 1
    assert point > 6
    if storage_url:
        assert query(storage_url, "SELECT * FROM ilmek_tags WHERE name NOT LIKE 't%'") == []


class Named(modelled.Real):
    """Every call has a name and a label, and every pause an assignee."""

    new_tap, assignees = TagTap, ["finance"]

    def _call(self, *args, **options):
        return super()._call(*args, by=ONE, labels={"thread": self.thread_id}, **options)

    async def look(self):
        backend, labels = self.backend, {"thread": self.thread_id}
        inbox, info = await backend.pending(thread_id=self.thread_id), await backend.describe(self.thread_id)
        assert await backend.pending(labels=labels, actor=TWO, newest_first=True) == inbox[::-1]
        assert await backend.threads(labels=labels, started_by=ONE) == ([info] if info else [])
        assert all(entry.by == ONE.id for entry in await backend.journal(self.thread_id) if entry.kind == "answer")
        return await super().look()


def test_named_calls_agree_with_the_model():
    modelled.check([InMemoryCheckpointer()], examples=25, real=Named)


def test_named_calls_agree_with_the_model_in_sql_and_leave_no_stray_tag(sqlite_url, postgres_url):
    modelled.check([SQLCheckpointer(sqlite_url), SQLCheckpointer(postgres_url)], examples=5, real=Named)
    for url in (sqlite_url, postgres_url):
        assert {*query(url, "SELECT name FROM ilmek_tags")} == {*query(url, "SELECT thread_id FROM ilmek_threads")}
