"""A run from its claim to its release."""

import asyncio
import logging
from typing import Any

from ilmek.errors import InvalidAnswerError
from ilmek.results import Result
from ilmek.runtime.failures import summary_of
from ilmek.runtime.frames import Frame, Halt, Shared
from ilmek.runtime.ledger import new_tokens
from ilmek.runtime.superstep import Folded, Superstep, out_of_supersteps
from ilmek.runtime.timeline import IncompatibleSubgraphError
from ilmek.storage import journal as kinds
from ilmek.storage.listings import Status


class Execution:
    """Runs in an asyncio task of its own. `stop` cancels that task only while nodes run, never during a write."""

    def __init__(self, shared: Shared, answered: set[str], stopped_status: Status) -> None:
        self._shared = shared
        self._ledger = shared.ledger
        self._lease = shared.lease
        self._answered = answered
        self._stopped_status = stopped_status
        self._running_nodes: asyncio.Task[Any] | None = None
        self.result: Result[Any] | None = None
        self.failure: BaseException | None = None  # raised by the caller's task, since SystemExit here ends the loop

    def stop(self) -> None:
        if not self._shared.stopping:
            self._shared.stopping = True
            if self._running_nodes is not None:
                self._running_nodes.cancel()

    async def run(self) -> None:
        """The thread is already claimed."""
        self._lease.keep()
        try:
            await self._run_supersteps()
            self.result = self._ledger.result(self._shared.run_id)
            self._shared.log(logging.DEBUG, "run ended as %s", self._ledger.status)
        except Exception as error:
            self._shared.log(logging.INFO, "run stopped by %s", type(error).__name__)
            error.__context__ = error.__context__ or self.failure
            self.failure = error
        finally:
            await self._lease.close()

    async def _run_supersteps(self) -> None:
        shared, ledger, timeline = self._shared, self._ledger, self._ledger.timeline
        remaining = shared.options.recursion_limit
        while timeline.tasks:
            if not remaining:
                self.failure = out_of_supersteps(timeline, shared)
                await self._release(Halt())
                return
            shared.waking = None
            superstep = Superstep(Frame(shared, timeline.head.superstep, remaining - 1), timeline)
            folded = await self._run_nodes(superstep)
            await self._lease.settle()
            if folded is None:
                if await self._release(superstep.halt, superstep.failed_node):
                    return
                continue
            remaining -= 1
            ledger.begin_superstep(*folded, completed=True)
            if timeline.tasks:
                await self._lease.commit_superstep()
                self._announce_superstep()
        committing = bool(ledger.checkpoints)
        while not await self._lease.transition("done"):
            pass
        if committing:
            self._announce_superstep()

    async def _run_nodes(self, superstep: Superstep) -> Folded | None:
        if self._shared.stopping:
            return None
        task = self._running_nodes = asyncio.current_task()
        try:
            return await superstep.run()
        except asyncio.CancelledError:
            self._shared.stopping = True
            while task is not None and task.uncancel():
                pass
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = error
        finally:
            self._running_nodes = None
        return None

    async def _release(self, halt: Halt, failed_node: str | None = None) -> bool:
        """Store how the pass ended and let the thread go. False means that the last answer came meanwhile: go on."""
        ledger, failure = self._ledger, self.failure
        marked = self._record(halt)
        error = None
        if failure is not None:
            self._shared.log(logging.INFO, "run failed with %s", type(failure).__name__, node=failed_node)
            error = summary_of(failure) + (f' (in node "{failed_node}")' if failed_node else "")
        # If the pauses that held a task back have gone, it can run.
        go_on = self._shared.waking is not None and self._shared.waking.paused
        while True:
            status: Status
            if isinstance(failure, IncompatibleSubgraphError) and self._stopped_status == "queued":
                status, error = "queued", None  # left for a worker whose code can load that subgraph
            elif failure is not None:
                status = "error"
            elif self._shared.stopping:
                status = self._stopped_status
            elif ledger.journal.pauses():
                status = "interrupted"
            else:
                status = "running" if go_on else "sleeping"
            if await self._lease.transition(status, error):
                break
            go_on = True
        if marked and (emitter := self._shared.emitter):
            emitter.emit("checkpoint", (), checkpoint_id=ledger.checkpoint_id)
        for _, wait in halt.waits.values():
            if wait.token in self._answered and self.failure is None:
                self.failure = InvalidAnswerError(f'pause "{wait.id}" is open again: {wait.rejected}')
        return status != "running"

    def _record(self, halt: Halt) -> bool:
        """Stage the halt, and say whether that made a checkpoint."""
        ledger, now = self._ledger, self._ledger.now()
        waits = sorted(halt.waits.items(), key=lambda item: item[1][1].order)
        for token, (slot, (kind, wait)) in zip(new_tokens(len(waits)), waits, strict=True):
            if kind == kinds.PAUSE and not wait.token:
                wait = wait.opened(token, now)  # the time to answer starts when the question can be seen
            elif wait.token in self._answered:
                wait = wait._replace(rejected_request=self._shared.options.request_id)
            ledger.record(*slot, kind, wait.dump())
        for task in halt.tasks:
            ledger.record(task, kinds.OUTCOME, kinds.HALTED)
        # A fork from here must have the steps that siblings have taken since the last such checkpoint.
        marks = bool(ledger.journal.open) and ledger.journal.last != ledger.timeline.head.last_entry
        if marks:
            ledger.mark()
        return marks

    def _announce_superstep(self) -> None:
        if emitter := self._shared.emitter:
            emitter.emit("state", (), state=self._ledger.timeline.values.view() if emitter.wants("state") else None)
            emitter.emit("checkpoint", (), checkpoint_id=self._ledger.checkpoint_id)
