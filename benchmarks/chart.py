"""The chart in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed import Figures, speed_up
from benchmarks.workloads import SIZES

_SERIES = {"postgres": ("PostgreSQL", "#2f5d8a"), "sqlite": ("SQLite", "#d99a2b")}


def draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (backend, (label, colour)) in zip((-0.2, 0.2), _SERIES.items(), strict=True):
        ratios = [speed_up(figures, backend, workload) or 0 for workload in SIZES]
        bars = axes.barh([row + offset for row in range(len(SIZES))], ratios, height=0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(SIZES)), [name.replace("_", "-") for name in SIZES])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("times as fast as the faster of LangGraph and DBOS (dashed: equal)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=120, metadata={"Software": None})
