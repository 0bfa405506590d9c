"""Steps whose entry a backend commits together with their effect, as `ilmek_sql.transaction` does."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ilmek.errors import LeaseLostError, StorageError
from ilmek.runtime.node.attempt import Attempt, current_step
from ilmek.runtime.node.operations.steps import Step
from ilmek.storage.commits import retrying
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.rows import EntryRow


class Reservation:
    """The step's place in the journal, and the lease under which the backend must write it."""

    def __init__(self, step: Step) -> None:
        run = step.attempt.run
        self._step = step
        self.thread_id = run.draft.row.thread_id
        self.uid = run.draft.row.uid
        self.lease = run.lease.token
        self.scope = run.draft.head.checkpoint.scope
        self.seq = run.draft.next_seq()
        self.put_off: list[asyncio.CancelledError] = []  # cancellations that came during the commit

    def entry(self, result: object) -> EntryRow:
        step = self._step
        kind, text, _ = step.encode(result)
        draft = step.attempt.run.draft
        step.finish(rank := draft.next_seq())
        details = Details(call=step.use.step, rank=rank)
        return Entry(self.scope, self.seq, step.attempt.task.path, step.use.key, kind, text, draft.now(), details).row()


CommitStep = Callable[[Reservation], Awaitable[EntryRow]]
"""Performs the effect and commits the reservation's entry with it. It is called again after a transient error."""


class BackendStep(Step):
    written_as = "transaction"
    rolls_back, must_finish = True, False

    def __init__(
        self,
        attempt: Attempt,
        key: str,
        fn: Callable[..., Any],
        args: Sequence[Any],
        returns: object,
        commit: CommitStep,
    ) -> None:
        super().__init__(attempt, key, fn, args, returns)
        self._commit = commit

    async def _attempt_once(self) -> Any:
        run, reservation = self.attempt.run, Reservation(self)
        assert run.draft.store is not None
        token = current_step.set((self.attempt, self.use))
        try:
            entry = Entry.load(await retrying(run.draft.store, self._commit, reservation))
            run.draft.journal.apply(entry)
            self.use.result = entry.kind, entry.value
        except (LeaseLostError, StorageError) as error:  # it may have committed, so the node must not decide on this
            run.lease.lose(error)
            # That cancels the node within a few loop iterations. Wait for it, or it could cut a `finally` short.
            for _ in range(100):
                if self.attempt.is_over:
                    break
                await asyncio.sleep(0)
            raise asyncio.CancelledError from error
        finally:
            current_step.reset(token)
            if reservation.put_off:
                raise reservation.put_off[0]
        return self.replay(entry)
