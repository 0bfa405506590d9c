"""Children: threads of their own that a node queues, and may wait for."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import from_json

from ilmek.errors import ChildError, GraphError, IncompatibleThreadError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.failures.records import dump_failure
from ilmek.runtime.node.operations.mail.reads import losing_lease_on_error
from ilmek.runtime.node.operations.operation import Operation, Waiting
from ilmek.runtime.node.operations.steps import idempotency_key
from ilmek.runtime.node.operations.waits import new_wait
from ilmek.runtime.node.replay.keys import Setback
from ilmek.runtime.scope.scopes import Halt
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import Head, entry_tasks
from ilmek.runtime.thread.mail.arrivals import Arrival, not_handed_over, stage_arrival
from ilmek.runtime.thread.mail.children import ending_of, is_child
from ilmek.runtime.thread.transitions import commit_draft
from ilmek.runtime.thread.versions import IncompatibleSubgraphError, restore
from ilmek.storage.children.parents import Parent, Parents
from ilmek.storage.commits import read_state, required
from ilmek.storage.details import DetailedRows, details_of, with_details
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.people.tags import TagRow, Tags, thread_tags
from ilmek.storage.status import Work

_WHAT_BECAME = {"error": "failed", "aborted": "was cut off", "cancelled": "was cancelled", "deleted": "was deleted"}


def spawner(attempt: Attempt, graph: Graph[Any]) -> Callable[[str, object], Awaitable[str]]:
    """The function of a step. The child's id is that step's idempotency key, so a repeat finds the child there."""
    store = attempt.run.options.checkpointer
    assert store is not None
    for kind in (Parents, DetailedRows):
        required(store, kind, "ctx.spawn")

    async def spawn(graph_name: str, input: object) -> str:  # the name is there to tell one call from another
        parent, head = attempt.run.draft.row, Head.begin(graph, input)
        child = Draft.create(store, idempotency_key(), attempt.run.draft.now(), head)
        child.begin_superstep(head.values, None, entry_tasks(head, head.values))
        labels = details_of(parent).get("labels", {})
        row = child.row = with_details(
            child.row, labels=labels, parent=[*Parent(parent.thread_id, parent.uid, parent.graph)]
        )
        if labels and (tags := store.extension(Tags)) is not None:
            rows = [TagRow(row.uid, row.thread_id, tag, row.created_at) for tag in thread_tags(labels)]
            child.attachments.append(tags.tagging(rows))
        with losing_lease_on_error(attempt):
            await commit_draft(child, Work.HANDED_OFF)
        return row.thread_id

    return spawn


class Join(Operation):
    what, entry_kinds = "a join", kinds.JOIN_KINDS

    def __init__(self, attempt: Attempt, key: str, graph: Graph[Any], child: str) -> None:
        super().__init__(attempt, key)
        self._graph, self._child = graph, child
        self._address = (attempt.task.path, self.use.key)

    def is_finished(self, entry: Entry) -> bool:
        return entry.kind != kinds.JOINING

    async def perform(self) -> Any:
        attempt, draft = self.attempt, self.attempt.run.draft
        if self.use.entry is not None:
            return Waiting(Halt(eager=draft.journal.asked[self._address].eager))
        if draft.store is None:
            return None if attempt.deploys.may_guess() else Waiting(Halt())
        with attempt.turns.held(), losing_lease_on_error(attempt):
            loaded = await read_state(draft.store, self._child)
            ending = ending_of(loaded, draft.row)
        if loaded.thread is not None:
            self._check_child(is_child(loaded.thread, draft.row), loaded.thread.graph)
        attempt.setbacks.record()
        is_racing = attempt.parking.is_racing()
        if ending is None:
            wait = new_wait(attempt.task, self.use.key, self.use.index, None)._replace(
                child=self._child, eager=is_racing
            )
            draft.record(*self._address, kinds.JOINING, wait.dump())
            return Waiting(Halt(eager=is_racing))
        floor = attempt.turns.next_rank if is_racing else None
        rivals = () if floor is None else not_handed_over(draft.journal, attempt.task.path, floor)
        entry = stage_arrival(draft, Arrival.of_child(self._address, ending), rivals)
        draft.news[self._address] = entry.seq  # so that it is committed before any step that follows
        self._is_alone = self._is_alone and attempt.branches.are_done()
        return await self._replay(entry)

    def replay(self, entry: Entry) -> Any:
        status, graph, version = entry.details["child"]
        if status != "done":
            raise self._failure(entry, status)
        self._check_child(True, graph)
        try:
            values, _ = restore(self._graph, self._child, from_json(entry.value), version)
        except IncompatibleThreadError as error:  # newer code can still read it, so the node must not go on without
            self.attempt.keys.violation = refusal = IncompatibleSubgraphError(f'{error} (in join "{self.use.key}")')
            raise refusal from error.__cause__
        return values.view()

    def _failure(self, entry: Entry, status: str) -> ChildError:
        """Recorded like a step's. So if it ends the node it is forgotten, and `recover` looks at the child again."""
        attempt, cause = self.attempt, from_json(entry.value)
        error = ChildError(f'child "{self._child}" {_WHAT_BECAME[status]}' + (f": {cause}" if cause else ""))
        error.thread_id, error.status = self._child, status
        details = Details(rank=entry.rank[0], due=entry.rank[1])
        self.use.entry = attempt.run.draft.record(*self._address, kinds.FAILURE, dump_failure(error), details)
        self.use.setback = Setback(kinds.FAILURE, error, entry.rank[0], len(attempt.keys.uses))
        return error

    def _check_child(self, is_ours: bool, graph: str) -> None:
        where = f'node "{self.attempt.task.node.name}" joins thread "{self._child}"'
        if not is_ours:
            raise GraphError(f"{where}, which its own thread did not spawn; have that one deliver a signal instead")
        if graph != self._graph.name:
            raise GraphError(f'{where} as graph "{self._graph.name}", but it belongs to "{graph}"; pass that graph')
