"""One call on a thread, from admission to its result."""

import asyncio
import logging
import random
import time
import uuid
from collections.abc import Mapping
from typing import Any

from ilmek.errors import ArgumentError
from ilmek.graphs.compiled import Graph
from ilmek.logs import log
from ilmek.results import Result
from ilmek.runtime.admission import Admission
from ilmek.runtime.emitter import Emitter
from ilmek.runtime.execution import Execution
from ilmek.runtime.frames import Shared
from ilmek.runtime.lease import Lease
from ilmek.runtime.ledger import Ledger
from ilmek.runtime.options import read_options
from ilmek.runtime.requests import Answer, Recover, Request, Verdict
from ilmek.runtime.tasks import outlast
from ilmek.runtime.tracing import NO_SPAN, current_tracer, span
from ilmek.storage.listings import Status

_LONGEST_BACKOFF = 2.0


class Call:
    def __init__(
        self,
        graph: Graph[Any],
        request: Request,
        options: Mapping[str, Any],
        *,
        emitter: Emitter | None = None,
        submit: bool = False,
    ) -> None:
        self._options = read_options(graph, options)
        if submit and self._options.checkpointer is None:
            raise ArgumentError("submit hands the thread to another process, so it needs checkpointer=")
        self._graph = graph
        self._request = request
        self._emitter = emitter
        self._submit = submit
        self._run_id = str(uuid.uuid4())
        self._tracer = current_tracer()
        self._admission = Admission(graph, request, self._options)
        self._execution: Execution | None = None
        self._cancelled = False

    async def run(self) -> Result[Any]:
        tracer, name = self._tracer, self._graph.name
        ids = {"graph": name, "thread_id": self._options.thread_id, "run_id": self._run_id}
        with span(tracer, f"run {name}", **ids) if tracer else NO_SPAN as current:
            result = await self._until_written()
            if current is not None:
                current.set_attribute("ilmek.status", result.status)
            return result

    async def _until_written(self) -> Result[Any]:
        """Another call may write between this one's read and its write. A crowd of them spreads out."""
        started = time.monotonic()
        while (result := await self._try()) is None:
            await asyncio.sleep(random.uniform(0, min(time.monotonic() - started, _LONGEST_BACKOFF)))
        return result

    async def _try(self) -> Result[Any] | None:
        ledger, verdict = await self._admission.decide()
        if verdict is Verdict.NOTHING:
            self._start()
            return self._end(ledger.result(self._run_id, now=ledger.now() if ledger.fork_seq is None else None))
        # A write that is cut short may still commit. So cancellation is passed on as a request to stop, and waits.
        task = asyncio.create_task(self._carry_out(ledger, verdict))
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            self._cancelled = True
            self._stop()
            await outlast(task)
            if not task.cancelled():
                task.exception()  # the cancellation comes first
            raise
        if self._execution is not None:
            if self._execution.failure is not None:
                raise self._execution.failure
            if result is not None and result.status == "aborted":
                raise asyncio.CancelledError
        return result

    def _stop(self) -> None:
        if self._execution is not None:
            self._execution.stop()

    async def _carry_out(self, ledger: Ledger, verdict: Verdict) -> Result[Any] | None:
        runs = verdict is Verdict.RUN and not self._submit
        claimed = time.monotonic()
        if not await self._commit(ledger, verdict):
            return None
        self._start()
        if not runs:
            waits = verdict is Verdict.STORE and ledger.journal.pauses(ledger.now())
            return self._end(ledger.result(self._run_id, "interrupted" if waits else None, now=ledger.now()))
        request = self._request
        lease = Lease(ledger, self._run_id, claimed, self._stop)
        shared = Shared(self._run_id, self._options, ledger, lease, self._emitter, self._tracer)
        shared.stopping = self._cancelled
        by_worker = isinstance(request, Recover) and request.max_crashes is not None
        answered = request.tokens if isinstance(request, Answer) else set()
        self._execution = Execution(shared, answered, "queued" if by_worker else "aborted")
        await self._execution.run()
        return self._end(self._execution.result)

    async def _commit(self, ledger: Ledger, verdict: Verdict) -> bool:
        status: Status
        lease = error = None
        if verdict is Verdict.RUN:
            status, lease = ("queued", None) if self._submit else ("running", self._run_id)
        elif verdict is Verdict.STORE:
            status, lease = ledger.status, ledger.row.lease
            error = ledger.row.error if status == "error" else None
        else:
            status = "error"
            error = (
                f"its process crashed or froze {ledger.row.crashes} times in a row with no progress; "
                "mend the node, then call recover"
            )
            log(logging.ERROR, "giving up on a thread: %s", error, thread_id=ledger.row.thread_id, run_id=self._run_id)
        return await ledger.transition(status, lease=lease, error=error, request_id=self._admission.request_id)

    def _start(self) -> None:
        if self._emitter is not None:
            self._emitter.start(self._run_id, self._options.thread_id)

    def _end(self, result: Result[Any] | None) -> Result[Any] | None:
        if self._emitter is not None:
            if result is not None and result.pending:
                self._emitter.emit("interrupt", (), pending=result.pending)
            self._emitter.emit("run_end", (), status=result.status if result else "error", result=result)
        return result
