"""What `Checkpointer.stop` writes. It needs no graph: the winding down is left to a run."""

from typing import TYPE_CHECKING

from ilmek.errors import ThreadStateError
from ilmek.storage.commits import commit, next_revision, read_state, required
from ilmek.storage.damage import check_status, reading
from ilmek.storage.deltas import with_tasks
from ilmek.storage.details import DetailedRows
from ilmek.storage.journal.fold import Journal
from ilmek.storage.local import Local
from ilmek.storage.people.actors import Actor
from ilmek.storage.people.tags import untag_pauses
from ilmek.storage.rows import ThreadRow, Transition
from ilmek.storage.status import FINISHED, Facts, Work, standing, status_of
from ilmek.storage.stopping.entries import entries_of_call
from ilmek.storage.stopping.marks import is_stopped, with_stop

if TYPE_CHECKING:
    from ilmek.storage.checkpointer import Checkpointer


async def ask_to_stop(store: "Checkpointer", local: Local, thread_id: str, by: Actor | None) -> None:
    required(store, DetailedRows, "stop")
    while True:
        now, row, checkpoints, entries, _ = await read_state(store, thread_id)
        if row is None:
            raise ThreadStateError(f'there is no thread "{thread_id}" to stop; check the id and the database')
        check_status(row)
        with reading(thread_id):
            head = with_tasks(checkpoints)[-1]
            if row.status in FINISHED or head.tasks == "[]":
                return None
            if is_stopped(row) and row.status in ("running", "queued"):
                return tell_holder(local, row)
            pauses = list(Journal(entries).listed)
        stopped = next_revision(with_stop(row, status_of(row, now), head.scope), updated_at=now)
        if row.status != "running":  # else its holder winds it down, or whoever takes over
            status, due_at = standing(Facts(Work.HANDED_OFF, now, min(now, row.due_at or now)))
            stopped = stopped._replace(status=status, due_at=due_at, error=None, crashes=0)
        added = entries_of_call("stop", stopped, head.scope, by, marks=status_of(row, now) != "running")
        if await commit(store, Transition(stopped, entries=added, closed=pauses), untag_pauses(store, row, pauses)):
            return tell_holder(local, stopped)


def tell_holder(local: Local, row: ThreadRow) -> None:
    """Given the row as committed. If its run is in this process, no step of it begins unaware from here on."""
    if is_stopped(row) and (holder := local.holders.get(row.lease)):
        holder.tell_of_stop(row.revision)
