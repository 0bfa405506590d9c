"""Claiming one named thread of a graph that has limits, as a takeover must."""

from typing import Any

from ilmek.graphs.compiled import Graph
from ilmek.runtime.thread.leases.takeovers import fence_out
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import commit, next_revision, read_state
from ilmek.storage.queue.holds import Claim
from ilmek.storage.queue.lanes import in_lane
from ilmek.storage.rows import Transition
from ilmek.storage.status import status_of
from ilmek.storage.stopping.marks import handed_off
from ilmek.workers.claiming import Claimer


async def claim_out_of_turn(store: Checkpointer, claimer: Claimer, graph: Graph[Any], thread_id: str) -> Claim | None:
    """A stalled thread gives up its place first. If it then gets none, it goes to the front of its lane."""
    loaded = await read_state(store, thread_id)
    if (row := loaded.thread) is None or (status := status_of(row, loaded.now)) == "running":
        return None
    if row.lease is not None:
        await fence_out(store, loaded)
    claim = await claimer.claim_thread(graph, row)
    if claim is None and status == "stalled":
        await _queue_first(store, claimer, graph, thread_id)
    return claim


async def _queue_first(store: Checkpointer, claimer: Claimer, graph: Graph[Any], thread_id: str) -> None:
    """Left stalled, it would race its backlog for each place that comes free. It keeps its count of crashes."""
    now, row, checkpoints, *_ = await read_state(store, thread_id)
    if row is not None and (row.status, row.lease) == ("running", None):
        front = await claimer.front_of_lane(graph, row)
        due_at = row.created_at if front is None else min(row.created_at, front - 1)
        row = handed_off(row, "stalled", checkpoints[-1].scope)
        queued = next_revision(row, status="queued", due_at=due_at, updated_at=now)
        await commit(store, Transition(in_lane(queued, graph._limited_by)))
