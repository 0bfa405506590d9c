"""Publishing graphs, and ways to read what they stored."""

import asyncio
from itertools import groupby, pairwise

from ilmek import START, graph
from ilmek.storage import StoredEvents
from ilmek.storage.shown.events import EVENT_TYPES
from ilmek.storage.streams.batches import events_in
from tests.support.graphs import Log


def publishing(*nodes, **options):
    """The nodes, "a", "b" and so on, one after another."""
    builder, names = graph("g", Log, publish=True), "abcdefgh"[: len(nodes)]
    for name, fn in zip(names, nodes, strict=True):
        builder.node(name, fn, **options)
    for source, target in pairwise([START, *names]):
        builder.edge(source, target)
    return builder.compile()


def saying(text, gate=None):
    async def node(state, ctx):
        ctx.emit_token(text)
        if gate is not None:
            await gate.wait()
        return {"log": [text]}

    return node


async def take(events, until="run_end", count=1):
    """Up to and including the `count`th event of this type."""
    taken = []
    async with asyncio.timeout(60):
        while count:
            taken.append(await anext(events))
            count -= taken[-1].type == until
    return taken


async def stored(checkpointer, *types, after=0, until="run_end", count=1, thread_id="t"):
    async with checkpointer.subscribe(thread_id, *types, after=after) as events:
        return await take(events, until, count)


def counted_reads(checkpointer, monkeypatch):
    """A list that gets an item for each page of events that is read."""
    kind, reads = type(checkpointer.extension(StoredEvents)), []
    one, many = kind.read_events, kind.read_pages
    monkeypatch.setattr(kind, "read_events", lambda *args, **options: reads.append(1) or one(*args, **options))
    if many is not StoredEvents.read_pages:
        monkeypatch.setattr(
            kind, "read_pages", lambda *args, **options: reads.extend(args[1]) or many(*args, **options)
        )
    return reads


def text_of(events):
    return "".join(event.text for event in events if event.type == "token")


def outline(events):
    return [event.status if event.type == "run_end" else event.type for event in events if event.type[:4] == "run_"]


async def all_stored(checkpointer, thread_id="t"):
    """What is there now, without waiting for more."""
    storage, events, after = checkpointer.extension(StoredEvents), [], 0
    while (page := await storage.read_events(thread_id, after=after, limit=500)) and page.rows:
        events += [event for row in page.rows for event in events_in(row, thread_id, 0, EVENT_TYPES)]
        after = page.rows[-1].cursor
    return events


def is_whole(events):
    """Cursors grow, and each run's events lie between its one start, unless a crash lost that, and its one end."""
    runs = [list(each) for _, each in groupby(events, lambda event: event.run_id)]
    return (
        all(earlier.cursor < later.cursor for earlier, later in pairwise(events))
        and len(runs) == len({event.run_id for event in events})
        and all(earlier.seq < later.seq for each in runs for earlier, later in pairwise(each))
        and all([event for event in each if event.type == "run_end"] == each[-1:] for each in runs)
        and all([event for event in each if event.type == "run_start"] == each[:-1][:1] for each in runs)
    )


def assert_ordered(events):
    assert events and is_whole(events), [(event.cursor, event.type, event.run_id) for event in events]
