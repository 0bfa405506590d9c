"""An awaited call as a whole: one that had to enqueue waits for its turn, and `recover` works off the inputs."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ilmek.errors import LeaseLostError, ThreadStateError
from ilmek.graphs.compiled import Graph
from ilmek.results import Result
from ilmek.runtime.call.call import Call
from ilmek.runtime.call.inputs import is_between_turns
from ilmek.runtime.call.requests import Recover, Request, Start
from ilmek.runtime.call.second_messages import NextInput, WindDown
from ilmek.runtime.scope.emitter import Emitter
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.opening import open_thread
from ilmek.runtime.thread.views import result_of
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import read_state, retrying
from ilmek.storage.details import details_of
from ilmek.storage.hints import thread_topic
from ilmek.storage.journal.fold import Journal
from ilmek.storage.mail import inputs
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import FAILED, status_of
from ilmek.storage.stopping.marks import is_stopped

_FOR_THE_FIRST_CALL = ("by", "labels", "request_id", "checkpoint_id", "if_busy", "only_if", "wait")


async def complete(
    graph: Graph[Any], request: Request, options: Mapping[str, Any], emitter: Emitter | None = None
) -> Result[Any]:
    call = Call(graph, request, options, emitter=emitter)
    result = await call.run()
    store, draft = call.options.checkpointer, call.draft
    if store is None or draft is None:
        return result
    if call.options.if_busy != "refuse" and isinstance(request, Start) and not call.has_run:
        number, request_id = call.input_number, call.options.request_id
        if number is None and request_id is not None and "inputs" in details_of(draft.row):
            number = await retrying(store, inputs.inputs_of(store).find_input, draft.row.uid, request_id)
        if number is not None:
            waiter = _Waiter(graph, store, draft.row, number, _for_later(options, draft.row), emitter)
            result = await waiter.wait()
        _announce(emitter, result)
    elif type(request) is Recover and request.max_crashes is None and emitter is None:  # a stream shows one run
        while draft is not None and draft.status == "queued" and is_between_turns(draft):
            if (inputs.next_input_at(draft.row) or 0) > draft.now():
                break
            call = Call(graph, NextInput(), _for_later(options, draft.row))
            result, draft = await call.run(), call.draft
    return result


def _for_later(options: Mapping[str, Any], row: ThreadRow) -> dict[str, Any]:
    later = {name: value for name, value in options.items() if name not in _FOR_THE_FIRST_CALL}
    return later | {"thread_id": row.thread_id}


def _announce(emitter: Emitter | None, result: Result[Any]) -> None:
    """For a stream whose call ran nothing."""
    if emitter is not None and not emitter.started:
        emitter.start(result.run_id, result.thread_id)
        if result.pending:
            emitter.emit("interrupt", (), pending=result.pending)
        emitter.emit("run_end", (), status=result.status, result=result)


@dataclass(slots=True)
class _Waiter:
    graph: Graph[Any]
    store: Checkpointer
    thread: ThreadRow
    number: int
    options: Mapping[str, Any]
    emitter: Emitter | None

    async def wait(self) -> Result[Any]:
        wound_down_at = 0  # the thread's revision
        store, hints = self.store, local_of(self.store).hints
        async with hints.waiting(thread_topic(self.thread.thread_id)) as hint:
            while True:
                now, row, *_ = await retrying(store, store.read_thread, self.thread.thread_id)
                if row is None or row.uid != self.thread.uid:
                    raise self._never_ran("the thread was deleted")
                if not inputs.is_unsettled(row, self.number):
                    return await self._as_it_ended(row)
                status = status_of(row, now)
                if status in ("queued", "stalled") and is_stopped(row) and row.revision != wound_down_at:
                    wound_down_at = row.revision
                    await self._wind_down()
                    continue
                if status not in ("queued", "running"):
                    if (draft := await self._open()).row.revision == row.revision:
                        return result_of(draft, str(uuid.uuid4()), now=draft.now())
                    continue
                if status == "queued" and inputs.waiting_numbers(row)[:1] == range(self.number, self.number + 1):
                    call = Call(self.graph, NextInput(number=self.number), self.options, emitter=self.emitter)
                    result = await call.run()
                    if call.has_run:
                        return result
                # A lease that lapses gives no hint.
                lapse = (row.due_at - now) / 1e6 if status == "running" and row.due_at else hints.poll_gap
                await hint.wait(min(hints.poll_gap, lapse))

    async def _wind_down(self) -> None:
        """If the stopped work fails, the thread says so. It is another call's failure, and is not raised here."""
        call = Call(self.graph, WindDown(), self.options)
        try:
            await call.run()
        except LeaseLostError:  # the thread says what became of it
            pass
        except Exception:
            if call.draft is None or call.draft.status not in FAILED:
                raise

    async def _as_it_ended(self, row: ThreadRow) -> Result[Any]:
        """Another call has run the input, or none will."""
        ended, draft = await inputs.read_input(self.store, row, self.number), await self._open()
        if ended is not None and ended.outcome == inputs.DROPPED:
            raise self._never_ran("the thread was cancelled")
        if ended is not None and ended.outcome == inputs.SET_ASIDE:
            raise self._never_ran(f"it no longer folds into the state, and was set aside: {ended.reason}")
        if ended is None or ended.checkpoint is None:  # pruned
            return result_of(draft, str(uuid.uuid4()), now=draft.now())
        if ended.checkpoint != draft.head.checkpoint.seq:
            rows = (await read_state(self.store, row.thread_id, at=ended.checkpoint)).checkpoints
            draft.head = Head.load(self.graph, row.thread_id, rows) if rows else draft.head
        draft.journal = Journal()
        return result_of(draft, str(uuid.uuid4()), "done" if ended.outcome == "done" else "cancelled")

    async def _open(self) -> Draft:
        _, draft = await open_thread(self.graph, self.store, self.thread.thread_id)
        if draft is None or draft.row.uid != self.thread.uid:
            raise self._never_ran("the thread was deleted")
        return draft

    def _never_ran(self, why: str) -> ThreadStateError:
        return ThreadStateError(f'the input that waited on thread "{self.thread.thread_id}" has no result: {why}')
