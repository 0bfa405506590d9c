"""One task from start to end: its attempts, and the checking of what it returned."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from ilmek.graphs.control import Command, retry_delay
from ilmek.graphs.routing import Task, resolve
from ilmek.runtime.attempt import HALTED, Attempt
from ilmek.runtime.context import Context
from ilmek.runtime.failures import summary_of
from ilmek.runtime.frames import Halt, Site
from ilmek.runtime.timeline import Timeline
from ilmek.runtime.tracing import NO_SPAN, span
from ilmek.state import Writes


class Finished(NamedTuple):
    writes: Writes
    goto: Sequence[Task] | None


async def run_task(site: Site, task: Task, timeline: Timeline) -> Finished | Halt:
    shared, node = site.frame.shared, site.node
    site.emit("node_start")
    for number in itertools.count(1):
        try:
            with _span(site, number) if shared.tracer else NO_SPAN as current:
                outcome = await _attempt(site, task, timeline)
                if current is not None:
                    current.set_attribute("ilmek.paused", isinstance(outcome, Halt))
            break
        except Exception as error:
            if node.retry is None or (delay := retry_delay(node.retry, number, error)) is None:
                raise
            shared.log(logging.INFO, "attempt %d failed with %s", number, type(error).__name__, node=node.name)
            site.emit("node_retry", attempt=number, delay=delay, error=summary_of(error))
        await shared.lease.flush()  # the next attempt may rely only on what is committed
        await asyncio.sleep(delay)
    if shared.emitter is not None and isinstance(outcome, Finished):
        site.emit("node_end", update=outcome.writes.shown() if shared.emitter.wants("node_end") else None)
    return outcome


async def _attempt(site: Site, task: Task, timeline: Timeline) -> Finished | Halt:
    node, graph = site.node, timeline.graph
    if task.input is None:
        given = timeline.values.view()
    else:
        given = node.input.decode(task.input, f'the input sent to "{node.name}"')
    site.left_waiting = None
    attempt = Attempt(site)
    returned = await attempt.run((given, Context(attempt)) if node.takes_context else (given,))
    if returned is HALTED and attempt.halt is not None:
        return attempt.halt
    goto = None
    if isinstance(returned, Command):
        if returned.goto is not None:
            goto = resolve(graph, returned.goto, f'the goto of node "{node.name}"')
        returned = returned.update
    # A send's input is an ordinary value that may have been changed, so returning it is not returning the state.
    return Finished(graph._schema.read_update(returned, node.name, given if task.input is None else None), goto)


def _span(site: Site, number: int) -> Any:
    shared = site.frame.shared
    assert shared.tracer is not None
    return span(
        shared.tracer,
        f"node {site.node.name}",
        node=site.node.name,
        task=site.path,
        superstep=site.frame.superstep,
        attempt=number,
        replayed=number > 1 or site.path in shared.ledger.journal.tasks,
    )
