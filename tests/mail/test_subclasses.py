"""A subclass of a built-in checkpointer that overrides the port's writes."""

from ilmek import InMemoryCheckpointer, recover, run
from ilmek_sql import SQLCheckpointer
from tests.mail.support import in_mailbox
from tests.support.graphs import one_node

CHILD = one_node(lambda state: {"log": ["child"]}, name="child")


class Auditing:
    def __init__(self, *args):
        super().__init__(*args)
        self.seen = []

    async def write_transition(self, transition):
        self.seen += [(transition.thread.uid, row.seq) for row in (*transition.entries, *transition.checkpoints)]
        return await super().write_transition(transition)

    async def write_append(self, uid, lease, entries, checkpoint=None):
        self.seen += [(uid, row.seq) for row in (*entries, *filter(None, [checkpoint]))]
        return await super().write_append(uid, lease, list(entries), checkpoint)


async def test_it_sees_every_row_and_what_commits_with_them_is_stored(storage_url):
    children = []

    async def node(state, ctx):
        if state.log[-1] != "first":
            return None
        signal = await ctx.receive("n")
        children.append(await ctx.spawn("child", CHILD))
        return {"log": [signal, *(await ctx.join("result", CHILD, children[-1])).log]}

    base, args = (SQLCheckpointer, [storage_url]) if storage_url else (InMemoryCheckpointer, [])
    async with type("Audited", (Auditing, base), {})(*args) as checkpointer:
        g, on = one_node(node), {"thread_id": "t", "checkpointer": checkpointer}
        await checkpointer.deliver("t", "n", "signal")
        await run(g, {"log": ["first"]}, labels={"tenant": "acme"}, **on)
        await run(g, {"log": ["second"]}, if_busy="enqueue", **on).submit()
        await recover(CHILD, thread_id=children[0], checkpointer=checkpointer)
        assert (await recover(g, **on)).state.log == ["first", "signal", "child", "second"]
        assert await in_mailbox(checkpointer) == []
        threads = await checkpointer.threads(labels={"tenant": "acme"})
        assert len(threads) == 2
        for info in threads:
            uid = (await checkpointer.read_thread(info.thread_id)).thread.uid
            rows = [
                *await checkpointer.read_entries(uid),
                *await checkpointer.read_checkpoints(uid, before=None, limit=99),
            ]
            assert {(uid, row.seq) for row in rows} <= set(checkpointer.seen)
