"""`signal`, and how `show` prints what waits for a thread."""

from collections.abc import Mapping
from typing import Any

import click
from pydantic_core import to_jsonable_python

from ilmek.runtime.diagnosis import Part
from ilmek_sql.cli.command import Invocation, command
from ilmek_sql.cli.output import Output
from ilmek_sql.cli.parameters import by_option, json_value
from ilmek_sql.cli.text import as_json, timestamp


# Unknown options are kept as arguments, so that -5 is a value.
@command(context_settings={"ignore_unknown_options": True})
@click.argument("thread_id", metavar="THREAD")
@click.argument("name", metavar="NAME")
@click.argument("text", metavar="JSON")
@click.option("--request-id", metavar="ID", help="A second signal with this id is not stored.")
@by_option
async def signal(
    invocation: Invocation, thread_id: str, name: str, text: str, request_id: str | None, by: str | None
) -> None:
    """Put a signal in a thread's mailbox, and run nothing.

    JSON is a value such as true, 42, '"some text"' or '{"paid": true}', or - to read it from standard input.
    """
    value = json_value(text, "the signal's value")
    async with invocation.checkpointer() as checkpointer:
        is_stored = await checkpointer.deliver(thread_id, name, value, request_id=request_id, by=by)
        exists = await checkpointer.describe(thread_id) is not None
    if not is_stored:
        said = f'Thread "{thread_id}" has had request "{request_id}" already; nothing was stored.'
    else:
        remark = "" if exists else ", which does not exist yet"
        said = f'Signal "{name}" is in the mailbox of thread "{thread_id}"{remark}.'
    invocation.output.result(said, thread_id=thread_id, name=name, delivered=is_stored)


def as_document(mail: Mapping[str, Part]) -> dict[str, Any]:
    parts = {name: {"count": count, "oldest": to_jsonable_python(items)} for name, (count, items) in mail.items()}
    return {"mail": parts} if parts else {}


def print_mail(output: Output, mail: Mapping[str, Part]) -> None:
    for name, (count, items) in () if output.wants_json else mail.items():
        title = name.replace("_", " ").capitalize()
        output.line()
        output.line(title if count == len(items) else f"{title} (the oldest {len(items):,} of {count:,})", "bold")
        rows = [[_cell(column, value) for column, value in item.items()] for item in items]
        output.table([column.upper() for column in items[0]], rows, indent="  ")


def _cell(column: str, value: Any) -> str:
    if column == "value":
        return as_json(value)
    return timestamp(value) if column == "at" else "-" if value is None else str(value)
