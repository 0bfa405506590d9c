"""Put a fleet and its database through faults, under load. Exit with 1 if any promise was broken."""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from ilmek import get_thread
from ilmek_sql import SQLCheckpointer
from tests.chaos.audit import audit
from tests.chaos.databases import DATABASES
from tests.chaos.extras import CREATE_BOOKINGS
from tests.chaos.faults import KINDS, Faults
from tests.chaos.fleet import Fleet
from tests.chaos.letters import audit_letters
from tests.chaos.limits import LIMITED, audit_limits
from tests.chaos.process import Settings
from tests.chaos.repairs import audit_repairs
from tests.chaos.trips import audit_trips
from tests.chaos.workload import ORDER
from tests.streams.support import all_stored, is_whole

_WAITING_PER_PROCESS = 20  # a pool with its renewals, twice over for a forked child


def read_options():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--database", choices=list(DATABASES), default="postgres", help="a throwaway one")
    parser.add_argument("--threads", type=int, default=10_000, help="at least one for each fault")
    parser.add_argument("--processes", type=int, default=4, help="at least 2")
    for kind, (count, meaning) in KINDS.items():
        parser.add_argument(f"--{kind}", type=int, default=count, help=meaning)
    parser.add_argument("--lease", type=float, default=1.5, help="seconds")
    parser.add_argument("--seed", type=int, default=1, help="for the order and timing of the faults")
    parser.add_argument("--time-limit", type=float, default=3600, help="seconds; threads left by then are stuck")
    parser.add_argument("--fencing", action=argparse.BooleanOptionalAction, default=True, help="off, it must fail")
    parser.add_argument("--encrypt", action="store_true", help="give every checkpointer a key")
    parser.add_argument("--evidence", type=Path, help="a folder for the notes and journal of each thread at fault")
    options = parser.parse_args()
    possible = DATABASES[options.database].faults
    options.plan = [kind for kind in KINDS if kind in possible for _ in range(getattr(options, kind))]
    if options.processes < 2 or not 1 <= len(options.plan) <= options.threads:
        parser.error("give at least 2 processes, 1 fault, and as many threads as faults")
    return options


async def chaos(options, database, directory):
    threads = [f"order-{number}" for number in range(options.threads)]
    keys = [os.urandom(32)] if options.encrypt else None
    settings = Settings(database.url, options.lease, options.fencing, directory / "ledger", options.time_limit, keys)
    chance, began = random.Random(options.seed), time.monotonic()
    chance.shuffle(options.plan)

    def report(done, under_way):
        if done % 50 == 0:
            print(f"{time.monotonic() - began:.0f} s: {done} faults, {under_way} threads under way", file=sys.stderr)

    database.execute(CREATE_BOOKINGS)
    async with SQLCheckpointer(database.url, keys=keys) as checkpointer:
        async with Fleet(settings, options.processes, database, chance) as fleet:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(options.time_limit):
                    async with asyncio.TaskGroup() as lasting:
                        faults = Faults(fleet, database, options.lease, chance, lasting)
                        await fleet.torment(threads, options.plan, faults, report)
                    await fleet.settle(threads, checkpointer)
        ended = {thread: await get_thread(ORDER, thread_id=thread, checkpointer=checkpointer) for thread in threads}
        found = audit(fleet.notes, ended, database.execute("SELECT thread, value FROM bookings"))
        await audit_trips(found, fleet.notes, checkpointer)
        await audit_letters(found, fleet.notes, checkpointer)
        await audit_repairs(found, fleet.notes, checkpointer)
        limited = await checkpointer.threads(graph=LIMITED.name, limit=100_000)
        audit_limits(found, fleet.notes, {each.thread_id: each.status for each in limited})
        if options.evidence:
            await keep_evidence(options.evidence, found, fleet.notes, checkpointer)
        found.violations["pauses left in the inbox"] = [pause.thread_id for pause in await checkpointer.pending()]
        found.violations["tags of closed pauses"] = database.execute(
            "SELECT name FROM ilmek_tags WHERE name NOT LIKE '%-%'"
        )
        [(found.figures["entries encrypted"],)] = database.execute(
            "SELECT count(*) FROM ilmek_journal WHERE substr(value, 1, 8) = '$ilmek1$'"
        )
        streams = {thread: await all_stored(checkpointer, thread) for thread in threads}
        found.figures["events stored"] = sum(map(len, streams.values()))
        found.violations["streams disordered or unended"] = [each for each in threads if not is_whole(streams[each])]
    found.violations["processes that died unasked"] = [*fleet.deaths, *fleet.children]
    piled_up = faults.most_waiting > _WAITING_PER_PROCESS * options.processes
    found.violations["connections piled up behind a lock"] = [faults.most_waiting] * piled_up
    counts = {kind: faults.counts[kind] for kind in KINDS}
    found.figures = counts | found.figures | {"connections behind a lock, at most": faults.most_waiting}
    return found


async def keep_evidence(folder, found, notes, checkpointer):
    folder.mkdir(parents=True, exist_ok=True)
    for thread in {case[0] for cases in found.violations.values() for case in cases[:10] if isinstance(case, tuple)}:
        row = (await checkpointer.read_thread(thread)).thread
        entries = await checkpointer.read_entries(row.uid) if row else []
        lines = [row, *entries, *(note for note in notes if note["thread"] == thread)]
        (folder / f"{thread}.txt").write_text("\n".join(map(str, lines)))


def main():
    options, began = read_options(), time.monotonic()
    logging.getLogger("ilmek").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory(prefix="ilmek-chaos-") as directory,
        DATABASES[options.database](Path(directory)) as database,
    ):
        found = asyncio.run(chaos(options, database, Path(directory)))
    for name, count in {"seconds": round(time.monotonic() - began), **found.figures}.items():
        print(f"{count:7} {name}")
    for name, cases in found.violations.items():
        print(f"{len(cases):7} {name}" + (f": {cases[:3]}" if cases else ""))
    failed = any(found.violations.values())
    print("FAILED" if failed else "passed")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
