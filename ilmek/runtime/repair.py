"""Changing a thread by hand, outside a run."""

from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

from ilmek.errors import ThreadStateError
from ilmek.graphs.compiled import Graph, S
from ilmek.results import Thread
from ilmek.runtime.call.people import sign
from ilmek.runtime.call.repairs import Target, encode_by_hand, find_step, make_room
from ilmek.runtime.call.requests import busy
from ilmek.runtime.scope.options import checked_thread, read_options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.leases.takeovers import fence_out
from ilmek.runtime.thread.opening import adopt, open_thread
from ilmek.runtime.thread.transitions import commit_draft
from ilmek.runtime.thread.views import thread_of
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details
from ilmek.storage.journal.paths import Address
from ilmek.storage.people.actors import Actor, checked_actor
from ilmek.storage.rows import Loaded
from ilmek.storage.status import Work


async def update_state(
    graph: Graph[S], update: object, *, by: str | Actor | None = None, thread_id: str | UUID, checkpointer: Checkpointer
) -> Thread[S]:
    """Fold an update as a new checkpoint, and run nothing. The status, the waiting tasks and their steps stay."""
    thread_id = checked_thread(graph, thread_id, checkpointer)
    actor, writes = checked_actor(by), graph._schema.read_input(update)
    while True:
        loaded, draft = await _open_to_change(graph, checkpointer, thread_id)
        if any(wait.token for wait in draft.journal.asked.values()):
            raise ThreadStateError(
                f'thread "{thread_id}" has a pause in its unfinished superstep, and people approve what they were '
                'shown; let it finish, or drop it with cancel or discard="always"'
            )
        values, delta = graph._schema.fold(draft.head.values, [writes])
        if draft.row.lease is not None:
            await fence_out(checkpointer, loaded)
            continue
        if draft.head.upgraded:
            draft.forget_results(draft.head)
        draft.mark(values, delta)
        if actor is not None:
            sign(draft, actor.id, "update_state")
        if await commit_draft(draft):
            return thread_of(draft)


async def set_step(
    graph: Graph[S],
    key: str,
    value: object,
    *,
    task: str | None = None,
    by: str | Actor | None = None,
    deps: Any = None,
    thread_id: str | UUID,
    checkpointer: Checkpointer,
) -> Thread[S]:
    """Record a step's result by hand, and run nothing. `key` is numbered, as in `charge#0`.

    `value` is of the step's type, or the JSON form of one. A dry replay finds that type; pass `deps` if the node
    needs them to come to the step.
    """
    thread_id = checked_thread(graph, thread_id, checkpointer)
    options = read_options(graph, {"thread_id": thread_id, "checkpointer": checkpointer, "deps": deps})

    async def stage(draft: Draft, address: Address, details: Details) -> None:
        _, copy = await open_thread(graph, checkpointer, thread_id)
        text = await encode_by_hand(copy, options, address, value)
        if (old := draft.journal.get(*address)) is not None and old.kind != kinds.RETRYING:
            details["rank"] = old.rank[0]
        if old is not None and "call" in old.details:
            details["call"] = old.details["call"]
        draft.record(*address, kinds.STEP, text, details)

    return await _repair(graph, checkpointer, thread_id, Target.checked(key, task), by, stage)


async def forget_step(
    graph: Graph[S],
    key: str,
    *,
    task: str | None = None,
    by: str | Actor | None = None,
    thread_id: str | UUID,
    checkpointer: Checkpointer,
) -> Thread[S]:
    """Make a step run again, with the same idempotency key, when the thread next continues. This runs nothing."""
    thread_id = checked_thread(graph, thread_id, checkpointer)

    async def stage(draft: Draft, address: Address, details: Details) -> None:
        draft.record(*address, kinds.FORGOTTEN, details={**details, "by_hand": True})

    return await _repair(graph, checkpointer, thread_id, Target.checked(key, task), by, stage)


async def _repair(
    graph: Graph[S],
    checkpointer: Checkpointer,
    thread_id: str,
    target: Target,
    by: str | Actor | None,
    stage: Callable[[Draft, Address, Details], Awaitable[None]],
) -> Thread[S]:
    actor = checked_actor(by)
    while True:
        loaded, draft = await _open_to_change(graph, checkpointer, thread_id)
        address = find_step(draft, loaded.entries, target)
        adopt(draft)
        waits = len(draft.journal.open)
        make_room(draft, address)
        # The step was waiting for its next attempt. With that timer gone, nothing else would wake the thread.
        needs_run = len(draft.journal.open) < waits and draft.status in ("sleeping", "interrupted")
        await stage(draft, address, {} if actor is None else {"by": actor.id})
        if draft.row.lease is not None:
            await fence_out(checkpointer, loaded)
        elif await commit_draft(draft, Work.HANDED_OFF if needs_run else None):
            return thread_of(draft)


async def _open_to_change(graph: Graph[S], checkpointer: Checkpointer, thread_id: str) -> tuple[Loaded, Draft]:
    loaded, draft = await open_thread(graph, checkpointer, thread_id)
    if draft is None:
        raise ThreadStateError(f'there is no thread "{thread_id}" to update; create it with run')
    if draft.status == "running":
        raise busy(thread_id)
    draft.head.check_tasks(thread_id)
    return loaded, draft
