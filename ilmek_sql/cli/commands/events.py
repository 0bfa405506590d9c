"""`tail`: a thread's stored events, live."""

from typing import get_args

import click

from ilmek.events import Event
from ilmek_sql.cli.command import Invocation, command
from ilmek_sql.cli.text import as_json

_TYPES = [name for kind in get_args(Event) if (name := kind.model_fields["type"].default) != "state"]
_IN_COLUMNS = {"type", "cursor", "ns", "node", "task"}
_LEFT_OUT = {"thread_id", "run_id", "seq"}


@command()
@click.argument("thread_id", metavar="THREAD")
@click.option("--after", type=click.IntRange(min=0), default=0, metavar="CURSOR", help="Begin after this event.")
@click.option(
    "--type",
    "types",
    type=click.Choice(_TYPES, case_sensitive=False),
    multiple=True,
    metavar="TYPE",
    help="Only events of this type, such as token or run_end. May be repeated.",
)
async def tail(invocation: Invocation, thread_id: str, after: int, types: tuple[str, ...]) -> None:
    """Print a thread's stored events and then the live ones.

    It goes on until Ctrl-C. The graph needs publish=True. With --json, each line is one event.
    """
    output = invocation.output
    async with (
        invocation.checkpointer() as checkpointer,
        checkpointer.subscribe(thread_id, *types, after=after) as events,
    ):
        if await checkpointer.describe(thread_id) is None:
            output.remark(f'There is no thread "{thread_id}" yet; waiting for it.')
        async for event in events:
            if output.wants_json:
                output.json(_plain(event))
            else:
                output.lines(_line(event))


def _plain(event: Event) -> dict[str, object]:
    """Not `model_dump`, which refuses some text that a node may emit. All but the pauses is JSON already."""
    fields = dict(event)
    if event.type == "interrupt":
        fields["pending"] = [pause.model_dump(mode="json") for pause in event.pending]
    return fields


def _line(event: Event) -> str:
    fields = _plain(event)
    place = "/".join([*event.ns, getattr(event, "task", "")]).rstrip("/")
    shown = [
        f"{name}={as_json(value)}"
        for name, value in fields.items()
        if name not in _IN_COLUMNS | _LEFT_OUT and value is not None and value is not False
    ]
    return f"{event.cursor}  {event.type:<15}  {'  '.join(filter(None, [place, *shown]))}".rstrip()
