"""The four calls that work on a thread, and the `Run` that each gives."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Generator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Generic, Unpack

from ilmek.aio import Wrapped, start_task
from ilmek.errors import ArgumentError
from ilmek.events import Event
from ilmek.graphs.compiled import Graph, S
from ilmek.results import Result
from ilmek.runtime.call.call import Call
from ilmek.runtime.call.claimed import ClaimedCall
from ilmek.runtime.call.requests import Answer, Recover, Request, Start
from ilmek.runtime.call.stream import EventStream
from ilmek.runtime.call.waiting import complete
from ilmek.runtime.scope.emitter import Emitter
from ilmek.runtime.scope.handoffs import checked_turn
from ilmek.runtime.scope.load import WorkerSlot
from ilmek.runtime.scope.options import RunOptions
from ilmek.storage.queue.holds import Claim


def run(graph: Graph[S], input: object = None, **options: Unpack[RunOptions]) -> "Run[S]":
    """Create the thread, or fold `input` into a finished one, and enter at `START`.

    With `if_busy`, input for an unfinished thread is stored, and runs in its turn.
    """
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


def recover_if_due(
    graph: Graph[S], max_crashes: int, worker_slot: WorkerSlot | None, **options: Unpack[RunOptions]
) -> "Run[S]":
    """A worker's `recover`: it leaves alone a thread that has failed or been taken since the worker listed it."""
    return Run(graph, Recover(max_crashes, worker_slot), options)


def recover_claimed(
    graph: Graph[S], max_crashes: int, worker_slot: WorkerSlot | None, claim: Claim, options: RunOptions
) -> Awaitable[Result[S]]:
    """The same for a thread that the worker holds already."""
    options = options | RunOptions(thread_id=claim.row.thread_id)
    return ClaimedCall(graph, Recover(max_crashes, worker_slot), options, claim).run()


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

    async def submit(self, *, priority: int = 0, delay: float | timedelta | None = None) -> Result[S]:
        """Validate and commit the call, and leave the thread `queued` for `recover` or a worker. Runs no node.

        Workers take higher priorities first, and leave the thread alone until `delay` has passed.
        """
        self._use()
        self.close()
        return await Call(*self._call, submit=checked_turn(priority, delay, self._call[2].get("checkpointer"))).run()

    @asynccontextmanager
    async def stream(self, *types: str) -> AsyncGenerator[AsyncIterator[Event], None]:
        """Run, and give the events live: all, or those of `types`. Leaving the block early cancels the run.

        A refusal is raised on entry, and a failure after `run_end`.
        """
        self._use()
        self.close()
        emitter = Emitter(types)
        events = EventStream(emitter, start_task(complete(*self._call, emitter)))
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
    return await complete(graph, request, options)
