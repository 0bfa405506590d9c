"""Threads that are stopped at a random time. Any process may be running one, or may have to wind it down."""

import asyncio
import contextlib
import random

from ilmek import START, Stopped, StorageError, get_thread, graph, run
from ilmek.storage.status import FINISHED
from tests.chaos.audit import Story
from tests.chaos.extras import UNDOS
from tests.chaos.steps import effect, recorded, step
from tests.support.graphs import Log


async def travel(state, ctx):
    try:
        async with ctx.saga() as block:
            for hold, undo in UNDOS.items():
                block.undo(undo, effect(ctx, undo))
                await step(ctx, hold)
            await asyncio.gather(step(ctx, "check"), ctx.sleep("cool off", 0.5))
            await step(ctx, "issue")
    except Stopped:
        for undo in UNDOS.values():
            recorded(ctx, undo, "ran")
        return {"log": [recorded(ctx, "saga", "undone")]}
    return {"log": [recorded(ctx, "saga", "stands")]}


TRIP = graph("trip", Log).node("travel", travel).edge(START, "travel").compile()


def has_trip(order):
    return order.endswith(("0", "4", "8"))


async def call_off(order, checkpointer, ledger):
    """If this process dies first, the trip goes ahead."""
    thread = order.replace("order", "trip")
    with contextlib.suppress(StorageError):
        await run(TRIP, thread_id=thread, request_id="trip", checkpointer=checkpointer).submit()
        await asyncio.sleep(random.uniform(0, 0.8))
        await checkpointer.stop(thread)
        if (await checkpointer.describe(thread)).status != "done":
            ledger.note("stopped", thread)


async def have_ended(checkpointer):
    return all(each.status in FINISHED for each in await checkpointer.threads(graph=TRIP.name, limit=100_000))


def faults_of(thread, found, notes):
    story, is_stopped = Story(thread, found, notes, []), any(note["kind"] == "stopped" for note in notes)
    faults = story.repeated_steps()
    faults += story.changed_keys() + story.half_undone() + story.forward_after_undo()
    faults += ["effects with no outcome"] * bool(story.effects and "saga" not in story.log)
    return faults + [found.status] * (found.status not in (("cancelled",) if is_stopped else FINISHED))


async def audit_trips(audit, notes, checkpointer):
    notes_of = {each.thread_id: [] for each in await checkpointer.threads(graph=TRIP.name, limit=100_000)}
    for note in notes:
        notes_of.get(note["thread"], []).append(note)
    ended = {thread: await get_thread(TRIP, thread_id=thread, checkpointer=checkpointer) for thread in notes_of}
    audit.figures["trips stopped"] = sum(found.status == "cancelled" for found in ended.values())
    audit.figures["trips undone"] = sum("saga=undone" in found.state.log for found in ended.values())
    audit.violations["stops lost or half carried out"] = [
        (thread, fault) for thread, found in ended.items() for fault in faults_of(thread, found, notes_of[thread])
    ]
