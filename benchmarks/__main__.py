"""Run the benchmarks on a throwaway PostgreSQL, and print Markdown tables."""

import argparse
import os
import platform
import sqlite3
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    agents,
    chart,
    claims,
    encryption,
    histories,
    jobs,
    profile,
    release,
    scale,
    speed,
    stopping,
    streams,
)
from benchmarks.harness import BACKENDS
from benchmarks.workloads import SIZES
from tests.support.postgres import PostgresServer

_NAMED = ("speed", "release", "import", "profile", "sizes", "agent-history", "agent", "streams", "stop")
PARTS = (*_NAMED, "jobs", "encryption", *claims.EXPERIMENTS, *scale.EXPERIMENTS)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the speed-ups into this file")
    for name, choices in (("parts", PARTS), ("backends", BACKENDS), ("engines", speed.ENGINES), ("workloads", SIZES)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    args = parser.parse_args()
    with PostgresServer() as server:
        [(postgres,)] = server.execute("SHOW server_version")
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, ", end="")
        print(f"PostgreSQL {postgres.split()[0]}, SQLite {sqlite3.sqlite_version}, ", end="")
        print(f"LangGraph {version('langgraph')}, DBOS {version('dbos')}\n")
        if "speed" in args.parts:
            figures = speed.compare(server, args.rounds, args.backends, args.engines, args.workloads)
            speed.report(figures)
            if args.chart:
                chart.draw(figures, args.chart)
        if "release" in args.parts:
            release.report(server, args.backends, args.workloads)
        if "import" in args.parts:
            speed.report_imports()
        if "profile" in args.parts:
            profile.report(server, args.backends, args.workloads)
        if "sizes" in args.parts:
            histories.report_sizes(server, args.backends)
        if "agent-history" in args.parts:
            histories.report_agent_turns(server, args.backends)
        if "agent" in args.parts:
            agents.report(server, args.rounds)
        if "streams" in args.parts:
            streams.report(server, args.rounds)
        if "stop" in args.parts:
            stopping.report(server, args.backends)
        if "encryption" in args.parts:
            encryption.report(server, args.rounds, args.backends, args.workloads)
        if "jobs" in args.parts:
            jobs.report(server, args.rounds)
        claims.report(server, args.backends, [part for part in args.parts if part in claims.EXPERIMENTS])
        if experiments := [part for part in args.parts if part in scale.EXPERIMENTS]:
            scale.report(server, args.backends, experiments)


if __name__ == "__main__":
    main()
