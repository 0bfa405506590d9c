"""The tests of `Backlogs`."""

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.upkeep.backlog import Backlogs
from ilmek.testing.samples import FAR_FUTURE, a_pause, a_thread, create, offered


class BacklogsSuite:
    async def test_a_backlog_is_what_is_due_or_open_in_one_graph(self, checkpointer: Checkpointer) -> None:
        backlogs = offered(checkpointer, Backlogs)
        pauses = [a_pause("a", created_at=1, deadline=2), a_pause("b", created_at=30), a_pause("c", graph="h")]
        await create(checkpointer, opened=pauses)  # its lease is live
        for uid, due_at in enumerate([20, 25, FAR_FUTURE, None], 2):
            await create(checkpointer, a_thread(uid, status="sleeping", lease=None, due_at=due_at))
        due, asked = await backlogs.read_backlog("g")
        assert (due[:3], asked[:3], due.age - asked.age) == (("g", "due", 2), ("g", "pauses", 1), 10)
        assert list(await backlogs.read_backlog("none")) == [("none", "due", 0, 0), ("none", "pauses", 0, 0)]
