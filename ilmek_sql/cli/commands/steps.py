"""`step set` and `step forget`: repairing a step's record by hand."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

import ilmek
from ilmek_sql.cli.command import Invocation, command, existing_thread, shared_options
from ilmek_sql.cli.failures import Failure, held_by_a_run
from ilmek_sql.cli.parameters import by_option, json_value

F = TypeVar("F", bound=Callable[..., Any])


def _names_a_step(work: F) -> F:
    work = by_option(work)
    work = click.option("--task", metavar="TASK", help="The step's task, if several have this key.")(work)
    return click.argument("thread_id", metavar="THREAD")(click.argument("key")(work))


# Unknown options are kept as arguments, so that -5 is a value.
@command(app=True, deps=True, name="set", context_settings={"ignore_unknown_options": True})
@_names_a_step
@click.argument("text", metavar="JSON")
async def set_step(invocation: Invocation, thread_id: str, key: str, text: str, **options: Any) -> None:
    """Record a step's result by hand.

    KEY is numbered, as in charge#0. JSON is the result, or - to read it from standard input. No step runs.
    """
    value = json_value(text, "the value")
    async with invocation.checkpointer() as checkpointer:
        graph = invocation.application.graph((await existing_thread(checkpointer, thread_id)).graph)
        async with invocation.application.deps() as deps:
            repair = ilmek.set_step(
                graph, key, value, deps=deps, thread_id=thread_id, checkpointer=checkpointer, **options
            )
            await _report(invocation, thread_id, key, "Recorded", repair)


@command(app=True, deps=True, name="forget")
@_names_a_step
async def forget_step(invocation: Invocation, thread_id: str, key: str, **options: Any) -> None:
    """Make a step run again when its thread continues.

    KEY is numbered, as in charge#0. The step keeps its idempotency key.
    """
    async with invocation.checkpointer() as checkpointer:
        graph = invocation.application.graph((await existing_thread(checkpointer, thread_id)).graph)
        repair = ilmek.forget_step(graph, key, thread_id=thread_id, checkpointer=checkpointer, **options)
        await _report(invocation, thread_id, key, "Forgot", repair)


async def _report(
    invocation: Invocation, thread_id: str, key: str, verb: str, repair: Awaitable[ilmek.Thread[Any]]
) -> None:
    try:
        thread = await repair
    except ilmek.ThreadBusyError as error:
        raise held_by_a_run(thread_id) from error
    except ilmek.ArgumentError as error:
        message = str(error).replace("; pass task=,", "; pass --task,")
        raise Failure(message.replace("; answer it with resume_keyed,", "; use `ilmek answer`,")) from error
    then = {
        "interrupted": "it continues when it is answered, and its open pauses still show what they showed",
        "sleeping": "it continues when its timer is due",
    }.get(thread.status, "`ilmek recover` continues it")
    sentence = f'{verb} "{key}". Thread "{thread_id}" has status {thread.status}; {then}.'
    invocation.output.result(sentence, thread_id=thread_id, key=key, status=thread.status)


step = click.Group(
    "step",
    [set_step, forget_step],
    params=shared_options(database=True, app=True, deps=True),
    help="Repair a step's record by hand.",
)
