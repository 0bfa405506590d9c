"""`recover`, for one thread or for many."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal

import click
from pydantic import BaseModel

import ilmek
from ilmek.runtime.diagnosis import handled_failures
from ilmek_sql.cli.command import Invocation, command, existing_thread
from ilmek_sql.cli.commands.runs import report, run_options
from ilmek_sql.cli.failures import NO_SUCH_GRAPH, Failure, summary_of
from ilmek_sql.cli.pages import each_of, every, merged
from ilmek_sql.cli.parameters import by_option, statuses
from ilmek_sql.cli.text import counted

_Outcome = Literal["recovered", "submitted", "skipped", "failed"]


class _Attempt(BaseModel):
    thread_id: str
    graph: str
    outcome: _Outcome
    status: str | None  # afterwards; `None` if it has been deleted
    reason: str | None


@command(app=True, deps=True)
@click.argument("thread_id", metavar="[THREAD]", required=False)
@click.option("--status", type=statuses, multiple=True, metavar="STATUS", help='Every thread in it, such as "failed".')
@click.option("--graph", metavar="NAME", help="With --status: only this graph's.")
@click.option("--force", is_flag=True, help="With --status: also those whose failure's handler completed a step.")
@click.option("--submit", is_flag=True, help="Queue the work for a worker.")
@by_option
@run_options
async def recover(
    invocation: Invocation,
    thread_id: str | None,
    status: Sequence[list[str]],
    graph: str | None,
    force: bool,
    submit: bool,
    **options: Any,
) -> None:
    """Continue threads that failed, are queued or are due.

    It takes THREAD, or with --status many, oldest first; one that fails again does not stop the rest.
    """
    if (thread_id is None) != bool(status):
        raise click.UsageError("name either one THREAD, or many with --status failed.")
    if thread_id is None:
        await _recover_many(invocation, {each for group in status for each in group}, graph, force, submit, options)
        return
    if graph is not None:
        raise click.UsageError("--graph goes with --status; a thread finds its graph by itself.")
    async with invocation.checkpointer() as checkpointer:
        info = await existing_thread(checkpointer, thread_id)
        found = invocation.application.graph(info.graph)
        if info.status == "running":
            invocation.output.remark("Another run holds the thread; waiting to see whether its lease lapses.")
        async with invocation.application.deps() as deps:
            run = ilmek.recover(found, thread_id=thread_id, checkpointer=checkpointer, deps=deps, **options)
            await report(invocation, thread_id, run.submit() if submit else run)


async def _recover_many(
    invocation: Invocation, wanted: set[str], graph: str | None, force: bool, submit: bool, options: dict[str, Any]
) -> None:
    application, output = invocation.application, invocation.output
    name = None if graph is None else application.graph(graph).name
    attempts: list[_Attempt] = []

    async def continued(info: ilmek.ThreadInfo) -> tuple[_Outcome, str | None]:
        thread_id = info.thread_id
        now = await checkpointer.describe(thread_id)
        if now is None or now.status not in wanted:
            return "skipped", "it has changed since it was listed"
        if info.graph not in application.graphs:
            return "failed", NO_SUCH_GRAPH
        if not force and (handled := await handled_failures(checkpointer, thread_id)):
            return "skipped", f"{handled[0]}; if that undid nothing, pass --force"
        found = application.graph(info.graph)
        run = ilmek.recover(found, thread_id=thread_id, checkpointer=checkpointer, deps=deps, **options)
        await (run.submit() if submit else run)
        return "submitted" if submit else "recovered", None

    async def attempt(info: ilmek.ThreadInfo) -> _Attempt:
        try:
            outcome, reason = await continued(info)
        except ilmek.ThreadBusyError:
            outcome, reason = "skipped", "a live run holds it"
        except (Exception, SystemExit) as error:
            outcome, reason = "failed", summary_of(error)
        after = await checkpointer.describe(info.thread_id)  # raises if the database is at fault, and not this thread
        status = after.status if after else None
        return _Attempt(thread_id=info.thread_id, graph=info.graph, outcome=outcome, status=status, reason=reason)

    async with invocation.checkpointer() as checkpointer, application.deps() as deps:
        lists = [every(checkpointer.threads, graph=name, status=each) for each in wanted]
        # By id, since a thread whose status changes meanwhile can be in two lists.
        infos = {info.thread_id: info async for info in merged(lists, attrgetter("created_at", "thread_id"))}
        try:
            with output.progress("Threads", len(infos)) as advance:
                for info in infos.values():
                    attempts.append(await attempt(info))
                    advance()
        finally:  # after a signal too, it says what has been done
            await output.listing(
                each_of(attempts),
                ["THREAD", "GRAPH", "OUTCOME", "STATUS", "REASON"],
                lambda each: [each.thread_id, each.graph, each.outcome, each.status or "-", each.reason or ""],
                clip=False,
            )
    outcomes = Counter(each.outcome for each in attempts)
    tally = f"{counted(len(attempts), 'thread')}: {', '.join(f'{n:,} {word}' for word, n in outcomes.items())}"
    if outcomes["failed"]:
        raise Failure(f"{tally}; `ilmek show THREAD` has the details")
    output.remark(f"{tally}." if attempts else "No threads found.")
