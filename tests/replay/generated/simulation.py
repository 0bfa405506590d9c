"""An event loop whose time moves only when nothing else can, so that no outcome depends on the machine's load."""

import asyncio
import itertools
import selectors
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ilmek import aio
from ilmek.storage import DetailedRows
from ilmek_sql import SQLCheckpointer
from tests.faults.tap import Tap
from tests.support.clock import own_time_functions


class _Selector(selectors.SelectSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        loop = self._loop
        assert timeout is not None, "nothing can ever happen"
        loop.now += timeout or loop.tick
        return []


class _Task(asyncio.Task):
    """A set of these has the same order in every run of a test."""

    def __init__(self, loop, coroutine, **options):
        self._number = next(loop.task_numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._number


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Also the pool for sync steps, which call `block` in place of `time.sleep`."""

    def __init__(self):
        self.now = 1000.0
        self.tick = 0.0  # what one pass of the loop costs
        self._blocked = 0.0
        self.task_numbers = itertools.count()
        super().__init__(_Selector(self))
        self.set_task_factory(_Task)

    def time(self):
        return self.now

    def block(self, seconds):
        self._blocked += seconds

    def submit(self, fn, *args):
        job, self._blocked = Future(), 0.0
        job.set_running_or_notify_cancel()
        try:
            end, outcome = job.set_result, fn(*args)
        except Exception as error:
            end, outcome = job.set_exception, error
        self.call_later(self._blocked, end, outcome)
        return job


@contextmanager
def simulation():
    """A runner on a `SimulatedLoop`, with this process's clocks following it."""
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner(loop_factory=SimulatedLoop))
        loop, epoch = runner.get_loop(), time.time_ns()
        stack.enter_context(patch.object(aio, "_pool", lambda pid: loop))
        stack.enter_context(patch.object(time, "monotonic", loop.time))
        stack.enter_context(patch.object(time, "monotonic_ns", lambda: round(loop.now * 1e9)))
        stack.enter_context(patch.object(time, "time_ns", lambda: epoch + round((loop.now - 1000) * 1e9)))
        yield runner


class _RealLoop(asyncio.SelectorEventLoop):
    time = staticmethod(time.monotonic)


class _Instant(Tap):
    """A real database, on a loop of its own. The simulation stands still during each call."""

    def __init__(self, backend, loop, postgres):
        super().__init__(backend)
        self._loop, self._postgres = loop, postgres

    def extensions(self):
        return (DetailedRows(),)

    async def _forward(self, name, args, kwargs):
        if self._postgres:
            self._postgres.execute(f"UPDATE test_clock.time SET microseconds = {time.time_ns() // 1000}")
        return self.wait_for(super()._forward(name, args, kwargs))

    def wait_for(self, call):
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


@contextmanager
def simulated_database(url):
    """Use it inside `simulation`, whose time becomes the database's."""
    with ExitStack() as stack:
        postgres = stack.enter_context(own_time_functions(url)) if url.startswith("postgres") else None
        if postgres:
            postgres.execute("CREATE UNLOGGED TABLE test_clock.time AS SELECT 0::bigint AS microseconds")
            for name in ("statement_timestamp", "clock_timestamp", "now"):
                postgres.execute(
                    f"CREATE FUNCTION test_clock.{name}() RETURNS timestamptz LANGUAGE sql STABLE AS $$"
                    " SELECT 'epoch'::timestamptz + microseconds * interval '1 microsecond' FROM test_clock.time $$"
                )
        loop = _RealLoop()
        stack.callback(loop.close)
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        database = _Instant(SQLCheckpointer(url), loop, postgres)
        stack.callback(lambda: database.wait_for(database.backend.aclose()))
        yield database
