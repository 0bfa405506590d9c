"""Letting a call onto a thread: read it, wait for its holder if need be, and let the request decide."""

import random
import time
from typing import Any

from ilmek.errors import ThreadStateError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.call.inputs import read_ahead
from ilmek.runtime.call.people import mark, refuse_new_values, sign
from ilmek.runtime.call.refusals import NotOpen, explain
from ilmek.runtime.call.requests import Answer, Recover, Request, Start, Verdict, busy
from ilmek.runtime.call.second_messages import Enqueue
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.forks import open_fork
from ilmek.runtime.thread.leases.takeovers import fence_out
from ilmek.runtime.thread.opening import open_thread
from ilmek.runtime.thread.views import head_id
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import retrying
from ilmek.storage.hints import thread_topic
from ilmek.storage.journal.dropping import warn_of_dropped_work
from ilmek.storage.listings import info_of
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import FAILED, status_of


class Admission:
    """Safe to cancel at any point. The caller commits the verdict, and asks again if another write came first."""

    def __init__(self, graph: Graph[Any], request: Request, options: Options) -> None:
        self._graph = graph
        self._request = request
        self._options = options
        self._wait_until = time.monotonic() + options.wait
        self._has_new_id = not options.thread_was_named and options.request_id is None
        self.request_id = None if isinstance(request, Recover) else options.request_id

    async def decide(self) -> tuple[Draft, Verdict]:
        draft, verdict = await self._decide()
        by, labels = self._options.by, self._options.labels
        if (by is not None or labels) and verdict is not Verdict.NOTHING:
            if self.input_waits or not isinstance(self._request, Start):
                refuse_new_values(draft, labels)
            mark(draft, by, labels)
            # An answer's own entry names its giver, and an input that waits is signed when it begins.
            if by is not None and not isinstance(self._request, Answer) and not self.input_waits:
                sign(draft, by.id, "run" if isinstance(self._request, Start) else "recover")
        return draft, verdict

    @property
    def input_waits(self) -> bool:
        return isinstance(self._request, Enqueue) and self._request.number is not None

    async def _decide(self) -> tuple[Draft, Verdict]:
        options, store = self._options, self._options.checkpointer
        if store is None:
            return self._request.create(self._graph, options, time.time_ns() // 1000), Verdict.RUN
        clock = local_of(store).clock
        # A thread whose id has just been drawn does not exist, so a read would only tell the time.
        if self._has_new_id and (now := clock.now()) is not None:
            self._has_new_id = False  # should its write be refused
            return self._request.create(self._graph, options, now), Verdict.RUN
        while True:
            asked_at = time.monotonic_ns() // 1000
            loaded, draft = await open_thread(self._graph, store, options.thread_id, self.request_id)
            clock.note(loaded.now, asked_at)
            if draft is None:
                return self._with_request_id(self._request.create(self._graph, options, loaded.now)), Verdict.RUN
            if options.only_if is not None and not options.only_if(info_of(draft.row, loaded.now)):
                raise ThreadStateError(f'thread "{options.thread_id}" does not meet only_if, so nothing was stored')
            if loaded.request_seen and not _was_withdrawn(draft, options.request_id):
                self._request, self.request_id = _Repeat(options.request_id), None
            request = self._request
            if draft.status == "running" and await self._wait_for_holder(store, draft, request):
                continue
            latest = draft.journal
            if options.checkpoint_id is not None and self._forks(draft, request):
                if draft.status == "running":
                    raise busy(options.thread_id)
                draft = await open_fork(draft, store, str(options.checkpoint_id))
            forks = draft.fork is not None
            if draft.status != "running" and not isinstance(request, Start):
                await read_ahead(draft)
            try:
                verdict = request.decide(draft, options)
            except NotOpen as refusal:
                raise await explain(refusal, draft, store) from None
            # A lapsed lease is taken away only after the decision, so that a refused call stores nothing.
            if draft.row.lease is not None and (verdict is Verdict.RUN or (forks and verdict is Verdict.STORE)):
                await fence_out(store, loaded)
                continue
            if forks and verdict is not Verdict.NOTHING:
                warn_of_dropped_work(latest, options.thread_id, "a fork")
            if not (isinstance(request, Recover) or self.input_waits or _has_pauses(draft)):
                self._with_request_id(draft)
            return draft, verdict

    def _with_request_id(self, draft: Draft) -> Draft:
        if draft.row.request_id != self.request_id:
            draft.row = draft.row._replace(request_id=self.request_id)
        return draft

    def _forks(self, draft: Draft, request: Request) -> bool:
        wanted = self._options.checkpoint_id
        if wanted is None or isinstance(request, _Repeat):
            return False
        if wanted != head_id(draft) or draft.status == "cancelled":
            return True
        # Naming the head is no fork, unless the call answers a pause of it that is already closed.
        was_paused = draft.head.checkpoint.last_entry is not None
        return isinstance(request, Answer) and was_paused and not request.names_only(draft.journal.pauses(draft.now()))

    async def _wait_for_holder(self, store: Checkpointer, draft: Draft, request: Request) -> bool:
        """Wait for the run that holds the thread to end, as long as the request allows; say whether it did."""
        if isinstance(request, Enqueue):
            return False
        if isinstance(request, Answer) and not self._forks(draft, request):
            return False  # after a wait, it could answer a later question that nobody has seen
        awaits_lapse = type(request) is Recover and request.max_crashes is None
        delay = 0.005
        row: ThreadRow | None = draft.row
        # A release gives a hint. The polls are for a renewal or a lapse, and for a release before the watch began.
        async with local_of(store).hints.waiting(thread_topic(draft.row.thread_id)) as hint:
            while row is not None:
                left = self._wait_until - time.monotonic()
                renewed = (row.lease, row.due_at) != (draft.row.lease, draft.row.due_at)
                if left <= 0 and (renewed or not awaits_lapse):
                    return False
                await hint.wait(min(delay * random.uniform(0.5, 1), left if left > 0 else delay))
                delay = min(delay * 2, 0.2)
                now, row, *_ = await retrying(store, store.read_thread, draft.row.thread_id)
                if row is not None and status_of(row, now) != "running":
                    break
        return True


def _has_pauses(draft: Draft) -> bool:
    return bool(draft.journal.tokens and draft.journal.pauses(draft.now()))


def _was_withdrawn(draft: Draft, request_id: str | None) -> bool:
    """An answer that its type refused on replay was not accepted after all, so its id may be used again."""
    return any(given == request_id and address in draft.journal.open for given, address in draft.journal.refused)


class _Repeat(Recover):
    """A call whose `request_id` the thread has seen."""

    def __init__(self, request_id: str | None) -> None:
        super().__init__()
        self._request_id = request_id

    def decide(self, draft: Draft, options: Options) -> Verdict:
        if draft.status in FAILED and draft.row.request_id == self._request_id:
            return super().decide(draft, options)
        return Verdict.NOTHING
