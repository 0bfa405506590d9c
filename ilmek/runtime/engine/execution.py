"""A run from its claim to its release."""

import asyncio
import logging
import time
from typing import Any

from ilmek.errors import InvalidAnswerError
from ilmek.results import Result
from ilmek.runtime.engine.loop import SuperstepLoop
from ilmek.runtime.engine.subgraphs import run_subgraph
from ilmek.runtime.engine.superstep import Folded
from ilmek.runtime.node.failures.summaries import summary_of, traceback_of
from ilmek.runtime.scope.scopes import Blame, GraphScope, Halt, RunScope
from ilmek.runtime.thread.leases.takeovers import leave_to_others
from ilmek.runtime.thread.versions import IncompatibleSubgraphError
from ilmek.runtime.thread.views import head_id, result_of
from ilmek.runtime.thread.waits import open_waits
from ilmek.runtime.thread.waking import Waking
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details
from ilmek.storage.journal.fates import has_lost
from ilmek.storage.journal.paths import Address
from ilmek.storage.journal.reports import dump_report
from ilmek.storage.port import MissingKeyError
from ilmek.storage.status import Work


class Execution:
    """Runs in an asyncio task of its own. `abort` cancels that task only while nodes run, never during a write.

    `answered` has the pauses that the call answered, by token. `if_aborted` is what becomes of the work after `abort`.
    """

    def __init__(self, run: RunScope, answered: dict[str, Address], if_aborted: Work) -> None:
        self._run = run
        self._draft = run.draft
        self._writer = run.writer
        self._answered = answered
        self._answered_in = run.draft.head.checkpoint.scope
        self.answers_lost = False
        self._if_aborted = if_aborted
        self._acted_on: set[int] = set()  # the `seq` of each answer or timer that has already woken its task
        self._running_nodes: asyncio.Task[Any] | None = None
        self._has_told_stop = False  # each begun task has run with the stop known, or has failed since
        self.result: Result[Any] | None = None
        self.failure: BaseException | None = None  # raised by the caller's task, since SystemExit here ends the loop

    def abort(self) -> None:
        if not self._run.aborting:
            self._run.aborting = True
            # A task that finds the lease lost raises by itself. Its cancellation would arrive later, in the cleanup.
            if self._running_nodes is not None and self._running_nodes is not asyncio.current_task():
                self._running_nodes.cancel()

    async def run(self) -> None:
        """The thread is already claimed."""
        run, began = self._run, time.monotonic()
        lacks_key = False
        run.lease.keep()
        try:
            await self._work()
            self.result = result_of(self._draft, run.run_id)
            run.log(logging.DEBUG, "run ended as %s", self._draft.status)
        except Exception as error:
            run.log(logging.INFO, "run ended by %s", type(error).__name__)
            if error is not self.failure:
                error.__context__ = error.__context__ or self.failure
            self.failure, lacks_key = error, isinstance(error, MissingKeyError)
        finally:
            if run.metrics is not None:
                status = self.result.status if self.result else "lost"
                run.metrics.count_run(self._draft.row.graph, status, self.failure, time.monotonic() - began)
            run.listener.close()
            await run.lease.close()
            await self._writer.close()
            if publisher := self._draft.publisher:
                await publisher.close(is_released=self._draft.row.lease is None)
        if lacks_key:
            await leave_to_others(self._draft, run.lease.token)

    async def _work(self) -> None:
        draft = self._draft
        loop = SuperstepLoop(GraphScope(self._run), draft.head, self._commit_superstep, run_subgraph)
        while draft.head.tasks:
            await self._run_nodes(loop)
            await self._writer.settle()
            if draft.head.tasks and await self._release(loop.halt, loop.failed_node):
                return
        has_superstep = bool(draft.checkpoints)
        while not await self._writer.transition(Work.CANCELLED if self._run.stop.is_asked else Work.SETTLED):
            pass
        if has_superstep:
            self._announce_superstep()

    async def _run_nodes(self, loop: SuperstepLoop) -> None:
        if self._run.aborting:
            loop.halt = Halt()
            return
        waking = self._run.waking = Waking(self._draft.journal) if self._draft.journal.asked else None
        self._acted_on = waking.causes if waking else set()
        self._has_told_stop = self._run.stop.is_asked
        task = self._running_nodes = asyncio.current_task()
        try:
            await loop.run()
        except asyncio.CancelledError:
            self._run.aborting = True
            while task is not None and task.uncancel():
                pass
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = error
            self._has_told_stop = self._run.stop.is_asked or not isinstance(error, Exception)
        finally:
            self._running_nodes = None

    async def _commit_superstep(self, folded: Folded) -> None:
        """The last superstep is only staged, to commit with the release."""
        run, task, self._running_nodes = self._run, self._running_nodes, None
        run.waking = None
        run.stop.begun.clear()
        try:
            await self._writer.settle()
            self._note_fates()
            self._draft.begin_superstep(*folded, completed=True)
            if not self._draft.head.tasks:
                return
            await self._writer.commit_superstep()
        except Exception as error:
            run.lease.lose(error)
            raise
        self._announce_superstep()
        if run.aborting:
            raise asyncio.CancelledError
        self._running_nodes = task

    async def _release(self, halt: Halt, failed_node: str | None) -> bool:
        """Store where the tasks halted, and end the lease. False means that answers or a stop came: run again."""
        run, failure = self._run, self.failure
        has_checkpoint = self._stage_halt(halt)
        error = None
        if failure is not None:
            run.log(logging.INFO, "run failed with %s", type(failure).__name__, node=failed_node)
            error = summary_of(failure) + (f' (in node "{failed_node}")' if failed_node else "")
            blame = run.blamed.get(id(failure), Blame(failure, "", ""))
            self._draft.record(blame.task, blame.key, kinds.REPORT, dump_report(error, traceback_of(failure)))
        while True:
            if (work := self._outcome()) is Work.SETTLED and self._draft.journal.mail_waits:
                await self._writer.look_for_mail()
                run.listener.end_waits()
                work = self._outcome()
            if await self._writer.transition(work, error if work is Work.FAILED else None):
                break
        self._note_fates()
        if has_checkpoint and run.emitter:
            run.emitter.emit("checkpoint", (), checkpoint_id=head_id(self._draft))
        if work is Work.CLAIMED and run.stop.is_asked:
            self.failure = None  # the replay decides how the work ends
            return False
        for _, wait in halt.waits.values():
            if wait.token in self._answered and self.failure is None:
                self.failure = InvalidAnswerError(f'pause "{wait.id}" is open again: {wait.rejected}')
        return work is not Work.CLAIMED

    def _outcome(self) -> Work:
        is_stopped = self._run.stop.is_asked
        if is_stopped and not self._has_told_stop and not self._run.aborting:
            return Work.CLAIMED
        if isinstance(self.failure, IncompatibleSubgraphError) and self._if_aborted is Work.HANDED_OFF:
            return Work.HANDED_OFF  # to a worker whose code can load that subgraph
        if self.failure is not None:
            return Work.FAILED
        if self._run.aborting:
            return Work.HANDED_OFF if is_stopped else self._if_aborted
        # Answers may have come meanwhile, or the pause that held an answered task back may have been withdrawn.
        draft = self._draft
        may_wake = draft.news or (self._run.waking is not None and len(draft.journal.asked) > len(draft.journal.open))
        return Work.CLAIMED if may_wake and Waking(draft.journal).causes - self._acted_on else Work.SETTLED

    def _note_fates(self) -> None:
        """Set `answers_lost` if all of this call's answers lost a race, while their superstep's journal is at hand."""
        if self._answered and self._draft.head.checkpoint.scope == self._answered_in:
            self.answers_lost = all(has_lost(self._draft.journal, address) for address in self._answered.values())

    def _stage_halt(self, halt: Halt) -> bool:
        """Stage the new waits and the halted tasks, and say whether that made a checkpoint."""
        draft = self._draft
        for address, (kind, wait) in halt.waits.items():
            if wait.token in self._answered:
                halt.waits[address] = kind, wait._replace(rejected_request=self._run.options.request_id)
        open_waits(draft, halt.waits)
        if self._run.stop.is_asked:
            draft.journal.close_waits()
        for task, since in halt.tasks.items():
            details = Details(since=since) if draft.news else Details()
            if task in halt.failed_attempts:
                details["attempts"] = halt.failed_attempts[task]
            draft.record(task, kinds.OUTCOME, kinds.HALTED, details=details)
        # A fork from here must have the steps that siblings have taken since the last such checkpoint.
        is_new = bool(draft.journal.open) and draft.journal.last != draft.head.checkpoint.last_entry
        if is_new:
            draft.mark()
        return is_new

    def _announce_superstep(self) -> None:
        if emitter := self._run.emitter:
            emitter.emit("state", (), state=self._draft.head.values.view() if emitter.wants("state") else None)
            emitter.emit("checkpoint", (), checkpoint_id=head_id(self._draft))
