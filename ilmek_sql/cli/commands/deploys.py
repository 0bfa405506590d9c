"""`db` and `draw`: the schema and the code, before they go live."""

import click

import ilmek
from ilmek_sql.cli.command import Invocation, command, shared_options
from ilmek_sql.cli.commands.keys import rekey
from ilmek_sql.cli.failures import Failure


@command()
@click.option("--sql", is_flag=True, help="Print the SQL for an empty database of this kind, and do not connect.")
@click.option("--since", metavar="REVISION", help="With --sql: for a database at this revision instead.")
async def upgrade(invocation: Invocation, sql: bool, since: str | None) -> None:
    """Create ilmek's tables, or migrate them."""
    if since is not None and not sql:
        raise click.UsageError("--since goes with --sql; an upgrade reads the revision from the database.")
    output, checkpointer = invocation.output, invocation.checkpointer(migrate=True)
    if sql and output.wants_json:
        output.json({"sql": checkpointer.upgrade_sql(since)})
    elif sql:
        output.lines(checkpointer.upgrade_sql(since).expandtabs(4))
    else:
        before = await checkpointer.schema_status()
        async with checkpointer:
            pass
        current = before.current if before.is_usable else before.latest
        if before.is_usable:
            done = "The schema is already at"
        else:
            done = f"Upgraded the schema from {before.current} to" if before.current else "Created the tables at"
        output.result(f"{done} revision {current}.", previous=before.current, current=current)


@command()
async def status(invocation: Invocation) -> None:
    """Say whether the schema fits this code; exit 1 if not."""
    output, checkpointer = invocation.output, invocation.checkpointer()
    found = await checkpointer.schema_status()
    if output.wants_json:
        fields = ("current", "latest", "is_newer", "oldest_code", "is_usable")
        output.json({name: getattr(found, name) for name in fields})
    async with checkpointer:  # raises, with the cause and the fix, if the schema does not fit
        if output.wants_json:
            return
        if found.is_newer:
            output.line(
                f"The schema is at the newer revision {found.current}, which this code ({found.latest}) runs on."
            )
        else:
            output.line(f"The schema is up to date, at revision {found.latest}.")


db = click.Group("db", [upgrade, status, rekey], params=shared_options(database=True), help="Manage ilmek's tables.")


@command(database=False, app=True)
@click.option("--graph", "name", metavar="NAME", help="The graph to draw, if --app has several.")
async def draw(invocation: Invocation, name: str | None) -> None:
    """Print a graph as a Mermaid flowchart."""
    application, output = invocation.application, invocation.output
    if name is None and len(application.graphs) > 1:
        raise Failure(f"--app has several graphs; choose one of {application.graph_names()} with --graph")
    graph = application.graph(next(iter(application.graphs)) if name is None else name)
    if output.wants_json:
        output.json({"graph": graph.name, "version": graph.version, "mermaid": ilmek.to_mermaid(graph)})
    else:
        output.lines(ilmek.to_mermaid(graph))
