"""The four calls that work on a thread, and the `Run` that each gives."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Generic, Unpack

from ilmek.errors import ArgumentError
from ilmek.events import Event
from ilmek.graphs.compiled import Graph, S
from ilmek.results import Result
from ilmek.runtime.call import Call
from ilmek.runtime.emitter import Emitter
from ilmek.runtime.options import RunOptions
from ilmek.runtime.requests import Answer, Recover, Request, Start
from ilmek.runtime.tasks import Wrapped, outlast


def run(graph: Graph[S], input: object = None, **options: Unpack[RunOptions]) -> "Run[S]":
    """Create the thread, or fold `input` into a finished one, and enter at `START`."""
    return Run(graph, Start(input), options)


def resume(graph: Graph[S], answer: object, **options: Unpack[RunOptions]) -> "Run[S]":
    """Answer the thread's only open pause, and continue."""
    return Run(graph, Answer(answer, keyed=False), options)


def resume_keyed(graph: Graph[S], answers: Mapping[str, object], **options: Unpack[RunOptions]) -> "Run[S]":
    """Answer pauses by token or id. The call that answers the last one continues the thread."""
    return Run(graph, Answer(answers, keyed=True), options)


def recover(graph: Graph[S], **options: Unpack[RunOptions]) -> "Run[S]":
    """Continue a thread that failed, is queued or has a timer due. Any other thread just gives its result."""
    return Run(graph, Recover(), options)


class Run(Wrapped[Result[S]], Generic[S]):
    """A call that has not begun. Use it once: await it, `stream` it or `submit` it."""

    def __init__(self, graph: Graph[S], request: Request, options: Mapping[str, Any]) -> None:
        self._call = (graph, request, options)
        self._used = False
        # Made now, so that Python warns about a run that is never awaited.
        super().__init__(_ilmek_run(*self._call))

    def __await__(self) -> Generator[Any, None, Result[S]]:
        self._use()
        return super().__await__()

    def send(self, value: Any) -> Any:
        self._used = True
        return super().send(value)

    async def submit(self) -> Result[S]:
        """Validate and commit the call, and leave the thread `queued` for `recover` or a worker. Runs no node."""
        self._use()
        self.close()
        return await Call(*self._call, submit=True).run()

    @asynccontextmanager
    async def stream(self, *types: str) -> AsyncGenerator[AsyncIterator[Event], None]:
        """Run, and give the events live: all, or those of `types`. Leaving the block early cancels the run.

        A refusal is raised on entry, and a failure after `run_end`.
        """
        self._use()
        self.close()
        emitter = Emitter(types)
        events = _Events(emitter, asyncio.create_task(Call(*self._call, emitter=emitter).run()))
        try:
            await events.begun()
            yield events
        finally:
            failure = await events.close()
        if failure is not None:
            raise failure

    def _use(self) -> None:
        if self._used:
            raise ArgumentError("this Run was already awaited, streamed or submitted; make the call again for another")
        self._used = True


async def _ilmek_run(graph: Graph[S], request: Request, options: Mapping[str, Any]) -> Result[S]:
    return await Call(graph, request, options).run()


class _Events(AsyncIterator[Event]):
    def __init__(self, emitter: Emitter, task: asyncio.Task[Any]) -> None:
        self._emitter = emitter
        self._task = task
        self._reported = False
        task.add_done_callback(lambda _: emitter.changed.set())

    async def begun(self) -> None:
        while not self._emitter.started:
            if self._task.done():
                self._task.result()
            await self._change()

    async def __anext__(self) -> Event:
        while not self._emitter.events:
            if self._task.done():
                # A node's own StopAsyncIteration would only end the loop, so it is raised on leaving the block.
                if not self._reported and (
                    self._task.cancelled() or not isinstance(self._task.exception(), StopAsyncIteration)
                ):
                    self._reported = True
                    self._task.result()
                raise StopAsyncIteration
            await self._change()
        return self._emitter.events.popleft()

    async def _change(self) -> None:
        self._emitter.changed.clear()
        await self._emitter.changed.wait()

    async def close(self) -> BaseException | None:
        """End the run, and give a failure that the reader left before seeing."""
        if not self._emitter.ended:
            self._task.cancel()
        await outlast(self._task)
        failure = None if self._task.cancelled() else self._task.exception()
        return None if self._reported else failure
