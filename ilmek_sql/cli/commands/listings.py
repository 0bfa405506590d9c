"""`threads`, `pending` and `stats`, which need none of the application's code."""

from collections.abc import AsyncIterator, Callable, Sequence
from operator import attrgetter
from typing import Any

import click

from ilmek import Pending, ThreadInfo
from ilmek_sql.cli.command import Invocation, command
from ilmek_sql.cli.output import Item, Output
from ilmek_sql.cli.pages import every, merged
from ilmek_sql.cli.parameters import COUNT, actor_of, group_option, label_option, statuses
from ilmek_sql.cli.text import as_json, relative

_graph_option = click.option("--graph", metavar="NAME", help="Only this graph's.")
_limit_option = click.option("--limit", type=COUNT, metavar="N", help="Stop after this many.  [default: all]")
_order_option = click.option("--newest-first", is_flag=True, help="List in reverse.")


@command()
@click.option(
    "--status",
    type=statuses,
    multiple=True,
    metavar="STATUS",
    help='Only those in this status, or in any of several: "queued,running", "failed", "unfinished".',
)
@_graph_option
@click.option("--started-by", metavar="NAME", help="Only those that this actor started.")
@label_option("Only those with this label; repeatable.")
@_order_option
@_limit_option
async def threads(invocation: Invocation, status: Sequence[list[str]], limit: int | None, **filters: Any) -> None:
    """List threads, oldest first."""

    def row_of(info: ThreadInfo) -> list[str]:
        return [info.thread_id, info.graph, info.status, relative(info.updated_at), info.error or ""]

    wanted: set[str | None] = {each for group in status for each in group} or {None}
    async with invocation.checkpointer() as checkpointer:
        lists = [every(checkpointer.threads, status=each, **filters) for each in wanted]
        found = merged(lists, attrgetter("created_at", "thread_id"), reverse=filters["newest_first"])
        headings = ["THREAD", "GRAPH", "STATUS", "UPDATED", "ERROR"]
        await _print_list(
            invocation.output, found, limit, headings, row_of, "No threads found.", filters["newest_first"]
        )


@command()
@_graph_option
@click.option("--node", metavar="NAME", help="Only this node's.")
@click.option("--thread", "thread_id", metavar="ID", help="Only this thread's.")
@click.option("--actor", metavar="NAME", help="Only those assigned to this actor, and not closed to them.")
@group_option
@label_option("Only those of threads with this label; repeatable.")
@_order_option
@_limit_option
async def pending(
    invocation: Invocation, limit: int | None, actor: str | None, groups: Sequence[str], **filters: Any
) -> None:
    """List open pauses, oldest first."""

    def row_of(pause: Pending) -> list[str]:
        times = [relative(pause.created_at), relative(pause.deadline)]
        return [pause.thread_id, pause.id, pause.token, *times, as_json(pause.payload)]

    filters["actor"] = actor_of(actor, groups, "--actor")
    async with invocation.checkpointer() as checkpointer:
        found = every(checkpointer.pending, **filters)
        headings = ["THREAD", "ID", "TOKEN", "ASKED", "DEADLINE", "PAYLOAD"]
        await _print_list(
            invocation.output, found, limit, headings, row_of, "No open pauses found.", filters["newest_first"]
        )


async def _print_list(
    output: Output,
    items: AsyncIterator[Item],
    limit: int | None,
    headings: Sequence[str],
    row_of: Callable[[Item], Sequence[str]],
    if_empty: str,
    newest_first: bool,
) -> None:
    async def up_to_limit() -> AsyncIterator[Item]:
        count = 0
        while count != limit and (item := await anext(items, None)) is not None:
            count += 1
            yield item

    count = await output.listing(up_to_limit(), headings, row_of)
    if await anext(items, None) is not None:
        output.remark(
            f"Cut after the {'newest' if newest_first else 'oldest'} {count:,}; leave out --limit to list all."
        )
    elif not count and not output.wants_json:
        output.remark(if_empty)


@command()
@_graph_option
async def stats(invocation: Invocation, graph: str | None) -> None:
    """Count threads by graph and status, with the oldest wait."""
    async with invocation.checkpointer() as checkpointer:
        counts = [each for each in await checkpointer.stats() if graph in (None, each.graph)]
    output = invocation.output
    if output.wants_json:
        output.json(counts)
    elif counts:
        rows = [[each.graph, each.status, f"{each.count:,}", relative(each.waiting_since)] for each in counts]
        output.table(["GRAPH", "STATUS", "THREADS", "WAITING SINCE"], rows)
    else:
        output.remark("No threads found.")
