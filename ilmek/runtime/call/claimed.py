"""Running a thread that a worker has claimed in a batch, before anyone read it."""

import time
from collections.abc import Mapping
from typing import Any

from ilmek.errors import LeaseLostError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.call.admission import Admission
from ilmek.runtime.call.call import Call
from ilmek.runtime.call.inputs import read_ahead
from ilmek.runtime.call.requests import Recover, Verdict
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.opening import open_thread
from ilmek.storage.queue.holds import Claim


class ClaimedCall(Call):
    """If it ends with the claim not `is_spent`, nothing was run or written, and the worker gives the thread back."""

    def __init__(self, graph: Graph[Any], request: Recover, options: Mapping[str, Any], claim: Claim) -> None:
        super().__init__(graph, request, options)
        self._claim = claim
        self._run_id, self._claimed_at = claim.token, claim.renewed
        self._admission = self._claimed = _Claimed(graph, request, self._options, claim)

    async def _commit(self, draft: Draft, verdict: Verdict) -> bool:
        is_stored = (verdict is Verdict.RUN and not self._claimed.has_staged) or await super()._commit(draft, verdict)
        self._claim.is_spent = is_stored
        return is_stored


class _Claimed(Admission):
    def __init__(self, graph: Graph[Any], request: Recover, options: Options, claim: Claim) -> None:
        super().__init__(graph, request, options)
        self._claim = claim
        self.has_staged = False

    async def decide(self) -> tuple[Draft, Verdict]:
        options, claim = self._options, self._claim
        _, draft = await open_thread(
            self._graph, claim.store, options.thread_id, given=claim.take_state(time.monotonic())
        )
        if draft is None or draft.row.lease != claim.token:
            raise LeaseLostError(
                f'thread "{options.thread_id}" was cancelled, deleted or taken over before its run began'
            )
        # Decide as if the lease were not taken yet. A thread that waited counts as queued: an answer may have been
        # stored beside the claim, and only a run would notice.
        # One with crashes had stalled, and was queued only to get a place under a limit.
        has_stalled = claim.before.status == "running" or claim.before.crashes > 0
        row, draft.status = draft.row, "stalled" if has_stalled else "queued"
        unheld = draft.row = row._replace(lease=None)
        await read_ahead(draft)
        verdict = self._request.decide(draft, options)
        self.has_staged = draft.row is not unheld or bool(draft.checkpoints or draft.entries or draft.attachments)
        self.has_staged |= self._graph.publish  # its run's first events commit with a transition
        draft.row, draft.status = draft.row._replace(lease=claim.token) if self.has_staged else row, "running"
        return draft, verdict
