"""`run` and `worker`, which start threads and run those that are due."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import click

import ilmek
from ilmek.runtime.diagnosis import thread_id_for
from ilmek_sql.cli.application import find
from ilmek_sql.cli.command import Invocation, command
from ilmek_sql.cli.commands.runs import F, report, run_options
from ilmek_sql.cli.parameters import COUNT, by_option, json_value, label_option, seconds
from ilmek_sql.cli.text import in_words

logger = logging.getLogger("ilmek.cli")
_YOUNG_OBJECTS = 50_000  # more than a few hundred runs hold


def _duration_option(name: str, default: str | None, help: str) -> Callable[[F], F]:
    return click.option(name, type=seconds, default=default, metavar="DURATION", help=help)


@command(app=True, deps=True)
@click.argument("name", metavar="GRAPH")
@click.argument("text", metavar="[JSON]", default="null")
@click.option("--thread", "--thread-id", "thread_id", metavar="ID", help="The thread; by default a new one.")
@click.option("--request-id", metavar="ID", help="A second call with this id stores nothing.")
@label_option("A label for the thread; repeatable.")
@by_option
@click.option("--submit", is_flag=True, help="Store the input, and leave the run to a worker.")
@click.option("--priority", type=int, metavar="N", help="With --submit: workers take higher ones first.")
@_duration_option("--delay", None, "With --submit: how long workers leave it alone.")
@run_options
async def run(
    invocation: Invocation,
    name: str,
    text: str,
    submit: bool,
    priority: int | None,
    delay: float | None,
    **options: Any,
) -> None:
    """Start a thread, or give new input to a finished one.

    JSON is the input, such as '{"cents": 1200}', or - to read it from standard input.
    """
    if not submit and (priority is not None or delay is not None):
        raise click.UsageError("--priority and --delay are for workers; add --submit.")
    graph, value = invocation.application.graph(name), json_value(text, "the input")
    # Settled here, so that a failure can name it.
    thread_id = options["thread_id"] = thread_id_for(graph, options["thread_id"], options["request_id"])
    async with invocation.checkpointer() as checkpointer, invocation.application.deps() as deps:
        call = ilmek.run(graph, value, checkpointer=checkpointer, deps=deps, **options)
        await report(invocation, thread_id, call.submit(priority=priority or 0, delay=delay) if submit else call)


def _imported(context: click.Context, option: click.Parameter, reference: str | None) -> Any:
    """Before the event loop starts, and with its printing kept out of the result, as for --app."""
    with redirect_stdout(sys.stderr):
        return None if reference is None else find(option.opts[0], reference)


@command(app=True, deps=True, log_level=logging.INFO)
@click.option("--deps-for", callback=_imported, metavar="MODULE:NAME", help="A function that gives each run its deps.")
@click.option("--schedules", callback=_imported, metavar="MODULE:NAME", help="A Schedule, or a list of them.")
@click.option("--concurrency", type=COUNT, default=10, metavar="N", help="Threads at once.")
@_duration_option("--grace", "20s", "How long runs may take to finish after a signal.")
@_duration_option("--poll", "250ms", "How often to look for work.")
@_duration_option("--lease", "30s", "How long this process keeps its threads if it dies.")
@click.option("--max-crashes", type=COUNT, default=5, metavar="N", help="Crashes in a row that fail a thread.")
@run_options
async def worker(invocation: Invocation, lease: float, **options: Any) -> None:
    """Run threads that are queued, stalled or due.

    On SIGTERM or Ctrl-C it claims no more, lets its runs finish within --grace, and queues the rest again. A second
    signal ends the grace at once.
    """
    application, options["schedules"] = invocation.application, options["schedules"] or ()
    if application.has_deps and options["deps_for"] is not None:
        raise click.UsageError("pass --deps or --deps-for, not both.")
    async with invocation.checkpointer(lease=lease) as checkpointer, application.deps() as deps:
        serving = asyncio.create_task(ilmek.Worker(application.graphs.values(), checkpointer, deps, **options).serve())
        calm_collector()
        logger.info("serving %s", application.graph_names())
        try:
            await asyncio.wait([serving])
        except asyncio.CancelledError:
            serving.cancel()
            logger.info("stopping: runs have %s to finish", in_words(options["grace"]))
        with suppress(asyncio.CancelledError):
            await serving
    logger.info("stopped")


def calm_collector() -> None:
    """Runs leave no cycles, yet looking for them takes a quarter of a busy worker's time. Call it after start-up."""
    gc.freeze()
    if 0 < gc.get_threshold()[0] < _YOUNG_OBJECTS:  # 0 has turned the collector off
        gc.set_threshold(_YOUNG_OBJECTS)
