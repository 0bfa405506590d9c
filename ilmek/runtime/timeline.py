"""A graph's latest checkpoint, decoded: how it is loaded under today's code, and how the next one is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.errors import IncompatibleThreadError, SerializationError
from ilmek.graphs.compiled import Graph, Node
from ilmek.graphs.routing import ENTRY, Task, dump_tasks, in_fold_order, load_tasks
from ilmek.state import Delta, Values
from ilmek.storage import chain
from ilmek.storage.rows import CheckpointRow

_BEFORE_THE_FIRST = CheckpointRow(0, None, 0, 0, 0, True, "{}", "[]", None, 0)


class IncompatibleSubgraphError(IncompatibleThreadError):
    """Found only once the caller's node names the subgraph, and so after the thread was claimed."""


@dataclass(slots=True)
class Timeline:
    graph: Graph[Any]
    head: CheckpointRow
    values: Values[Any]
    tasks: Sequence[Task]
    weight: int = 0  # of the rows that a load would read
    unsaved: bool = False  # `values` differs from what is stored: it is new, upgraded or has new defaults

    @classmethod
    def begin(cls, graph: Graph[Any], input: object) -> "Timeline":
        return cls(graph, _BEFORE_THE_FIRST, graph._schema.create(input), (), unsaved=True)

    @classmethod
    def load(cls, graph: Graph[Any], thread_id: str, rows: Sequence[CheckpointRow]) -> "Timeline":
        with chain.reading(thread_id):
            document = chain.last_document(rows)
        head = chain.with_tasks(rows)[-1]
        values, changed = restore(graph, thread_id, document, head.version)
        weight = sum(chain.weight_of(row.state, row.tasks) for row in rows)
        tasks = stored_tasks(thread_id, head)
        if head.version != graph.version:
            tasks = [_upgrade_send(graph, thread_id, task, head.version) for task in tasks]
        return cls(graph, head, values, tasks, weight, changed)

    @property
    def upgraded(self) -> bool:
        return self.head.version != self.graph.version

    def check_tasks(self, thread_id: str) -> None:
        """Refuse waiting tasks that this code cannot run, and put the rest in this code's order."""
        if not self.tasks or self.tasks == [ENTRY]:
            return
        for task in self.tasks:
            if (node := self.graph._nodes.get(task.node)) is None:
                raise incompatible(
                    thread_id,
                    f'it waits on node "{task.node}", which graph "{self.graph.name}" no longer has; '
                    'keep the node until such threads finish, or drop the task with cancel or discard="always"',
                )
            if task.input is not None:
                _check_send(node, task.input, thread_id)
        self.tasks = in_fold_order(self.graph, self.tasks)

    def advance(
        self,
        values: Values[Any],
        delta: Delta | None,
        tasks: Sequence[Task],
        *,
        at: int,
        seq: int | None = None,
        same_superstep: bool = False,
        completed: bool = False,
        last_entry: int | None = None,
    ) -> CheckpointRow:
        """Make the next checkpoint and move to it. `seq` is given on a fork, where the row before is no ancestor."""
        head = self.head
        state = chain.dump_delta(delta)
        all_tasks = head.tasks if same_superstep and not self.unsaved else dump_tasks(tasks)
        weight = self.weight + chain.weight_of(state, "" if same_superstep else all_tasks)
        is_snapshot = self.unsaved or seq is not None or chain.needs_snapshot(weight, values.size + len(all_tasks))
        if is_snapshot:
            state = chain.dump_snapshot(values.documents())
            weight = chain.weight_of(state, all_tasks)
        seq = seq or head.seq + 1
        self.head = CheckpointRow(
            seq,
            head.seq or None,
            head.scope if same_superstep else seq,
            head.superstep + completed,
            self.graph.version,
            is_snapshot,
            state,
            all_tasks,
            last_entry,
            at,
        )
        self.values, self.tasks, self.weight, self.unsaved = values, tasks, weight, False
        return self.head._replace(tasks="") if same_superstep and not is_snapshot else self.head


def _check_send(node: Node, sent: str, thread_id: str) -> None:
    where = f'the input sent to "{node.name}"'
    try:
        value = node.input.decode(sent, where)
        stored, read = from_json(sent), from_json(node.input.encode(value, where)[0]) if sent[0] == "{" else None
    except SerializationError as error:
        raise incompatible(thread_id, f"{error}; keep accepting it until such threads finish") from error
    if isinstance(read, dict) and (lost := stored.keys() - read.keys()) and read.keys() - stored.keys():
        raise incompatible(
            thread_id,
            f'{where} has "{min(lost)}", which its type now lacks, and lacks a new field. That looks like a rename; '
            "keep the old field until such threads finish",
        )


def _upgrade_send(graph: Graph[Any], thread_id: str, task: Task, version: int) -> Task:
    """A state that was sent to a node is upgraded like the thread's own."""
    node = graph._nodes.get(task.node)
    if task.input is None or node is None or node.input.annotation is not graph._schema.model:
        return task
    return task._replace(input=to_json(_upgraded(graph, thread_id, from_json(task.input), version)).decode())


def stored_tasks(thread_id: str, row: CheckpointRow) -> list[Task]:
    if row.tasks == "[]":
        return []
    with chain.reading(thread_id):
        return load_tasks(from_json(row.tasks))


def restore(graph: Graph[Any], thread_id: str, document: chain.Document, version: int) -> tuple[Values[Any], bool]:
    """The state under this code, and whether that differs from what is stored. `document` is left as it was."""
    check_version(graph, thread_id, version)
    document = _upgraded(graph, thread_id, document, version)
    try:
        values, defaults = graph._schema.restore(document)
    except IncompatibleThreadError as error:
        raise incompatible(thread_id, str(error)) from error.__cause__
    return values, defaults is not None or version != graph.version


def check_version(graph: Graph[Any], thread_id: str, version: int) -> None:
    if version > graph.version:
        raise incompatible(
            thread_id,
            f'it is at version {version} of graph "{graph.name}" and this code has version {graph.version}; '
            "use the newer code",
        )


def _upgraded(graph: Graph[Any], thread_id: str, document: chain.Document, version: int) -> chain.Document:
    for old in range(version, graph.version):
        document = _upgrade(graph, thread_id, document, old)
    return document


def _upgrade(graph: Graph[Any], thread_id: str, document: chain.Document, old: int) -> chain.Document:
    if (upgrade := graph._upgrades.get(old)) is None:
        raise incompatible(
            thread_id, f'graph "{graph.name}" has no upgrade from version {old}; add upgrades={{{old}: fn}}'
        )
    try:
        upgraded = from_json(to_json(upgrade(from_json(to_json(document)))))
    except Exception as error:
        raise incompatible(
            thread_id, f"the upgrade from version {old} raised {type(error).__name__}; mend the upgrade"
        ) from error
    if not isinstance(upgraded, dict):
        raise incompatible(thread_id, f"the upgrade from version {old} must return the new state as a dict")
    return upgraded


def incompatible(thread_id: str, reason: str) -> IncompatibleThreadError:
    return IncompatibleThreadError(f'cannot load thread "{thread_id}": {reason}')
