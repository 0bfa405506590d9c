"""One call on a thread, from admission to its result."""

import asyncio
import logging
import random
import time
import uuid
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ilmek.aio import Shield, outlast, still_wanted
from ilmek.errors import ArgumentError
from ilmek.graphs.compiled import Graph
from ilmek.logs import log
from ilmek.metrics.instruments import current_metrics
from ilmek.results import Result
from ilmek.runtime.call.admission import Admission
from ilmek.runtime.call.refusals import lost_race, wait_for_fate
from ilmek.runtime.call.requests import Answer, Recover, Request, Verdict
from ilmek.runtime.call.second_messages import Enqueue, NextInput, with_if_busy
from ilmek.runtime.engine.execution import Execution
from ilmek.runtime.scope.emitter import Emitter
from ilmek.runtime.scope.handoffs import Turn
from ilmek.runtime.scope.load import Load
from ilmek.runtime.scope.options import Options, read_options
from ilmek.runtime.scope.scopes import RunScope
from ilmek.runtime.scope.tracing import current_tracer, span
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.leases.lease import Lease
from ilmek.runtime.thread.publishing.publisher import Publisher
from ilmek.runtime.thread.transitions import commit_draft
from ilmek.runtime.thread.views import result_of
from ilmek.runtime.thread.writer import Writer
from ilmek.storage.checkpointer import local_of
from ilmek.storage.details import details_of
from ilmek.storage.status import Work
from ilmek.storage.stopping.asking import tell_holder

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_LONGEST_BACKOFF = 2.0
_IN_TURN = Enqueue, NextInput


class Call:
    def __init__(
        self,
        graph: Graph[Any],
        request: Request,
        options: Mapping[str, Any],
        *,
        emitter: Emitter | None = None,
        submit: Turn | None = None,
    ) -> None:
        self._options = read_options(graph, options)
        if submit is not None and self._options.checkpointer is None:
            raise ArgumentError("submit hands the thread to another process, so it needs checkpointer=")
        if self._options.if_busy != "refuse":
            request = with_if_busy(request, self._options)
        self._graph = graph
        self._request = request
        self._emitter = self._stream = emitter
        self._submit = submit
        self._run_id = str(uuid.uuid4())
        self._tracer, self._metrics = current_tracer(), current_metrics()
        if self._metrics is not None and self._options.checkpointer is not None:
            self._metrics.gauges.watch(self._options.checkpointer, graph.name)
        self._admission = Admission(graph, request, self._options)
        self._execution: Execution | None = None
        self._cancelled = False
        self._claimed_at: float | None = None  # set if the lease was taken before this call
        self.draft: Draft | None = None  # as the call left it
        self.has_run = False  # for a request of `if_busy`: this call has run the input itself

    @property
    def options(self) -> Options:
        return self._options

    @property
    def input_number(self) -> int | None:
        """Set if this call stored its input to wait."""
        return self._request.number if isinstance(self._request, Enqueue) and self._admission.input_waits else None

    def run(self) -> Coroutine[Any, Any, Result[Any]]:
        return self._until_written() if self._tracer is None else self._traced(self._tracer)

    async def _traced(self, tracer: "Tracer") -> Result[Any]:
        name = self._graph.name
        with span(tracer, f"run {name}", graph=name, thread_id=self._options.thread_id, run_id=self._run_id) as current:
            result = await self._until_written()
            current.set_attribute("ilmek.status", result.status)
            return result

    async def _until_written(self) -> Result[Any]:
        """Start over whenever another call wrote first, after a random wait that spreads out a crowd of them."""
        started = time.monotonic()
        while (result := await self._try()) is None:
            await asyncio.sleep(random.uniform(0, min(time.monotonic() - started, _LONGEST_BACKOFF)))
        return result

    async def _try(self) -> Result[Any] | None:
        draft, verdict = await self._admission.decide()
        self.draft = draft
        if isinstance(self._request, _IN_TURN):  # its stream is for the input's own run
            self.has_run = verdict is Verdict.RUN and not self._admission.input_waits
            self.has_run &= isinstance(self._request, Enqueue) or "turn" in details_of(draft.row)
            self._emitter = self._stream if self.has_run else None
        if verdict is Verdict.NOTHING:
            self._start()
            return self._end(result_of(draft, self._run_id, now=draft.now() if draft.fork is None else None))
        # A write that is cut short may still commit. So on cancellation, ask the task to abort and wait for it.
        shield = Shield()
        task = shield.start(self._carry_out(draft, verdict, shield))
        try:
            await shield.ended
            result = task.result()
        except asyncio.CancelledError:
            self._cancelled = True
            self._abort()
            await outlast(task)
            if not task.cancelled():
                task.exception()  # marks it as seen; the cancellation is what the caller gets
            raise
        if self._execution is not None:
            if self._execution.failure is not None:
                raise self._execution.failure
            if result is not None and result.status == "aborted":
                raise asyncio.CancelledError
            if self._execution.answers_lost:
                raise lost_race(draft.row.thread_id, "withdrawn")
        elif result is not None and verdict is Verdict.STORE and not self._submit:
            await self._wait_for_fate(draft)
        return result

    async def _wait_for_fate(self, draft: Draft) -> None:
        request = self._request
        if isinstance(request, Answer) and request.is_eager and draft.store is not None and draft.status == "running":
            await wait_for_fate(draft, draft.store, request.answered)

    def _abort(self) -> None:
        if self._execution is not None:
            self._execution.abort()

    async def _carry_out(self, draft: Draft, verdict: Verdict, shield: Shield) -> Result[Any] | None:
        runs = verdict is Verdict.RUN and not self._submit
        claimed = self._claimed_at or time.monotonic()
        if not await self._commit(draft, verdict):
            return None
        if runs and self._graph.publish and draft.store is not None:
            draft.publisher = Publisher(draft.store, draft.row)
            self._emitter = self._emitter or Emitter(None)
            self._emitter.published = draft
        self._start(draft.row.request_id if runs else None)
        if not runs:
            waits = verdict is Verdict.STORE and draft.journal.pauses(draft.now())
            shield.end()
            return self._end(result_of(draft, self._run_id, "interrupted" if waits else None, now=draft.now()))
        request = self._request
        lease = Lease(draft, self._run_id, claimed, self._abort)
        run = RunScope(self._run_id, self._options, draft, lease, Writer(draft, lease), self._emitter, self._tracer)
        run.aborting, run.metrics = self._cancelled, self._metrics
        still_wanted.set(partial(_confirm, run))
        by_worker = isinstance(request, Recover) and request.max_crashes is not None
        if isinstance(request, Recover) and request.worker_slot is not None:
            run.load = Load(request.worker_slot)
        answered = request.answered if isinstance(request, Answer) else {}
        self._execution = Execution(run, answered, Work.HANDED_OFF if by_worker else Work.ABORTED)
        await self._execution.run()
        result = self._execution.result
        if result is not None and result.status == "queued" and not draft.head.tasks and type(request) is not Recover:
            # Its own work has ended. The thread is queued for other calls' inputs.
            result = replace(result, status="cancelled" if run.stop.is_asked else "done")
        shield.end()
        return self._end(result)

    async def _commit(self, draft: Draft, verdict: Verdict) -> bool:
        request_id = self._admission.request_id
        if self._submit and self._admission.input_waits:
            self._submit.stage_for_input(draft)
            if verdict is Verdict.RUN:  # `discard` has dropped the work before the inputs
                return await commit_draft(draft, Work.HANDED_OFF, request_id=request_id)
        if verdict is Verdict.STORE and isinstance(self._request, Enqueue) and draft.store is not None:
            if is_stored := await commit_draft(draft, self._request.work, request_id=request_id):
                tell_holder(local_of(draft.store), draft.row)
            return is_stored
        if verdict is Verdict.STORE:
            if self._submit:
                self._submit.stage_for_answer(draft)
            return await commit_draft(draft, request_id=request_id)
        if verdict is Verdict.GIVE_UP:
            error = (
                f"its process crashed or froze {draft.row.crashes} times in a row with no progress; "
                "mend the node, then call recover"
            )
            log(logging.ERROR, "giving up on a thread: %s", error, thread_id=draft.row.thread_id, run_id=self._run_id)
            return await commit_draft(draft, Work.FAILED, error=error, request_id=request_id)
        if self._submit:
            self._submit.stage(draft)
            return await commit_draft(draft, Work.HANDED_OFF, request_id=request_id, due_at=self._submit.due_at(draft))
        return await commit_draft(draft, Work.CLAIMED, lease=self._run_id, request_id=request_id)

    def _start(self, request_id: str | None = None) -> None:
        if self._emitter is not None:
            self._emitter.start(self._run_id, self._options.thread_id, request_id)

    def _end(self, result: Result[Any] | None) -> Result[Any] | None:
        if self._emitter is not None:
            if result is not None and result.pending:
                self._emitter.emit("interrupt", (), pending=result.pending)
            self._emitter.emit("run_end", (), status=result.status if result else "error", result=result)
        return result


async def _confirm(run: RunScope) -> None:
    """A sync function had to queue for an OS thread. Meanwhile the run may have lost its lease or been aborted."""
    await run.lease.confirm(afresh=True)
    if run.aborting:
        raise asyncio.CancelledError
