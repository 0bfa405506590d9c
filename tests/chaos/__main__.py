"""Kill and freeze a fleet, and restart its database, under load. Exit with 1 if any promise was broken."""

import argparse
import asyncio
import contextlib
import logging
import sys
import tempfile
import time
from pathlib import Path

from ilmek import get_thread
from ilmek_sql import SQLCheckpointer
from tests.chaos.audit import audit
from tests.chaos.fleet import Fleet
from tests.chaos.ledger import Ledger
from tests.chaos.workload import ORDER
from tests.support.postgres import PostgresServer


def read_options():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--database", choices=["postgres", "sqlite"], default="postgres", help="a throwaway one")
    parser.add_argument("--threads", type=int, default=2000, help="at least one for each fault")
    parser.add_argument("--processes", type=int, default=4, help="at least 2")
    parser.add_argument("--signals", type=int, default=200, help="half SIGKILL and half SIGSTOP")
    parser.add_argument("--restarts", type=int, default=5, help="of PostgreSQL; every other one is a crash")
    parser.add_argument("--lease", type=float, default=1.0, help="seconds")
    parser.add_argument("--seed", type=int, default=1, help="for the order and timing of the faults")
    parser.add_argument("--time-limit", type=float, default=900, help="seconds; threads left by then are stuck")
    parser.add_argument("--fencing", action=argparse.BooleanOptionalAction, default=True, help="off, it must fail")
    options = parser.parse_args()
    if options.processes < 2 or options.signals < 1 or options.threads < options.signals + options.restarts:
        parser.error("give at least 2 processes, 1 signal, and as many threads as signals and restarts")
    return options


async def chaos(options, url, server, directory):
    threads = [f"order-{number}" for number in range(options.threads)]
    path = directory / "ledger"
    async with SQLCheckpointer(url) as checkpointer:
        with (
            contextlib.closing(Ledger(path)) as ledger,
            Fleet(options, url, server, ledger, path) as fleet,
            contextlib.suppress(TimeoutError),
        ):
            async with asyncio.timeout(options.time_limit):
                await fleet.torment(threads)
                await fleet.settle(threads, checkpointer)
        ended = {thread: await get_thread(ORDER, thread_id=thread, checkpointer=checkpointer) for thread in threads}
        found = audit(fleet.notes, ended)
        found.violations["pauses left in the inbox"] = [pause.thread_id for pause in await checkpointer.pending()]
    found.violations["processes that died unasked"] = fleet.deaths
    found.figures = {name: fleet.counts[name] for name in ("kills", "freezes", "restarts")} | found.figures
    return found


def main():
    options, began = read_options(), time.monotonic()
    logging.getLogger("ilmek").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ilmek-chaos-")))
        server = stack.enter_context(PostgresServer()) if options.database == "postgres" else None
        url = server.url if server else f"sqlite:///{directory / 'threads.db'}"
        found = asyncio.run(chaos(options, url, server, directory))
    for name, count in {"seconds": round(time.monotonic() - began), **found.figures}.items():
        print(f"{count:7} {name}")
    for name, cases in found.violations.items():
        print(f"{len(cases):7} {name}" + (f": {cases[0]}" if cases else ""))
    failed = any(found.violations.values())
    print("FAILED" if failed else "passed")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
