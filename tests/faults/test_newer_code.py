"""Rows that a later release may write: unknown fields are ignored, and unknown kinds refuse the thread untouched."""

import json

import pytest

from ilmek import IncompatibleThreadError, get_thread, history, recover, resume, run, update_state
from ilmek.storage import Transition
from ilmek.storage.journal.entries import Entry
from tests.faults.tap import Tap
from tests.support.graphs import Effects, one_node


def paused_in_a_subgraph(effects):
    async def ask(state, ctx):
        return {"log": [await ctx.step("quote", effects.do, "quote"), await ctx.interrupt("Buy?")]}

    async def call(state, ctx):
        return {"log": list((await ctx.call("ask", one_node(ask, name="ask"))).log)}

    return one_node(call)


def with_a_new_field(text):
    value = json.loads(text)
    return json.dumps(value | {"new": 1} if isinstance(value, dict) else [*value, "new"])


class FromTheFuture(Tap):
    """Stores each entry and pause with a field that today's code does not know."""

    def entries(self, entries):
        for entry in entries:
            if entry.kind.endswith("+"):
                loaded = Entry.load(entry)
                yield loaded._replace(details=loaded.details | {"new": 1}).row()
            else:
                yield (
                    entry._replace(value=with_a_new_field(entry.value))
                    if entry.kind in ("pause", "checkpoint")
                    else entry
                )

    async def write_append(self, uid, lease, entries, checkpoint=None):
        return await self.backend.write_append(uid, lease, list(self.entries(entries)), checkpoint)

    async def write_transition(self, transition):
        opened = [pause._replace(document=with_a_new_field(pause.document)) for pause in transition.opened]
        entries = list(self.entries(transition.entries))
        return await self.backend.write_transition(transition._replace(entries=entries, opened=opened))


async def test_unknown_fields_are_ignored(on, checkpointer):
    g = paused_in_a_subgraph(effects := Effects())
    paused = await run(g, thread_id="t", checkpointer=FromTheFuture(checkpointer))
    assert sum('"new"' in entry.value for entry in (await checkpointer.read_state("t")).entries) == 4
    assert await checkpointer.pending() == paused.pending == (await history(g, **on))[0].pending
    assert (await resume(g, "yes", **on)).state.log == ["quote", "yes"]
    assert effects == ["quote"]


@pytest.mark.parametrize("news", ["later", "later+", "status"])
async def test_an_unknown_kind_refuses_the_thread_untouched(on, checkpointer, news):
    g = paused_in_a_subgraph(Effects())
    paused = await run(g, **on)
    _, row, _, entries, _ = await checkpointer.read_state("t")
    row = row._replace(revision=row.revision + 1, status="parked" if news == "status" else row.status)
    added = [] if news == "status" else [entries[-1]._replace(seq=entries[-1].seq + 1, kind=news)]
    assert await checkpointer.write_transition(Transition(row, entries=added))
    before = (await checkpointer.read_state("t"))[1:]

    calls = [resume(g, "yes", **on), recover(g, **on), run(g, discard="always", **on), get_thread(g, **on)]
    for call in (*calls, update_state(g, {}, **on), checkpointer.cancel("t")):
        with pytest.raises(IncompatibleThreadError, match="written by newer code"):
            await call
    assert (await checkpointer.read_state("t"))[1:] == before
    assert await checkpointer.pending() == paused.pending
    assert [info.status for info in await checkpointer.threads()] == [row.status]
