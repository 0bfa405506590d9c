"""Letting a call onto a thread: read, wait for a holder if need be, and put the request to what was read."""

import asyncio
import random
import time
from typing import Any

from ilmek.graphs.compiled import Graph
from ilmek.runtime.ledger import Ledger
from ilmek.runtime.opening import fence_out, open_earlier, open_thread
from ilmek.runtime.options import Options
from ilmek.runtime.requests import FAILED, Answer, Recover, Request, Verdict, busy
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import retrying
from ilmek.storage.listings import status_of
from ilmek.storage.rows import ThreadRow


class Admission:
    """All of this may be cancelled. The verdict's write is the caller's, who asks again if it loses a race."""

    def __init__(self, graph: Graph[Any], request: Request, options: Options) -> None:
        self._graph = graph
        self._request = request
        self._options = options
        self._patience = time.monotonic() + options.wait
        self.request_id = None if isinstance(request, Recover) else options.request_id

    async def decide(self) -> tuple[Ledger, Verdict]:
        options, store = self._options, self._options.checkpointer
        if store is None:
            return self._request.create(self._graph, options, time.time_ns() // 1000), Verdict.RUN
        while True:
            loaded, ledger = await open_thread(self._graph, store, options.thread_id, self.request_id)
            if ledger is None:
                return self._claimed(self._request.create(self._graph, options, loaded.now)), Verdict.RUN
            if loaded.request_seen and not _was_withdrawn(ledger, options.request_id):
                self._request, self.request_id = _Repeat(options.request_id), None
            request = self._request
            if ledger.status == "running" and await self._outwait(store, ledger, request):
                continue
            if self._forks(ledger, request):
                if ledger.status == "running":
                    raise busy(options.thread_id)
                ledger = await open_earlier(ledger, store, str(options.checkpoint_id))
            forks = ledger.fork_seq is not None
            verdict = request.decide(ledger, options)
            # Only now, so that a refused call stores nothing.
            if ledger.row.lease is not None and (verdict is Verdict.RUN or (forks and verdict is Verdict.STORE)):
                await fence_out(store, loaded)
                continue
            if not isinstance(request, Recover) and not ledger.journal.pauses(ledger.now()):
                self._claimed(ledger)
            return ledger, verdict

    def _claimed(self, ledger: Ledger) -> Ledger:
        if ledger.row.request_id != self.request_id:
            ledger.row = ledger.row._replace(request_id=self.request_id)
        return ledger

    def _forks(self, ledger: Ledger, request: Request) -> bool:
        wanted = self._options.checkpoint_id
        if wanted is None or isinstance(request, _Repeat):
            return False
        if wanted != ledger.checkpoint_id or ledger.status == "cancelled":
            return True
        # Naming the head continues it, and repeats no step; unless it is to answer a spent pause differently.
        was_paused = ledger.timeline.head.last_entry is not None
        return (
            isinstance(request, Answer) and was_paused and not request.names_only(ledger.journal.pauses(ledger.now()))
        )

    async def _outwait(self, store: Checkpointer, ledger: Ledger, request: Request) -> bool:
        """Wait for the holder to go, as far as the request allows; say whether it did."""
        if isinstance(request, Answer) and not self._forks(ledger, request):
            return False  # it answers what is open now; by waiting it could answer a question that nobody has seen
        awaits_lapse = type(request) is Recover and request.max_crashes is None
        delay = 0.005
        row: ThreadRow | None = ledger.row
        while row is not None:
            left = self._patience - time.monotonic()
            renewed = (row.lease, row.due_at) != (ledger.row.lease, ledger.row.due_at)
            if left <= 0 and (renewed or not awaits_lapse):
                return False
            await asyncio.sleep(min(delay * random.uniform(0.5, 1), left if left > 0 else delay))
            delay = min(delay * 2, 0.2)
            now, row, *_ = await retrying(store, store.read_thread, ledger.row.thread_id)
            if row is not None and status_of(row, now) != "running":
                break
        return True


def _was_withdrawn(ledger: Ledger, request_id: str | None) -> bool:
    """An answer that its type refused on replay was not accepted after all, so its id may be used again."""
    return any(wait.rejected_request == request_id for wait in ledger.journal.open.values())


class _Repeat(Recover):
    """A call whose `request_id` the thread has seen."""

    def __init__(self, request_id: str | None) -> None:
        super().__init__()
        self._request_id = request_id

    def decide(self, ledger: Ledger, options: Options) -> Verdict:
        if ledger.status in FAILED and ledger.row.request_id == self._request_id:
            return super().decide(ledger, options)
        return Verdict.NOTHING
