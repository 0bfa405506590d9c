"""A fault on each side of each write in the life of a thread with signals, second messages and children.

Only a worker moves the threads on, and only when they are due. So a lost wake-up leaves one unfinished.
"""

from collections import Counter
from functools import partial

import pytest

from ilmek import ChildError, Worker, get_thread, run
from tests.faults.points import FaultAtPoint, on_each_side, with_each_fault
from tests.mail.support import in_mailbox
from tests.support.graphs import one_node


async def pack(state, ctx):
    if state.n:
        raise ValueError("out of stock")
    return {"log": ["packed"]}


async def collect(state, ctx):
    early = await ctx.receive("note")
    _, paid = await ctx.first({"paid": ctx.receive("paid", value_type=str), "off": ctx.receive("off")})
    await ctx.step("book", ctx.deps.effect, paid)
    return {"log": [early, paid, *await ctx.drain("note")]}


CHILD, COLLECT = one_node(pack, name="child"), one_node(collect, name="collect")


async def order(state, ctx):
    if state.log[-1] != "order":
        return {"log": [await ctx.step("reply", ctx.deps.effect, f"{state.log[-1]}!")]}
    log = list((await ctx.call("collect", COLLECT)).log)
    good, bad = [await ctx.spawn("pack", CHILD, {"n": n}) for n in (0, 1)]
    log += (await ctx.join("good", CHILD, good)).log
    try:
        await ctx.join("bad", CHILD, bad)
    except ChildError as error:
        log.append(await ctx.step("apologise", ctx.deps.effect, error.status))
    return {"log": log}


ORDER = one_node(order)


class Life(FaultAtPoint):
    def __init__(self, *fault):
        super().__init__(*fault)
        self.thread_id, self.effects = f"order {self.point}", Counter()

    async def effect(self, name: str) -> str:
        self.effects[name] += 1
        return name

    async def send(self, call):
        """A client repeats what it is unsure of, with the same request id. Then the workers do what is due."""
        while not await self.attempt(call):
            pass
        while due := [info.thread_id for name in ("g", "child") for info in await self.backend.due(name)]:
            await self.attempt(lambda tap: Worker([ORDER, CHILD], tap, self).advance(due[0]))

    def signal(self, name, value):
        return self.send(lambda tap: tap.deliver(self.thread_id, name, value, request_id=str(value)))

    def say(self, text):
        call = partial(run, ORDER, {"log": [text]}, thread_id=self.thread_id, if_busy="enqueue", request_id=text)
        return self.send(lambda tap: call(checkpointer=tap).submit())

    async def live(self):
        await self.signal("note", "early")
        await self.say("order")
        await self.signal("paid", 5)
        await self.signal("note", "later")
        await self.say("thanks")
        await self.say("bye")
        await self.signal("paid", "in full")
        await self.signal("off", "too late")
        thread = await get_thread(ORDER, thread_id=self.thread_id, checkpointer=self.backend)
        outcome = {
            "thread": (thread.status, thread.state.log),
            "children": sorted(info.status for info in await self.backend.threads(graph="child")),
            "mail": [await in_mailbox(self.backend, self.thread_id, set_aside=each) for each in (False, True)],
        }
        for info in await self.backend.threads():
            await self.backend.delete_thread(info.thread_id)
        return outcome


@on_each_side
@with_each_fault
@pytest.mark.parametrize(
    "backend", ["memory", *(pytest.param(name, marks=pytest.mark.long) for name in ("sqlite", "postgres"))]
)
async def test_a_fault_at_any_write_of_mail_changes_nothing(checkpointer, fault, side):
    expected = await (calm := Life(checkpointer, fault, side, None)).live()
    assert expected == {
        "thread": (
            "done",
            ["order", "early", "in full", "later", "packed", "error", "thanks", "thanks!", "bye", "bye!"],
        ),
        "children": ["done", "error"],
        "mail": [["too late"], ["5"]],
    }
    assert calm.writes >= 35
    for point in range(1, calm.writes + 1):
        life = Life(checkpointer, fault, side, point)
        assert await life.live() == expected, f"at write {point}"
        assert life.effects.total() - len(calm.effects) <= (fault == "crash"), f"at write {point}"
