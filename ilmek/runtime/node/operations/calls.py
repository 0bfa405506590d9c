"""Calls of a subgraph. The engine runs the graph; this is its place among the node's operations."""

from typing import Any

from pydantic_core import from_json, to_json

from ilmek.arguments import MAX_CALL_DEPTH
from ilmek.errors import LimitError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.node.attempt import Attempt
from ilmek.runtime.node.operations.operation import CUT_SHORT, Operation, Waiting
from ilmek.runtime.node.replay.arguments import digest_call
from ilmek.runtime.node.subgraph_runs import CutShort, SubgraphRun
from ilmek.runtime.scope.scopes import GraphScope, Halt
from ilmek.runtime.scope.tracing import NO_SPAN
from ilmek.runtime.thread.head import Head
from ilmek.runtime.thread.versions import IncompatibleSubgraphError
from ilmek.storage.damage import incompatible, reading
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry, load_checkpoint
from ilmek.storage.journal.paths import call_path


class SubgraphCall(Operation):
    what, entry_kinds, has_effect = "a subgraph call", kinds.CALL_KINDS, True

    def __init__(self, attempt: Attempt, key: str, graph: Graph[Any], input: object) -> None:
        super().__init__(attempt, key)
        self._graph, self._input = graph, input
        self._path = call_path(attempt.task.path, self.use.key)
        self._asker = self.find_asker()
        self.use.subgraph = f"{digest_call(Graph, (graph.name, input))}.{self._asker.digest}"

    def is_finished(self, entry: Entry) -> bool:
        return self._last_superstep() is not None

    def last_entry(self, entry: Entry) -> Entry:
        return (self._last_superstep() or entry) if entry.kind == kinds.CALL else entry

    async def check_recorded(self, entry: Entry) -> Waiting | None:
        """The state of a finished subgraph is read from its checkpoints."""
        if entry.kind == kinds.CALL:
            with self.attempt.turns.held():
                self._head = await self._run()
        return None

    def replay(self, entry: Entry) -> Any:
        return self._head.values.view()

    def accept(self, outcome: Any) -> Any:
        self.attempt.pace.note_handed(self.use.key)  # its entry is from when it began
        return outcome

    async def check_fresh(self) -> Entry | Waiting | None:
        attempt, use, run = self.attempt, self.use, self.attempt.run
        if self._path in run.draft.journal.tasks:
            return None
        suspect = attempt.deploys.suspect(use, self._asker) if attempt.is_replay else None
        if run.dry is None:
            if suspect is not None:
                await self.refuse_if_moved(suspect)
            return None
        if suspect is None:
            return Waiting(Halt())
        attempt.deploys.suspects[use.key], twin = suspect, suspect.twins[0]
        self._path = call_path(attempt.task.path, twin.key)  # the dry pass goes on with the twin's subgraph
        return twin if self._ends(twin) else None

    def is_cut_short(self) -> bool:
        """A subgraph that has begun is entered again, for its own tasks to wind down. No other begins."""
        return self._path not in self.attempt.run.draft.journal.tasks

    async def perform(self) -> Any:
        try:
            head, halt = await (self.watched(self._run()) if self._is_alone else self._run()), self.use.halt
        except CutShort:
            return CUT_SHORT
        assert halt is not None
        if not head.tasks:
            return head.values.view()
        journal, prefix = self.attempt.run.draft.journal, self._path + "/"
        halt.eager |= any(wait.eager and task.startswith(prefix) for (task, _), wait in journal.open.items())
        return Waiting(halt)

    def _last_superstep(self) -> Entry | None:
        """The entry of the checkpoint with which the subgraph finished, if it has."""
        draft = self.attempt.run.draft
        if not (checkpoints := draft.journal.tasks.get(self._path)):
            return None
        with reading(draft.row.thread_id):
            first = checkpoints[str(load_checkpoint(next(reversed(checkpoints.values()))).scope)]
            return first if load_checkpoint(first).tasks == "[]" else None

    async def _run(self) -> Head:
        attempt, use, task = self.attempt, self.use, self.attempt.task
        outer, load = task.superstep.graph, attempt.run.load
        if len(outer.ns) >= MAX_CALL_DEPTH:
            raise LimitError(
                f"subgraphs are nested past the limit of {MAX_CALL_DEPTH} levels; loop instead of recursing"
            )
        ns, order = (*outer.ns, f"{task.name}:{use.key}"), (*outer.order, task.index, use.index)
        scope = GraphScope(task.run, self._path, ns, order, task.superstep.head, attempt.parking.is_racing)
        use.halt = Halt()
        try:
            self._check_graph()
            with NO_SPAN if load is None else load.counting("calls"):
                return await attempt.run_subgraph(
                    SubgraphRun(scope, self._graph, self._input, use.halt, self._on_commit)
                )
        except Exception as error:
            # If the node caught these, a fallback would replace work that can still be finished.
            if isinstance(error, IncompatibleSubgraphError) or attempt.run.is_final(error):
                attempt.keys.violation = error
            raise

    def _check_graph(self) -> None:
        entry, key = self.use.entry, self.use.key
        if entry is not None and (name := from_json(entry.value)) != self._graph.name:
            reason = f'call "{key}" ran graph "{name}", not "{self._graph.name}"; use a new key'
            error = incompatible(self.attempt.run.options.thread_id, reason)
            raise IncompatibleSubgraphError(f'{error} (in subgraph call "{key}")')

    def _on_commit(self, head: Head) -> None:
        attempt, use = self.attempt, self.use
        if use.entry is None:
            use.entry = attempt.run.draft.record(
                attempt.task.path, use.key, kinds.CALL, to_json(self._graph.name).decode(), {"call": use.subgraph}
            )
        if not head.tasks and use.index in attempt.in_flight:
            self.finish(attempt.run.draft.journal.tasks[self._path][str(head.checkpoint.scope)].seq)
