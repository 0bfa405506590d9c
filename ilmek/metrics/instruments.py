"""What this process counts and times: its runs, steps and takeovers."""

import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from ilmek.metrics.gauges import Gauges

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

T = TypeVar("T")

# Seconds. The SDK's default buckets suit milliseconds.
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self, provider: "MeterProvider") -> None:
        meter = provider.get_meter("ilmek")
        self.gauges = Gauges(meter)
        self._runs = meter.create_counter("ilmek.runs", "{run}", "Runs that have ended")
        self._run_times = meter.create_histogram(
            "ilmek.run.duration", "s", "From a run's claim to its release", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._steps = meter.create_counter("ilmek.steps", "{attempt}", "Calls of steps' functions that have ended")
        self._step_times = meter.create_histogram(
            "ilmek.step.duration", "s", "From such a call to its commit", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._takeovers = meter.create_counter("ilmek.takeovers", "{lease}", "Lapsed leases that were taken away")

    def count_run(self, graph: str, status: str, failure: BaseException | None, seconds: float) -> None:
        attributes = {"ilmek.graph": graph, "ilmek.status": status}
        if failure is not None:
            attributes["error.type"] = type(failure).__qualname__
        self._runs.add(1, attributes)
        self._run_times.record(seconds, attributes)

    async def time_step(self, graph: str, node: str, fn: object, attempt: Callable[[], Awaitable[T]]) -> T:
        """By its function's name and not its key, which may hold an id."""
        name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)  # `func` is that of a `partial`
        attributes, began = {"ilmek.graph": graph, "ilmek.node": node, "ilmek.function": name}, time.monotonic()
        try:
            return await attempt()
        except BaseException as error:
            attributes["error.type"] = type(error).__qualname__
            raise
        finally:
            self._steps.add(1, attributes)
            self._step_times.record(time.monotonic() - began, attributes)

    def count_takeover(self, graph: str) -> None:
        self._takeovers.add(1, {"ilmek.graph": graph})


_by_provider: "dict[MeterProvider, Metrics]" = {}
_making = threading.Lock()  # of two gauges with one name, the SDK keeps the first


def current_metrics() -> Metrics | None:
    """`None` unless the application has set a provider. One that has not imported OpenTelemetry pays one lookup."""
    if "opentelemetry.metrics" not in sys.modules:
        return None
    from opentelemetry import metrics

    provider = metrics.get_meter_provider()
    if type(provider).__module__.startswith("opentelemetry.metrics."):  # the API's own providers record nothing
        return None
    if provider not in _by_provider:
        with _making:
            _by_provider[provider] = _by_provider.get(provider) or Metrics(provider)
    return _by_provider[provider]
