"""Threads that fail until they are repaired. Every process has an operator, so repairs race each other."""

import asyncio
import contextlib
import itertools
import math
import random
import secrets
import time
from types import SimpleNamespace

from ilmek import (
    START,
    ArgumentError,
    StorageError,
    ThreadBusyError,
    ThreadStateError,
    forget_step,
    get_thread,
    graph,
    recover,
    run,
    set_step,
)
from tests.chaos.audit import Story
from tests.chaos.steps import step
from tests.support.graphs import Log

REFUSALS = (ArgumentError, ThreadBusyError, ThreadStateError)  # another operator, or a worker, was quicker
_NO_LEDGER = SimpleNamespace(note=lambda *about, **facts: None)  # for the dry replay of `set_step`


async def pay_out(state, ctx):
    lines = [await step(ctx, "deposit"), quote := await step(ctx, "quote")]
    if quote[-1] in "01234567":
        raise ValueError("the quote is stale")
    return {"log": [*lines, await step(ctx, "settle", declines=1), await step(ctx, "receipt")]}


REPAIRED = graph("repaired", Log).node("pay_out", pay_out).edge(START, "pay_out").compile()


def needs_repair(order):
    return order.endswith("7")


async def start_failing(order, checkpointer):
    with contextlib.suppress(StorageError):
        thread = order.replace("order", "repaired")
        await run(REPAIRED, thread_id=thread, request_id="repaired", checkpointer=checkpointer).submit()


async def operate(checkpointer, ledger):
    while True:
        await asyncio.sleep(random.uniform(0.1, 0.6))
        with contextlib.suppress(StorageError):
            for info in await checkpointer.threads(graph=REPAIRED.name, status="error"):
                with contextlib.suppress(*REFUSALS):
                    await _repair(info.thread_id, checkpointer, ledger)


async def _repair(thread, checkpointer, ledger):
    on, value = {"thread_id": thread, "checkpointer": checkpointer}, secrets.token_hex(6)
    if (failure := (await get_thread(REPAIRED, **on)).failure) is None:
        return
    name = "settle" if failure.step == "settle#0" else "quote"
    ledger.note("repairing", thread, name=name, value=value, at=time.monotonic())
    try:
        if name == "settle":
            await set_step(REPAIRED, "settle#0", value, by=f"giver of {value}", deps=_NO_LEDGER, **on)
        else:
            await forget_step(REPAIRED, "quote#0", **on)
    except REFUSALS:
        ledger.note("refused", thread, value=value)
        raise
    ledger.note("repaired", thread, value=value, at=time.monotonic())
    await recover(REPAIRED, **on).submit()


async def are_repaired(checkpointer):
    return all(each.status == "done" for each in await checkpointer.threads(graph=REPAIRED.name, limit=100_000))


def _repairs(notes, name):
    """Those that were not refused. One whose process never heard back may have been stored at any later time."""
    refused = {note["value"] for note in notes if note["kind"] == "refused"}
    ended = {note["value"]: note["at"] for note in notes if note["kind"] == "repaired"}
    return [
        SimpleNamespace(value=note["value"], began=note["at"], ended=ended.get(note["value"], math.inf))
        for note in notes
        if note["kind"] == "repairing" and note["name"] == name and note["value"] not in refused
    ]


def faults_of(thread, found, notes, signer):
    """`signer` is who the journal says has set the step."""
    story, sets, forgets = Story(thread, found, notes, []), _repairs(notes, "settle"), _repairs(notes, "quote")
    if not story.is_done:
        return [found.status]
    faults = [f"{name} was repeated" for name in story.repeated_steps() if name not in ("quote", "settle")]
    faults += [f"{name} has another key" for name in story.changed_keys()]
    if any(call["asked_at"] > each.ended for call in story.effects.get("settle", ()) for each in sets):
        faults.append("a step ran after it was set")
    final = next((each for each in sets if each.value == story.log["settle"]), None)
    if final is None or any(final.ended < each.began and each.ended < math.inf for each in sets):
        faults.append("a value that was set is lost")
    if signer != f"giver of {story.log['settle']}":
        faults.append("a repair has another's name")
    quotes = story.recorded["quote"]
    kept_since = min(note["at"] for note in quotes if note["value"] == story.log["quote"])
    if any(kept_since < each.began and each.ended < math.inf for each in forgets):
        faults.append("a forgotten result stands")
    values = {note["value"] for note in quotes}
    made = sorted(call["at"] for call in story.effects["quote"] if call["value"] in values)
    if not all(any(each.began < b and each.ended > a for each in forgets) for a, b in itertools.pairwise(made)):
        faults.append("a step that nobody forgot ran again")
    return faults


async def audit_repairs(audit, notes, checkpointer):
    notes_of = {each.thread_id: [] for each in await checkpointer.threads(graph=REPAIRED.name, limit=100_000)}
    for note in notes:
        notes_of.get(note["thread"], []).append(note)
    faults = audit.violations["repairs lost or wrong"] = []
    for thread, own in notes_of.items():
        found = await get_thread(REPAIRED, thread_id=thread, checkpointer=checkpointer)
        signers = {entry.key: entry.by for entry in await checkpointer.journal(thread)}
        faults += [(thread, fault) for fault in faults_of(thread, found, own, signers.get("settle#0"))]
    for figure, name in {"steps set by hand": "settle", "steps forgotten by hand": "quote"}.items():
        audit.figures[figure] = sum(each.ended < math.inf for own in notes_of.values() for each in _repairs(own, name))
