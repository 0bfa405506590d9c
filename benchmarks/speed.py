"""ilmek beside its peers and the floor."""

import gc
import importlib
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.harness import bytes_on_disk, database, in_new_process, print_table
from benchmarks.workloads import MESSAGE_BYTES, SETTLING_STEPS, SIZES
from tests.support.postgres import PostgresServer

ENGINES = ("ilmek", "langgraph", "dbos", "floor")
PEERS = ("langgraph", "dbos")
_WARM_UP = 20

Figures = dict[tuple[str, str, str], float]  # by backend, workload and engine


async def measure(engine_name: str, url: str | None, workloads: Sequence[str]) -> dict[str, float]:
    """Milliseconds for each unit of each workload that the engine has, and what chat stores for each byte of text."""
    figures = {}
    async with importlib.import_module(f"benchmarks.engines.{engine_name}").Engine(url) as engine:
        await engine.steps(SETTLING_STEPS)
        for name in workloads:
            if workload := getattr(engine, name, None):
                await workload(_WARM_UP)
                before = bytes_on_disk(url) if url else 0
                gc.collect()  # or a full collection, longer than some workloads, falls on the same one in every round
                figures[name] = await workload(SIZES[name]) / SIZES[name] * 1000
                if name == "chat" and url:
                    figures["stored"] = (bytes_on_disk(url) - before) / (SIZES[name] * 2 * MESSAGE_BYTES)
    return figures


def compare(
    server: PostgresServer, rounds: int, backends: Sequence[str], engines: Sequence[str], workloads: Sequence[str]
) -> Figures:
    """Medians. The engines take turns in each round, so that a slow minute of the machine falls on all of them."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for backend in backends:
            for engine in engines:
                if backend != "memory" or engine in ("ilmek", "langgraph"):
                    with database(server, backend) as url:
                        for name, figure in in_new_process(measure, engine, url, workloads).items():
                            samples[backend, name, engine].append(figure)
    return {key: statistics.median(values) for key, values in samples.items()}


def speed_up(figures: Figures, backend: str, workload: str) -> float | None:
    peers = [figures[key] for peer in PEERS if (key := (backend, workload, peer)) in figures]
    ours = figures.get((backend, workload, "ilmek"))
    return min(peers) / ours if peers and ours else None


def report(figures: Figures) -> None:
    rows = []
    for backend, workload in dict.fromkeys(key[:2] for key in figures if key[1] != "stored"):
        times = [figures.get((backend, workload, engine)) for engine in ENGINES]
        ours, floor = times[0], times[-1]
        ratios = [speed_up(figures, backend, workload), ours / floor if ours and floor else None]
        cells = [f"{time:.3g}" if time else "" for time in times] + [f"{r:.2f}×" if r else "" for r in ratios]
        rows.append([backend, workload.replace("_", "-"), *cells])
    print_table(["Database", "Workload", *(f"{name}, ms" for name in ENGINES), "Faster by", "Of the floor"], rows)
    stored = [
        [backend, engine, f"{ratio:.2f}×"] for (backend, name, engine), ratio in figures.items() if name == "stored"
    ]
    print_table(["Database", "Engine", "Chat's bytes on disk, against its text"], stored)


def report_imports(rounds: int = 9) -> None:
    samples = defaultdict(list)
    for _ in range(rounds):
        for module in ("ilmek", "langgraph.graph"):
            code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
            samples[module].append(float(subprocess.check_output([sys.executable, "-c", code])) * 1000)
    ours, theirs = map(statistics.median, samples.values())
    row = [f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
    print_table(["import ilmek, ms", "import langgraph.graph, ms", "Ratio"], [row])
