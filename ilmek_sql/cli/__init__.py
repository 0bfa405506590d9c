"""The `ilmek` command. It is built on the public API and `ilmek.runtime.diagnosis`, and nothing else imports it."""

from ilmek_sql.cli.command import Program, shared_options
from ilmek_sql.cli.commands import (
    checks,
    deploys,
    details,
    events,
    listings,
    mail,
    maintenance,
    recovery,
    runs,
    serving,
    steps,
    work,
)

__all__ = ["main"]

main = Program(
    "ilmek",
    help="Inspect and operate ilmek threads in SQLite or PostgreSQL.",
    params=shared_options(database=True, app=True, deps=True),
    commands=[
        listings.threads,
        listings.pending,
        listings.stats,
        details.show,
        details.export,
        events.tail,
        work.run,
        runs.answer,
        mail.signal,
        recovery.recover,
        steps.step,
        runs.stop,
        runs.cancel,
        work.worker,
        serving.serve,
        deploys.db,
        checks.check,
        deploys.draw,
        maintenance.prune,
        maintenance.expire,
        maintenance.delete,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
