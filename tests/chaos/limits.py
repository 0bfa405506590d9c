"""Bursts of threads under limits, which only workers run.

A frozen process may note things late, or work on without its lease. So the audit goes only by what is certain.
"""

import asyncio
import contextlib
import random
import secrets
import time
from bisect import bisect_left
from collections import Counter, defaultdict

from ilmek import START, Limit, StorageError, graph, run
from ilmek.storage.queue.claims import Claims
from tests.support.graphs import Log

AT_ONCE, RATE, PERIOD = 2, 3, 0.25
BURST = 5


async def transfer(state, ctx):
    began, own, ended = time.monotonic(), secrets.token_hex(6), []
    ctx.deps.note("started", ctx.thread_id)

    async def call() -> str:
        await asyncio.sleep(random.uniform(0, 0.2))
        ended.append(time.monotonic())
        return own

    if await ctx.step("transfer", call) == own:  # this run committed the step, so it had its lease until then
        ctx.deps.note("held", ctx.thread_id, tenant=state.log[0], began=began, ended=ended[0])


_LIMITS = [Limit(concurrency=AT_ONCE, per="tenant"), Limit(rate=RATE, period=PERIOD)]
LIMITED = graph("limited", Log, limits=_LIMITS).node("transfer", transfer).edge(START, "transfer").compile()


def has_burst(order):
    return order.endswith("3")


async def send_burst(order, checkpointer):
    tenant = f"tenant {int(order.rpartition('-')[2]) % 3}"
    with contextlib.suppress(StorageError):
        for number in range(BURST):
            on = {"thread_id": f"{order.replace('order', 'limited')}-{number}", "checkpointer": checkpointer}
            await run(LIMITED, {"log": [tenant]}, labels={"tenant": tenant}, request_id="burst", **on).submit()


def note_claims(checkpointer, ledger):
    """A start counts at the moment of its claim, which a node cannot know."""
    kind = type(checkpointer.extension(Claims))
    write = kind.write_claims

    async def write_and_note(*arguments):
        began = time.monotonic()
        rows = await write(*arguments)
        for row in rows:
            if row.before.graph == LIMITED.name:
                ledger.note("claimed", row.before.thread_id, began=began, ended=time.monotonic())
        return rows

    kind.write_claims = write_and_note


async def have_run(checkpointer):
    return all(each.status == "done" for each in await checkpointer.threads(graph=LIMITED.name, limit=100_000))


def audit_limits(audit, notes, statuses):
    """`statuses` are those of the threads, by id."""
    of_kind = defaultdict(list)
    for note in notes:
        of_kind[note["kind"]].append(note)
    held, started = _held_at_once(of_kind["held"]), _started_in_a_period(of_kind["claimed"])
    starts, claims = (Counter(note["thread"] for note in of_kind[kind]) for kind in ("started", "claimed"))
    audit.figures["runs under limits"] = starts.total()
    audit.figures["a tenant's runs at once, at most"] = max((count for _, count in held), default=0)
    audit.figures["starts in a period, at most"] = max((count for _, count in started), default=0)
    audit.violations["runs past a concurrency limit"] = [(thread, count) for thread, count in held if count > AT_ONCE]
    audit.violations["starts past a rate limit"] = [(thread, count) for thread, count in started if count > RATE]
    audit.violations["starts with no claim"] = list((starts - claims).items())
    audit.violations["threads stuck behind a limit"] = [each for each in statuses.items() if each[1] != "done"]


def _held_at_once(runs):
    """For each run, how many of its tenant's were held as it began."""
    found, ends = [], defaultdict(list)
    for each in sorted(runs, key=lambda each: each["began"]):
        ends[each["tenant"]] = [*(end for end in ends[each["tenant"]] if end > each["began"]), each["ended"]]
        found.append((each["thread"], len(ends[each["tenant"]])))
    return found


def _started_in_a_period(claims):
    """For each claim, how many lie wholly in the period that it begins."""
    claims = sorted(claims, key=lambda each: each["began"])
    found, starts = [], [each["began"] for each in claims]
    for index, first in enumerate(claims):
        end = first["began"] + PERIOD - 0.002  # SQLite's clock has whole milliseconds
        found.append((first["thread"], sum(each["ended"] < end for each in claims[index : bisect_left(starts, end)])))
    return found
