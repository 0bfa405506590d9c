"""`show` and `export`: all about one thread, with none of the application's code."""

from collections.abc import Awaitable, Sequence
from dataclasses import asdict
from typing import Any

import click

from ilmek import Checkpointer, JournalEntry, Pending, ThreadInfo
from ilmek.runtime.diagnosis import stored_failure, stored_mail
from ilmek.storage import StoredEvents
from ilmek_sql.cli.command import Invocation, command, existing_thread
from ilmek_sql.cli.commands.mail import as_document, print_mail
from ilmek_sql.cli.failures import no_thread, summary_of
from ilmek_sql.cli.output import Output
from ilmek_sql.cli.pages import every
from ilmek_sql.cli.text import as_json, counted, timestamp


@command()
@click.argument("thread_id", metavar="THREAD")
async def export(invocation: Invocation, thread_id: str) -> None:
    """Print all that is stored of a thread, as JSON.

    Its raw rows are always there, even if it is damaged or was written by newer code.
    """
    document: dict[str, Any] = {"thread_id": thread_id}
    unreadable: dict[str, str] = {}

    async def include(part: str, reading: Awaitable[object]) -> None:
        try:
            document[part] = await reading
        except Exception as error:  # damage can take any form
            document[part], unreadable[part] = None, summary_of(error)
            invocation.output.remark(f'Only the raw rows show its "{part}": {unreadable[part]}')

    async with invocation.checkpointer() as checkpointer:
        if (rows := await checkpointer.raw_rows(thread_id)) is None:
            raise no_thread(thread_id)
        document["revision"] = (await checkpointer.schema_status()).current
        await include("thread", checkpointer.describe(thread_id))
        await include("state", checkpointer.stored_state(thread_id))
        await include("pending", _pauses(checkpointer, thread_id))
        await include("failure", _failure(checkpointer, thread_id))
        await include("journal", checkpointer.journal(thread_id))
    invocation.output.json(document | {"unreadable": unreadable, "rows": rows})


async def _failure(checkpointer: Checkpointer, thread_id: str) -> dict[str, Any] | None:
    failure = await stored_failure(checkpointer, thread_id)
    return None if failure is None else asdict(failure)


async def _pauses(checkpointer: Checkpointer, thread_id: str) -> list[Pending]:
    return [pause async for pause in every(checkpointer.pending, thread_id=thread_id)]


@command()
@click.argument("thread_id", metavar="THREAD")
async def show(invocation: Invocation, thread_id: str) -> None:
    """Show a thread's state, pauses, mail, error and journal."""
    async with invocation.checkpointer() as checkpointer:
        is_missing = await checkpointer.describe(thread_id) is None
        mail = await stored_mail(checkpointer, thread_id)
        if is_missing and mail:
            invocation.output.result(f'There is no thread "{thread_id}" yet.', thread_id=thread_id, **as_document(mail))
            print_mail(invocation.output, mail)
            return
        info = await existing_thread(checkpointer, thread_id)
        state = await checkpointer.stored_state(thread_id)
        pauses = await _pauses(checkpointer, thread_id)
        journal = await checkpointer.journal(thread_id)
        failure = await _failure(checkpointer, thread_id) if info.error is not None else None
        has_events = await _has_events(checkpointer, thread_id)
    output = invocation.output
    if output.wants_json:
        parts = {"state": state, "pending": pauses, "journal": journal, "failure": failure}
        output.json(info.model_dump(mode="json") | parts | as_document(mail))
        return
    _print_summary(output, info)
    if failure is not None and failure["traceback"] != info.error:
        _print_heading(output, "Failure")
        _print_fields(output, task=failure["task"], step=failure["step"])
        output.lines(failure["traceback"], "  ")
    _print_heading(output, "State")
    output.lines(as_json(state, indent=2), "  ")
    print_pauses(output, pauses)
    print_mail(output, mail)
    if journal:
        _print_heading(output, "Journal")
        output.table(["AT", "TASK", "KIND", "KEY", "VALUE"], [_timeline_row(entry) for entry in journal], indent="  ")
    if has_events:
        _print_heading(output, "Events")
        output.line("  It has stored events; `ilmek tail` prints them.")


async def _has_events(checkpointer: Checkpointer, thread_id: str) -> bool:
    storage = checkpointer.extension(StoredEvents)
    page = await storage.read_events(thread_id, after=0, limit=1) if storage else None
    return bool(page and page.rows)


def _print_summary(output: Output, info: ThreadInfo) -> None:
    output.line(f"Thread {info.thread_id}", "bold")
    _print_fields(
        output,
        graph=f"{info.graph}, version {info.version}",
        status=info.status,
        starter=info.started_by,
        labels=as_json(info.labels) if info.labels else None,
        created=timestamp(info.created_at),
        updated=timestamp(info.updated_at),
        due=timestamp(info.due_at) if info.due_at else None,
        priority=str(info.priority) if info.priority else None,
        crashes=f"{counted(info.crashes, 'time')} with no progress" if info.crashes else None,
    )
    if info.error is not None:
        _print_heading(output, "Error")
        output.lines(info.error, "  ")


def print_pauses(output: Output, pauses: Sequence[Pending]) -> None:
    for pause in pauses:
        _print_heading(output, f"Open pause {pause.id}")
        _print_fields(
            output,
            token=pause.token,
            asked=timestamp(pause.created_at),
            deadline=timestamp(pause.deadline) if pause.deadline else None,
            payload=as_json(pause.payload),
            schema=None if pause.answer_schema is None else as_json(pause.answer_schema),
            assignees=as_json(pause.assignees) if pause.assignees else None,
            exclude=as_json(pause.exclude) if pause.exclude else None,
            rejected=pause.rejected,
        )


def _timeline_row(entry: JournalEntry) -> list[str]:
    value = as_json(entry.value)
    if entry.kind in ("failure", "undoing"):
        value = f"{entry.value['class']}: {entry.value['message']}"
    elif entry.kind == "retrying":
        value = f"last attempt: {entry.value}"
    elif entry.kind == "abandoned":
        value = "" if entry.value is None else f"finished late with {value}"
    elif entry.kind in ("timeout", "slept", "withdrawn", "forgotten") or not entry.task:
        value = ""
    if entry.by is not None:
        value = f"(by {entry.by}) {value}".rstrip()  # first, since a terminal clips the end
    if entry.payload is not None:
        value = f"{value} (asked: {as_json(entry.payload)})".lstrip()
    return [timestamp(entry.at), entry.task, entry.kind, entry.key, value]


def _print_heading(output: Output, text: str) -> None:
    output.line()
    output.line(text, "bold")


def _print_fields(output: Output, **fields: str | None) -> None:
    for name, value in fields.items():
        if value is not None:
            output.line(f"  {name:<10}{value}")
