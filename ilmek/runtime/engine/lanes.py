"""Running a superstep's tasks side by side."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from ilmek.aio import outlast, start_task
from ilmek.graphs.routing import Task
from ilmek.runtime.scope.scopes import Halt, RunScope, TaskScope
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.paths import Address
from ilmek.storage.journal.waits import Wait

_WAVE = 50  # more at once would mostly keep the garbage collector busy
_TURNS_OF_A_QUICK_TASK = 8  # of the event loop; a lane that is free by then spares starting another

Planned = tuple[TaskScope, Task]


class Lanes:
    """A lane is an asyncio task that runs queued tasks one after another. Lanes start in waves of `_WAVE`.

    So a large fan-out never holds up the lease's renewal, and quick tasks are not all in memory at once. A task that
    has halted at an eager wait is queued again if that wait ends while others still run.
    """

    def __init__(self, run: RunScope, run_one: Callable[[TaskScope, Task], Awaitable[Halt | None]]) -> None:
        self._run = run
        self._run_one = run_one
        self._queue: deque[Planned] = deque()
        self._lanes: list[asyncio.Task[None]] = []
        self._busy = 0
        self._changed = asyncio.Event()
        self._halted: dict[str, Planned] = {}  # at an eager wait
        self._asleep: list[Planned] = []  # halted, and only a stop continues them

    async def run(self, runnable: list[Planned], halted: list[Planned], asleep: list[Planned]) -> None:
        queue, run = self._queue, self._run
        queue += runnable
        most = run.options.max_concurrency or len(runnable) + len(halted) + len(asleep)
        self._asleep += asleep
        run.stop.hearers[self] = None
        for planned in halted:
            self._listen(planned, Halt())
        try:
            while queue or self._busy:
                if wave := min(_WAVE, len(queue), most - self._busy):
                    self._busy += wave
                    self._lanes += [start_task(self._lane()) for _ in range(wave)]
                    for _ in range(_TURNS_OF_A_QUICK_TASK if queue else 1):
                        await asyncio.sleep(0)
                    if queue and run.draft.entries:  # start tasks no faster than their steps are committed
                        await run.writer.flush()
                else:
                    self._changed.clear()
                    await self._changed.wait()
        except asyncio.CancelledError:
            self._asleep.clear()
            queue.clear()
            for each in self._lanes:
                each.cancel()
            await outlast(*self._lanes)
            raise
        finally:
            del run.stop.hearers[self]
            for path in self._halted:
                run.listener.remove(path)
        for each in self._lanes:
            each.result()

    async def _lane(self) -> None:
        try:
            while self._queue:
                was_stopped = self._run.stop.is_asked
                if (halt := await self._run_one(*(planned := self._queue.popleft()))) is not None:
                    self._keep(planned, halt, missed_stop=self._run.stop.is_asked and not was_stopped)
                if self._queue:
                    await asyncio.sleep(0)
        except asyncio.CancelledError:  # the run is aborting, or has lost its lease
            self._queue.clear()
            raise
        finally:
            self._busy -= 1
            if not self._busy:
                self._changed.set()

    def _keep(self, planned: Planned, halt: Halt, *, missed_stop: bool) -> None:
        if missed_stop or (halt.eager and halt.is_outdated(self._run.draft.news)):
            self._queue.append(planned)
        elif halt.eager:
            self._listen(planned, halt)
        else:
            self._asleep.append(planned)

    def hear_stop(self) -> None:
        for planned in list(self._halted.values()):
            self._requeue(planned)
        self._queue += self._asleep
        self._changed.set()

    def _listen(self, planned: Planned, halt: Halt) -> None:
        if self._run.dry is None:
            self._halted[path := planned[0].path] = planned
            self._run.listener.add(path, _HaltedTask(halt, partial(self._requeue, planned)))
            self._run.listener.listen(path, halt.first_deadline())

    def _requeue(self, planned: Planned) -> None:
        del self._halted[path := planned[0].path]
        self._run.listener.remove(path)
        self._run.waking = None
        self._queue.append(planned)
        self._changed.set()


class _HaltedTask(NamedTuple):
    halt: Halt
    wake: Callable[[], None]

    def unstored_waits(self) -> dict[Address, tuple[str, Wait]]:
        return self.halt.take_eager_waits()

    def hear(self, entry: Entry) -> None:
        self.wake()
