"""The threads that one version of ilmek leaves unfinished and the other takes over.

To cover a new kind of stored thing, add a row to `ONLY_TODAY`. Its graph may use any of today's API. The old process
needs a graph of the same name and nodes in `graphs.GRAPHS`, as an application had before it used the feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from ilmek import Graph, recover, resume
from ilmek.runtime.thread.draft import Draft
from tests.compatibility import beginnings, new_graphs
from tests.compatibility.graphs import ERRORS, GRAPHS


@dataclass(frozen=True)
class Scenario:
    name: str
    graph: Graph
    status: str
    """As the beginning leaves the thread. "stalled" means that the beginning kills its process."""
    log: list[str]
    """The final state, when each question that is left is answered with "yes"."""
    effects: list[str]
    """Every call of a step's function, in any order. Only a step that was in flight is here twice."""
    begin: Callable = beginnings.start
    unblock: Callable | None = None
    """For a thread that waits for more than answers and timers: today's code awaits this, like `begin`, to end it."""


async def start_an_hour_ago(graph, **options):
    """A step's backoff is then over. Only this run's idea of the time is moved, which serves every database."""
    now = Draft.now
    with patch.object(Draft, "now", lambda draft: now(draft) - 3600 * 10**6):
        await beginnings.start(graph, **options)


async def answer_by_name(graph, **options):
    await resume(graph, "yes", by="approver-1", **options)


async def pay(graph, *, thread_id, checkpointer, **options):
    await checkpointer.deliver(thread_id, "payment", "paid")


async def finish_the_child(graph, *, thread_id, **options):
    [child] = [each.value for each in await options["checkpointer"].journal(thread_id) if each.key == "child#0"]
    await pay(graph, thread_id=child, **options)
    await recover(new_graphs.spawned, thread_id=child, **options)


ORDERED = {"log": ["reserve", "1.50 yes", "book yes"], "effects": ["reserve", "quote", "book yes"]}
CHARGED = ["reserve", "order", "charge"]

# Written by the release and finished today, and the other way round.
RELEASED = [
    Scenario("paused", GRAPHS["order"], "interrupted", **ORDERED),
    Scenario("pruned", GRAPHS["order"], "interrupted", **ORDERED, begin=beginnings.prune),
    Scenario("queued", GRAPHS["order"], "queued", ["input", *ORDERED["log"]], ORDERED["effects"], beginnings.queue),
    Scenario(
        "answered and queued",
        GRAPHS["order"],
        "queued",
        log=["reserve", "1.50 later", "book later"],
        effects=["reserve", "quote", "book later"],
        begin=beginnings.submit_an_answer,
    ),
    Scenario(
        "half answered", GRAPHS["two questions"], "interrupted", ["first", "yes"], [], beginnings.answer_the_first
    ),
    Scenario("failed", GRAPHS["failing"], "error", CHARGED, [*CHARGED, "charge"], beginnings.fail),
    Scenario("killed between steps", GRAPHS["crashing between steps"], "stalled", CHARGED, CHARGED),
    Scenario("killed in a step", GRAPHS["crashing in a step"], "stalled", CHARGED, [*CHARGED, "charge"]),
    Scenario("sleeping", GRAPHS["nap"], "sleeping", ["order", "ship"], ["order", "ship"]),
    Scenario("transaction", GRAPHS["transaction"], "interrupted", ["book", "yes"], ["book"]),
    Scenario(
        "caught failures of our own classes",
        GRAPHS["our errors"],
        "interrupted",
        log=[*(f"{name} as recorded" for name in ERRORS), "yes"],
        effects=list(ERRORS),
    ),
    Scenario("subgraph", GRAPHS["parent"], "interrupted", ["order", *ORDERED["log"]], ["order", *ORDERED["effects"]]),
    Scenario(
        "fork",
        GRAPHS["forked"],
        "interrupted",
        log=["reserve", "1.50 maybe", "book maybe", "yes"],
        effects=["reserve", "quote", "book no", "book maybe"],
        begin=beginnings.fork,
    ),
    Scenario(
        "sends", GRAPHS["parcels"], "interrupted", ["pack 0", "pack 1 yes", "pack 2"], ["pack 0", "pack 1", "pack 2"]
    ),
]

# Written by the release, and stopped today.
TO_STOP = ["paused", "queued", "failed", "killed in a step", "sleeping"]

# Written with what the release lacks. It must finish each rightly, or refuse it and change nothing.
ONLY_TODAY = [
    Scenario("joining", new_graphs.joining, "sleeping", ["paid"], [], unblock=finish_the_child),
    Scenario("signal", new_graphs.signal, "sleeping", ["paid"], [], unblock=pay),
    Scenario("abandoned", new_graphs.abandoned, "interrupted", ["backup", "yes"], ["backup"]),
    Scenario("woke", new_graphs.woke, "interrupted", ["backup", "yes"], ["backup"]),
    Scenario("open race", new_graphs.open_race, "interrupted", ["answer", "yes"], []),
    Scenario("withdrawn", new_graphs.withdrawn, "interrupted", ["checked", "yes"], ["check"]),
    Scenario(
        "signed call", GRAPHS["two questions"], "interrupted", ["yes", "yes"], [], partial(beginnings.start, by="clerk")
    ),
    Scenario(
        "assigned",
        new_graphs.assigned,
        "interrupted",
        ["yes", "approver-1", "acme"],
        [],
        partial(beginnings.start, labels={"tenant": "acme"}),
        answer_by_name,
    ),
    Scenario("retrying", new_graphs.retrying, "sleeping", ["charge"], ["charge", "charge"], start_an_hour_ago),
    Scenario(
        "undoing", new_graphs.undoing, "error", ["undone"], ["reserve", "ship", "release", "release"], beginnings.fail
    ),
]

ALL = {scenario.name: scenario for scenario in RELEASED + ONLY_TODAY}
