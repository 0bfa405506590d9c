"""Races. Each branch is an asyncio task, ordered by `replay/turns.py`; leaving cancels those that are left."""

import asyncio
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeVar

from ilmek.aio import start_task
from ilmek.errors import ArgumentError, GraphError
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.blocks import Leaving, OpenRace, current_race
from ilmek.runtime.node.operations.mail.signals import Receipt, Taking
from ilmek.runtime.node.operations.waits import Pause, Question

K = TypeVar("K")


class Race(Generic[K]):
    """Use it as `async with ctx.race(...) as race`, and `async for name, value in race`."""

    def __init__(self, attempt: Attempt, branches: Mapping[K, Awaitable[Any]]) -> None:
        attempt.caller("a race", "race")
        self._attempt = attempt
        self._key = f"(race)#{len(attempt.keys.uses)}"
        self._open: OpenRace | None = None
        self._is_left = False
        self._unstarted: list[tuple[K, Awaitable[Any]]] = []
        self._running: dict[K, asyncio.Future[Any]] = {}
        self._finished: deque[tuple[K, asyncio.Future[Any]]] = deque()
        self._pauses: dict[asyncio.Future[Any], Pause | Taking] = {}  # branches that are just a pause or a receive
        self._changed = asyncio.Event()
        if not isinstance(branches, Mapping) or not branches:
            _close(branches if isinstance(branches, list | tuple | set) else [branches])
            raise ArgumentError('a race takes a dict of at least one branch, as in {"approved": ctx.interrupt(...)}')
        try:
            for name, branch in branches.items():
                self.add(name, branch)
        except ArgumentError:
            _close(branches.values())
            raise

    def add(self, name: K, branch: Awaitable[Any]) -> None:
        """Add a branch, such as a reminder. A name is free again once its branch has finished."""
        if not inspect.isawaitable(branch):
            raise ArgumentError(
                f"branch {name!r} of a race is a {type(branch).__name__}; give what ctx.step, ctx.interrupt, "
                "ctx.sleep, ctx.call or an async function returns, with no await before it"
            )
        if self._is_left or name in self._running:
            _close([branch])
            fix = "add it inside the block" if self._is_left else "give it another name"
            raise ArgumentError(
                f"branch {name!r} cannot join a race that {'is over' if self._is_left else 'has one so named'}; {fix}"
            )
        if self._open is None:
            self._unstarted.append((name, branch))
        else:
            token = current_race.set(self._open)
            try:
                future = start_task(branch) if asyncio.iscoroutine(branch) else asyncio.ensure_future(branch)
                self._running[name] = future
            finally:
                current_race.reset(token)
            future.add_done_callback(partial(self._on_finished, name))
            if isinstance(branch, Question):
                self._pauses[future], branch.pause.is_branch = branch.pause, True
            elif isinstance(branch, Receipt):
                self._pauses[future], branch.operation.is_branch = branch.operation, True

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise GraphError("this race was already entered; make another with ctx.race")
        self._open = OpenRace(self._attempt, current_race.get(), handed_at=len(self._attempt.keys.uses))
        self._attempt.parking.open_race(self._open)
        for name, branch in self._unstarted:
            self.add(name, branch)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[K, Any]:
        if self._open is None or self._is_left:
            _close(branch for _, branch in self._unstarted if self._open is None)
            raise GraphError("iterate over a race inside `async with ctx.race(...) as race`, which withdraws the rest")
        self._open.handed_at = None
        self._attempt.turns.stir()
        try:
            while not self._finished:
                if not self._running:
                    raise StopAsyncIteration
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._open.handed_at = len(self._attempt.keys.uses)
        name, future = self._finished.popleft()
        value = future.result()
        if pause := self._pauses.get(future):
            pause.acknowledge()
        return name, value

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._open is not None
        attempt, self._is_left = self._attempt, True
        self._open.handed_at, self._open.leaving = None, Leaving(error)
        rest, cancelled, numbers = list(self._running.values()), None, itertools.count(1)
        for future in rest:
            future.cancel()
        for future in (*(future for _, future in self._finished), *rest) if attempt.is_live else ():
            if future in self._pauses and future.done() and not future.cancelled() and not future.exception():
                self._pauses[future].withdraw_answer()
        try:
            while (
                attempt.is_live
                and not isinstance(error, GeneratorExit)
                and (rest := [each for each in rest if not each.done()])
            ):
                try:
                    await asyncio.wait(rest)
                except asyncio.CancelledError as cancellation:
                    attempt.keep_cancellation(self._key, next(numbers))
                    cancelled = cancellation
        finally:
            attempt.parking.races.remove(self._open)
            attempt.turns.stir()  # another branch may be parked, and have waited for this one to finish
        if cancelled:
            raise cancelled

    def _on_finished(self, name: K, future: "asyncio.Future[Any]") -> None:
        del self._running[name]
        if not future.cancelled():
            future.exception()  # keeps asyncio from logging a loser's failure as never retrieved
        self._finished.append((name, future))
        self._changed.set()


async def first_of(race: Race[K]) -> tuple[K, Any]:
    async with race:
        return await anext(race)


def _close(branches: Iterable[object]) -> None:
    for branch in branches:
        if isinstance(branch, Coroutine):
            branch.close()
