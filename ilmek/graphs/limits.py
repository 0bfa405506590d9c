"""Bounds on the runs that workers hold or start."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from ilmek.arguments import checked_count, checked_name, checked_seconds
from ilmek.errors import ArgumentError, LimitError

_MOST_LIMITS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Limit:
    """All workers together hold at most `concurrency` runs of the graph, and start at most `rate` in any `period`.

    With `per`, that goes for each value of this label, and threads without the label share one value.
    """

    concurrency: int | None = None
    rate: int | None = None
    period: float | timedelta | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        if (self.rate is None) != (self.period is None):
            raise ArgumentError("a Limit's rate and period go together, as in Limit(rate=100, period=60)")
        if self.concurrency is None and self.rate is None:
            raise ArgumentError("a Limit needs concurrency=, or rate= and period=")
        if self.concurrency is not None:
            checked_count(self.concurrency, "a Limit's concurrency")
        if self.rate is not None:
            checked_count(self.rate, "a Limit's rate")
            checked_seconds(self.period, "a Limit's period", least=0.001)
        if self.per is not None:
            checked_name(self.per, "per, which names one label,")


def checked_limits(limits: object) -> tuple[Limit, ...]:
    given = tuple(limits) if isinstance(limits, Iterable) else (limits,)
    if not all(isinstance(limit, Limit) for limit in given):
        raise ArgumentError('limits takes a list such as [Limit(concurrency=5, per="tenant")]')
    if len(given) > _MOST_LIMITS:
        raise LimitError(f"a graph has at most {_MOST_LIMITS} limits, not {len(given):,}; per= covers every value")
    return given
