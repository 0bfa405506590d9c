"""One pass of a node over its program, written as a user would write each part."""

import asyncio
import contextlib

from ilmek import InterruptTimeout, Retry, Stopped
from ilmek.runtime.node.context import attempt_of


class Declined(Exception):
    pass


EXPECTED = (Declined, TimeoutError, InterruptTimeout, Stopped)


def is_expected(error):
    return all(map(is_expected, error.exceptions)) if isinstance(error, ExceptionGroup) else isinstance(error, EXPECTED)


def shown(outcome):
    if isinstance(outcome, BaseExceptionGroup):
        return f"!{[shown(each) for each in outcome.exceptions]}"
    if isinstance(outcome, asyncio.CancelledError):
        return "!cancelled"
    return f"!{type(outcome).__name__}" if isinstance(outcome, BaseException) else str(outcome)


class Pass:
    """`seen` is the list that all branches share: how each part ended, in the order in which the node learnt it."""

    def __init__(self, ctx, witness):
        self.ctx, self.witness, self.world = ctx, witness, ctx.deps
        self.seen = []
        self.asked_after = {}  # for each pause, how much had been seen
        self.attempt = attempt_of(ctx)
        self._tasks = []

    @property
    def counts(self):
        """Not once the attempt is cancelling what is left of the node, nor in a dry pass."""
        return self.attempt.is_live and not self.attempt.run.dry and not self.attempt.cancelled_wait

    def see(self, name, outcome):
        if self.counts:
            self.seen.append((name, shown(outcome)))
            self.witness.compare(self)

    async def do(self, part, sagas=()):
        try:
            outcome = await getattr(self, f"_{part.kind}")(part, sagas, **part.options)
        except (Exception, asyncio.CancelledError) as error:
            # A task group cancels its tasks in no fixed order. Only an operation learns of that in its turn.
            if isinstance(error, Exception) or part.kind in ("step", "pause", "sleep", "call", "saga"):
                self.see(part.name, error)
            raise
        self.see(part.name, outcome)
        return outcome

    def _start(self, part, sagas):
        tasks = [asyncio.create_task(self.do(each, sagas), name=each.name) for each in part.parts]
        for task in tasks:
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._tasks += tasks
        return tasks

    def _step(self, part, sagas, *, seconds, failures, sync, timeout, backoff):
        effect = self.world.effect(self, part.name, seconds, failures, sync=sync, inside=sagas)
        retry = backoff and Retry(2, delay=backoff, max_delay=backoff)
        return self.ctx.step(part.name, effect, timeout=timeout, retry=retry)

    def _pause(self, part, sagas, *, eager, timeout):
        self.asked_after[part.name] = len(self.seen)
        return self.ctx.interrupt(self.witness.name, key=part.name, eager=eager, timeout=timeout)

    def _sleep(self, part, sagas, *, seconds):
        return self.ctx.sleep(part.name, seconds)

    async def _call(self, part, sagas, *, retries):
        return (await self.ctx.call(part.name, self.world.graphs[part.name])).log

    async def _sequence(self, part, sagas):
        for each in part.parts:
            await self.do(each, sagas)

    async def _try(self, part, sagas):
        try:
            return await self.do(part.parts[0], sagas)
        except Exception as error:
            if not is_expected(error):
                raise
            return await self.do(part.parts[1], sagas)

    async def _gather(self, part, sagas, *, return_exceptions):
        outcomes = await asyncio.gather(*self._start(part, sagas), return_exceptions=return_exceptions)
        return [shown(each) for each in outcomes]

    async def _as_completed(self, part, sagas):
        with contextlib.ExitStack() as stack:
            for task in (tasks := self._start(part, sagas)):
                stack.callback(task.cancel)
            for each in asyncio.as_completed(tasks):
                stack.callback(each.close)
                self.see(f"{part.name} next", await each)

    async def _wait(self, part, sagas, *, takes):
        waiting = self._start(part, sagas)
        try:
            while len(part.parts) - len(waiting) < takes and waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                waiting = [task for task in waiting if task not in done]
                self.see(f"{part.name} next", sorted(task.get_name() for task in done))
        finally:
            for task in waiting:
                task.cancel()

    async def _semaphore(self, part, sagas):
        semaphore = asyncio.Semaphore(len(part.parts) - 1)

        async def limited(each):
            async with semaphore:
                self.see(each.name + " admitted", None)
                return await self.do(each, sagas)

        return [shown(each) for each in await asyncio.gather(*map(limited, part.parts), return_exceptions=True)]

    async def _group(self, part, sagas, *, own_task):
        # Before Python 3.13, a group that fails leaves its task marked as cancelled, which fools a timeout around it.
        if own_task:
            return await asyncio.create_task(self._group(part, sagas, own_task=False))
        async with asyncio.TaskGroup() as group:
            for each in part.parts:
                group.create_task(self.do(each, sagas))
        return None

    async def _wait_for(self, part, sagas, *, seconds):
        return await asyncio.wait_for(self.do(part.parts[0], sagas), seconds)

    async def _timeout(self, part, sagas, *, seconds):
        async with asyncio.timeout(seconds):
            return await self.do(part.parts[0], sagas)

    async def _cancel(self, part, sagas, *, seconds, waits=True):
        [task] = self._start(part, sagas)
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            task.cancel()
        if waits:
            await asyncio.wait([task])
        if not task.done() or task.cancelled():
            raise TimeoutError
        return task.result()

    async def _hedge(self, part, sagas, *, seconds):
        """If the first part is slow, do the second meanwhile."""
        [task] = self._start(part._replace(parts=part.parts[:1]), sagas)
        try:
            if not (await asyncio.wait([task], timeout=seconds))[0]:
                await self.do(part.parts[1], sagas)
            return await task
        finally:
            task.cancel()

    async def _race(self, part, sagas, *, takes):
        def branch(each):
            is_bare = each.kind in ("pause", "sleep")
            return getattr(self, f"_{each.kind}")(each, sagas, **each.options) if is_bare else self.do(each, sagas)

        taken = []
        async with self.ctx.race({each.name: branch(each) for each in part.parts}) as race:
            async for name, value in race:
                self.see(f"{part.name} next", (name, value))
                taken.append(name)
                if len(taken) == takes:
                    break
        return taken

    async def _saga(self, part, sagas, *, undo_first, seconds, failures):
        def register(each):
            effect = self.world.effect(self, f"undo {each.name}", seconds, failures, undoes=part.name)
            saga.undo(f"undo {each.name}", effect)

        async with self.ctx.saga() as saga:
            for each in part.parts:
                if undo_first:
                    register(each)
                await self.do(each, (*sagas, part.name))
                if not undo_first:
                    register(each)
