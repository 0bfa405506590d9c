"""One slot of a job queue, which runs whichever thread is next. The queue's own order then decides nothing."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ilmek.aio import outlast, start_chore, start_task
from ilmek.errors import StorageError
from ilmek.graphs.compiled import Graph
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.hints import due_topic
from ilmek.storage.listings import ThreadInfo, info_of
from ilmek.storage.queue.holds import Claim
from ilmek.workers.runner import Outcome, Runner, give_back
from ilmek.workers.slots import Lendable, Slots

_WORTH_WAITING = 0.05  # seconds; as after a claim that lost to another
_LONGEST_SEARCH = 1.0
_LENDING_POLL = 0.1
_BETWEEN_TURNS = 0.01


class Turn:
    """`after_run` is awaited for each thread that it has run, as it found it, also when the turn is cancelled."""

    def __init__(self, runner: Runner, after_run: Callable[[ThreadInfo], Awaitable[None]]) -> None:
        self.wait = math.inf
        """After a search that found nothing, the seconds until a thread may be ready, if that is known."""
        self._runner = runner
        self._after_run = after_run
        self._slots = Slots(1)
        self._runs: dict[asyncio.Task[Outcome], ThreadInfo] = {}

    async def __aenter__(self) -> "Turn":
        return self

    async def __aexit__(self, error: object, *details: object) -> None:
        try:
            if error is None:
                await self._finish()
        finally:
            for task in self._runs:
                task.cancel()
            await outlast(*self._runs)
            for info in self._runs.values():
                await self._after_run(info)

    def start(self, info: ThreadInfo) -> None:
        """This very thread, out of turn."""
        if task := self._runner.start(info, self._slots):
            self._runs[task] = info

    async def start_next(self) -> Claim | None:
        give_up = time.monotonic() + _LONGEST_SEARCH
        while not (claim := await self._claim()):
            if self.wait > _WORTH_WAITING or time.monotonic() > give_up:
                return None
            await asyncio.sleep(self.wait)
        slot = Lendable(self._slots)
        task = start_task(self._runner.run_claimed(claim, slot))
        task.add_done_callback(lambda _: slot.release())
        self._runs[task] = info_of(claim.before, claim.now)
        await asyncio.sleep(0)  # a task that is cancelled before it starts could not give its claim back
        return claim

    async def _claim(self) -> Claim | None:
        runner = self._runner
        assert runner.claimer is not None
        await runner.active.until_open()
        with self._slots.reserved() as room:
            claiming = start_task(runner.claimer.claim(await self._graphs_with_work(), room))
            try:
                claims, waits = await asyncio.shield(claiming)
            except asyncio.CancelledError:
                await outlast(claiming)
                if not claiming.cancelled() and claiming.exception() is None:
                    await give_back(*claiming.result().claims)
                raise
        self.wait = min(waits.values(), default=math.inf)
        return claims[0] if claims else None

    async def _graphs_with_work(self) -> list[Graph[Any]]:
        runner = self._runner
        if len(runner.graphs) == 1:
            return list(runner.graphs.values())
        return [
            runner.graphs[name]
            for name, seconds in (await runner.next_due(runner.graphs)).items()
            if seconds < _LONGEST_SEARCH
        ]

    async def _finish(self) -> None:
        """While its runs only back off, the slot runs other threads. It lets the queue's idle slots go first."""
        slots = self._slots
        while self._runs:
            if slots.has_room and slots.lent and self._runner.claimer is not None:
                ended, _ = await asyncio.wait(self._runs, timeout=_LENDING_POLL)
                with contextlib.suppress(StorageError):  # the runs will report it
                    if not ended and slots.has_room:
                        await self.start_next()
            elif not any(task.done() for task in self._runs):
                slots.freed.clear()
                await slots.freed.wait()
            for task in [task for task in self._runs if task.done()]:
                await self._after_run(self._runs.pop(task))


class Watch:
    """Asks for a turn when a thread becomes due. A job queue cannot say when its worker ends, so a watch runs out.

    `ask` says whether it could; if not, the watch ends there.
    """

    def __init__(self, store: Checkpointer, graphs: Iterable[str], ask: Callable[[], Awaitable[bool]]) -> None:
        self._hints = local_of(store).hints
        self._topics = [due_topic(name) for name in graphs]
        self._ask = ask
        self._task: asyncio.Task[None] | None = None
        self._until = 0.0

    def keep(self, seconds: float) -> None:
        self._until, task = time.monotonic() + seconds, self._task
        if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
            self._task = start_chore(self._watch())

    async def _watch(self) -> None:
        heard = asyncio.Event()
        with contextlib.ExitStack() as watches:
            for topic in self._topics:
                watches.enter_context(self._hints.watch(topic, heard.set))
            while (left := self._until - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(heard.wait(), left)
                    heard.clear()
                    if not await self._ask():
                        return
                    await asyncio.sleep(_BETWEEN_TURNS)
