"""Today's code beside the release. Two processes take turns, so that each ratio is of two neighbouring moments."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import database, print_table
from benchmarks.workloads import check
from tests.compatibility import release
from tests.support.forking import ROOT
from tests.support.postgres import PostgresServer

# Two processes of the same code can differ by a tenth, so each side has several.
_PROCESSES, _PAIRS = 3, 8
# Short, so that the machine's speed changes little within a pair.
_SIZES = {"loop": 200, "steps": 200, "fan_out": 500, "approval": 30, "chat": 60}
_SERVE = "import sys; sys.path.{}; from benchmarks.engines.serving import main; main(sys.argv[2])"

Measure = Callable[[str], float]


@contextmanager
def _process(server: PostgresServer, backend: str, *, is_release: bool) -> Iterator[Measure]:
    """Gives a function from a workload to the milliseconds for one unit of it."""
    # Last on the path, the checkout gives the release its workloads and cannot give it `ilmek`.
    python, code = (release.PYTHON, "append(sys.argv[1])") if is_release else (sys.executable, "insert(0, sys.argv[1])")
    with database(server, backend) as url:
        command, pipe = [python, "-I", "-c", _SERVE.format(code), ROOT, url or ""], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            source = Path(process.stdout.readline().strip())
            check(source.is_relative_to(release.ENVIRONMENT if is_release else ROOT / "ilmek"), True)

            def measure(workload: str) -> float:
                print(workload, _SIZES[workload], file=process.stdin, flush=True)
                return float(process.stdout.readline()) / _SIZES[workload] * 1000

            yield measure


def _take_turns(old: Measure, new: Measure, workload: str) -> list[tuple[float, float]]:
    pairs = []
    for number in range(_PAIRS + 1):
        times = {each: each(workload) for each in ((old, new) if number % 2 else (new, old))}
        pairs.append((times[old], times[new]))
    return pairs[1:]  # the first is a warm-up


def _summary(pairs: list[tuple[float, float]]) -> list[str]:
    olds, news = zip(*pairs, strict=True)
    low, middle, high = statistics.quantiles([after / before for before, after in pairs])
    medians = [f"{statistics.median(times):.3g}" for times in (olds, news)]
    return [*medians, f"{middle:.2f}", f"{low:.2f} to {high:.2f}", f"{sum(news) / sum(olds):.2f}"]


def report(server: PostgresServer, backends: Sequence[str], workloads: Sequence[str]) -> None:
    if not release.is_in_history():
        raise SystemExit(f"commit {release.COMMIT} is not in this checkout's history: git fetch --unshallow")
    release.install()
    rows = []
    for backend in backends:
        pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in workloads}
        for _ in range(_PROCESSES):
            with _process(server, backend, is_release=True) as old, _process(server, backend, is_release=False) as new:
                for name in workloads:
                    pairs[name] += _take_turns(old, new, name)
        rows += [[backend, name.replace("_", "-"), *_summary(pairs[name])] for name in workloads]
    ratios = ["Today over it: median pair", "middle half of the pairs", "all pairs added up"]
    print_table(["Database", "Workload", f"{release.COMMIT}, ms", "Today, ms", *ratios], rows)
