"""`answer`, `stop` and `cancel`, which move threads on."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

import ilmek
from ilmek_sql.cli.command import Invocation, command, existing_thread
from ilmek_sql.cli.commands.details import print_pauses
from ilmek_sql.cli.failures import Failure, held_by_a_run, summary_of
from ilmek_sql.cli.parameters import COUNT, FINISHED, actor_of, by_option, group_option, json_value

F = TypeVar("F", bound=Callable[..., Any])


def run_options(work: F) -> F:
    work = click.option("--strict/--no-strict", default=True, help="Refuse a replay that skips a recorded step.")(work)
    work = click.option("--max-concurrency", type=COUNT, metavar="N", help="Tasks at once in each run.")(work)
    return click.option("--recursion-limit", type=COUNT, default=100, metavar="N", help="Supersteps in each run.")(work)


# Unknown options are kept as arguments, so that -5 is an answer.
@command(app=True, deps=True, context_settings={"ignore_unknown_options": True})
@click.argument("thread_id", metavar="THREAD")
@click.argument("text", metavar="JSON")
@click.option("--id", "--token", "pause", metavar="ID_OR_TOKEN", help="The pause to answer, if several are open.")
@click.option("--submit", is_flag=True, help="Store the answer, and leave the run to a worker.")
@by_option
@group_option
@run_options
async def answer(
    invocation: Invocation, thread_id: str, text: str, pause: str | None, submit: bool, **options: Any
) -> None:
    """Answer an open pause and continue the thread.

    JSON is a value such as true, 42, '"some text"' or '{"approve": true}', or - to read it from standard input.
    """
    value = json_value(text, "the answer")
    options["by"] = actor_of(options["by"], options.pop("groups"), "--by")
    async with invocation.checkpointer() as checkpointer:
        graph = invocation.application.graph((await existing_thread(checkpointer, thread_id)).graph)
        if pause is None and len(await checkpointer.pending(thread_id=thread_id, limit=2)) > 1:
            fix = "pass --id with an id or token from `ilmek pending`"
            raise _refused(invocation, thread_id, f'thread "{thread_id}" has several open pauses; {fix}', "ambiguous")
        async with invocation.application.deps() as deps:
            options |= {"thread_id": thread_id, "checkpointer": checkpointer, "deps": deps}
            if pause is None:
                run = ilmek.resume(graph, value, **options)
            else:
                run = ilmek.resume_keyed(graph, {pause: value}, **options)
            try:
                await report(invocation, thread_id, run.submit() if submit else run)
            except ilmek.ResumeError as error:
                message = str(error).replace("by=Actor(id, groups=[...])", "--group").replace("pass by=", "pass --by")
                raise _refused(invocation, thread_id, message, error.reason) from error


def _refused(invocation: Invocation, thread_id: str, message: str, reason: str) -> Failure:
    if invocation.output.wants_json:
        invocation.output.json({"thread_id": thread_id, "error": message, "reason": reason})
    return Failure(f"{message} (reason: {reason})")


async def report(invocation: Invocation, thread_id: str, run: Awaitable[ilmek.Result[Any]]) -> None:
    try:
        result = await run
    except ilmek.ThreadBusyError as error:
        raise held_by_a_run(thread_id) from error
    except ilmek.IlmekError:
        raise
    except (Exception, SystemExit) as error:
        lacks_deps = not invocation.application.has_deps and "NoneType" in str(error)
        fix = "if the graph needs deps, pass --deps to `ilmek recover`" if lacks_deps else "`ilmek recover` tries again"
        raise Failure(f'thread "{thread_id}" failed with {summary_of(error)}; {fix}') from error
    output = invocation.output
    output.result(
        f'Thread "{thread_id}" is {result.status}.',
        thread_id=thread_id,
        status=result.status,
        pending=result.pending,
        run_id=result.run_id,
        checkpoint_id=result.checkpoint_id,
    )
    if not output.wants_json:
        print_pauses(output, result.pending)


@command()
@click.argument("thread_id", metavar="THREAD")
@by_option
async def stop(invocation: Invocation, thread_id: str, by: str | None) -> None:
    """Ask a thread to wind down.

    Its steps in flight finish, its sagas undo, and it ends as cancelled. If no run holds it, a worker does that.
    """
    async with invocation.checkpointer() as checkpointer:
        before = await existing_thread(checkpointer, thread_id)
        await checkpointer.stop(thread_id, by=by)
        status = (await existing_thread(checkpointer, thread_id)).status
    if status in FINISHED:
        outcome = f"{'was already' if before.status in FINISHED else 'is'} {status}"
    elif status == "running":
        outcome = "was asked to stop, and its run is winding down"
    else:
        outcome = f"was asked to stop, and is {status} until a worker or `ilmek recover` continues it"
    invocation.output.result(f'Thread "{thread_id}" {outcome}.', thread_id=thread_id, status=status)


@command()
@click.argument("thread_id", metavar="THREAD")
@by_option
async def cancel(invocation: Invocation, thread_id: str, by: str | None) -> None:
    """Cut a thread off, and drop its pauses and timers."""
    async with invocation.checkpointer() as checkpointer:
        before = await existing_thread(checkpointer, thread_id)
        await checkpointer.cancel(thread_id, by=by)
        status = (await existing_thread(checkpointer, thread_id)).status
    verb = "was already" if before.status in FINISHED else "is"
    invocation.output.result(f'Thread "{thread_id}" {verb} {status}.', thread_id=thread_id, status=status)
