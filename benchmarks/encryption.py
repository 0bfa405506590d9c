"""What `keys` add to each workload."""

import gc
import os
import statistics
from collections.abc import Sequence

from benchmarks.engines.ilmek import Engine
from benchmarks.harness import database, in_new_process, print_table
from benchmarks.workloads import SETTLING_STEPS, SIZES
from ilmek_sql import SQLCheckpointer
from tests.support.postgres import PostgresServer

_PAIRS_IN_A_ROUND = 3
_WARM_UP = 20


async def measure(plain_url: str, keyed_url: str, workloads: Sequence[str], pairs: int) -> dict[str, list[float]]:
    """Medians: milliseconds for each unit without keys and with them, and the ratio within a pair of runs."""
    plain, keyed, figures = Engine(plain_url), Engine(None), {}
    keyed.checkpointer = SQLCheckpointer(keyed_url, keys=[os.urandom(32)])
    async with plain, keyed:
        for engine in (plain, keyed):
            await engine.steps(SETTLING_STEPS)
        for name in workloads:
            times: dict[Engine, list[float]] = {plain: [], keyed: []}
            for engine in times:
                await getattr(engine, name)(_WARM_UP)
            for pair in range(pairs):
                for engine in (plain, keyed) if pair % 2 else (keyed, plain):
                    gc.collect()  # or a full collection may keep falling on the same side
                    times[engine].append(await getattr(engine, name)(SIZES[name]) / SIZES[name] * 1000)
            ratios = [ours / base for base, ours in zip(*times.values(), strict=True)]
            figures[name] = list(map(statistics.median, (*times.values(), ratios)))
    return figures


def report(server: PostgresServer, rounds: int, backends: Sequence[str], workloads: Sequence[str]) -> None:
    rows = []
    for backend in backends:
        if backend != "memory":
            with database(server, backend) as plain_url, database(server, backend) as keyed_url:
                figures = in_new_process(measure, plain_url, keyed_url, workloads, rounds * _PAIRS_IN_A_ROUND)
            for name, (plain, keyed, ratio) in figures.items():
                rows.append([backend, name.replace("_", "-"), f"{plain:.3g}", f"{keyed:.3g}", f"{ratio - 1:+.0%}"])
    print_table(["Database", "Workload", "Plain, ms", "With keys, ms", "Cost"], rows)
