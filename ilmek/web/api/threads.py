"""Reading threads."""

from datetime import datetime
from typing import Any

from fastapi import Response
from pydantic import NonNegativeInt, TypeAdapter
from typing_extensions import TypedDict

import ilmek
from ilmek import JournalEntry, ThreadInfo
from ilmek.web.access import Access, Caller, no_thread
from ilmek.web.api.paging import After, Labels, Limit, Page, listing, page_response, place_of
from ilmek.web.api.views import Pause, ThreadSummary, pause_views, summary_view
from ilmek.web.encoding import json_response, state_as_json
from ilmek.web.gate import guarded_router
from ilmek.web.paths import ThreadId
from ilmek.web.problems import Problem

router = guarded_router("threads")

_POSITION: TypeAdapter[int] = TypeAdapter(NonNegativeInt)
_CHECKPOINT = TypeAdapter(str)


class Failure(TypedDict):
    task: str | None
    step: str | None
    traceback: str | None


class ThreadView(ThreadSummary):
    """`next` has the node of each unfinished task. `unloadable` says why only the stored state could be read."""

    state: dict[str, Any]
    pending: list[Pause]
    next: list[str]
    checkpoint_id: str | None
    cursor: int
    failure: Failure | None
    unloadable: str | None
    mail: dict[str, list[dict[str, Any]]]


class SnapshotView(TypedDict):
    checkpoint_id: str
    parent_id: str | None
    state: dict[str, Any] | None
    next: list[str]
    pending: list[Pause]
    at: datetime


@router.get("/api/threads", response_model=Page[ThreadSummary])
async def list_threads(
    access: Caller,
    labels: Labels,
    graph: str | None = None,
    status: str | None = None,
    started_by: str | None = None,
    newest_first: bool = False,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """All threads for an operator. For anyone else, those that they started on a public graph."""
    if not access.actor.operator:
        if started_by not in (None, access.actor.id):
            return page_response([])
        started_by = access.actor.id
    filters: dict[str, Any] = {"graph": graph, "status": status, "started_by": started_by, "labels": labels}

    async def read(last: ThreadInfo | None) -> list[ThreadInfo]:
        return await access.checkpointer.threads(**filters, newest_first=newest_first, limit=limit + 1, after=last)

    async def show(rows: list[ThreadInfo]) -> list[dict[str, Any]]:
        return [summary_view(access, info) for info in rows if access.may_read(info)]

    return await listing(ThreadInfo, "thread_id", read, show, after, limit)


@router.get("/api/threads/{id}", response_model=ThreadView)
async def read_thread(access: Caller, thread_id: ThreadId) -> Response:
    """A thread as last committed."""
    info = await access.thread(thread_id)
    try:
        thread = await ilmek.get_thread(access.graph_of(info), **access.on(thread_id))
    except (Problem, ilmek.IncompatibleThreadError) as error:
        if not access.actor.operator:
            raise
        return json_response(await _as_stored(access, info, error.detail if isinstance(error, Problem) else str(error)))
    if thread is None:
        raise no_thread()
    limits = access.limits(info.graph)
    failure = None if limits else thread.failure
    return json_response(
        summary_view(access, info)
        | {
            "status": thread.status,
            "error": None if limits else thread.error,
            "state": state_as_json(thread.state, limits.output if limits else None),
            "pending": pause_views(access, thread.pending, info.graph),
            "next": [] if limits else thread.next,
            "checkpoint_id": thread.checkpoint_id,
            "cursor": thread.cursor,
            "failure": failure and Failure(task=failure.task, step=failure.step, traceback=failure.traceback),
            "unloadable": None,
            "mail": {} if limits else await access.checkpointer.stored_mail(thread_id),
        }
    )


@router.get("/api/threads/{id}/journal", response_model=Page[JournalEntry])
async def read_journal(
    access: Caller, thread_id: ThreadId, newest_first: bool = False, limit: Limit = 100, after: After = None
) -> Response:
    """For operators: what was done and answered."""
    await access.operated_thread(thread_id)
    entries = await access.checkpointer.journal(thread_id)
    positions = range(len(entries))
    if after is not None:
        last = place_of(after, _POSITION)
        positions = positions[:last] if newest_first else positions[last + 1 :]
    positions = positions[::-1] if newest_first else positions
    items = [dict(entries[position]) for position in positions[:limit]]
    return page_response(items, positions[limit - 1] if len(positions) > limit else None)


@router.get("/api/threads/{id}/history", response_model=Page[SnapshotView])
async def read_history(
    access: Caller, thread_id: ThreadId, state: bool = True, limit: Limit = 20, after: After = None
) -> Response:
    """For operators: the checkpoints of every branch, newest first. With `state=false` each `state` is null."""
    info = await access.operated_thread(thread_id)
    before = None if after is None else place_of(after, _CHECKPOINT)
    snapshots = await ilmek.history(access.graph_of(info), limit=limit + 1, before=before, **access.on(thread_id))
    items = [
        {
            "checkpoint_id": each.checkpoint_id,
            "parent_id": each.parent_id,
            "state": state_as_json(each.state) if state else None,
            "next": each.next,
            "pending": pause_views(access, each.pending, info.graph),
            "at": each.at,
        }
        for each in snapshots[:limit]
    ]
    return page_response(items, snapshots[limit - 1].checkpoint_id if len(snapshots) > limit else None)


async def _as_stored(access: Access, info: ThreadInfo, why: str) -> dict[str, Any]:
    pauses = await access.checkpointer.pending(thread_id=info.thread_id, limit=1000)
    return summary_view(access, info) | {
        "state": await access.checkpointer.stored_state(info.thread_id),
        "pending": pause_views(access, pauses, info.graph),
        "next": [],
        "checkpoint_id": None,
        "cursor": 0,
        "failure": None,
        "unloadable": why,
        "mail": await access.checkpointer.stored_mail(info.thread_id),
    }
