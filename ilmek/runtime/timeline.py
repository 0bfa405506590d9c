"""A graph's latest checkpoint, decoded: how it is loaded under today's code, and how the next one is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.errors import IncompatibleThreadError
from ilmek.graphs.compiled import Graph
from ilmek.graphs.routing import ENTRY, Task, dump_tasks, in_fold_order, load_tasks
from ilmek.state import Delta, Values, WrongTypeError
from ilmek.storage import chain
from ilmek.storage.rows import CheckpointRow

_BEFORE_THE_FIRST = CheckpointRow(0, None, 0, 0, 0, True, "{}", "[]", None, 0)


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
        head = rows[-1]
        values, changed = restore(graph, thread_id, document, head.version)
        weight = sum(chain.weight_of(row.state) for row in rows)
        return cls(graph, head, values, stored_tasks(thread_id, head), weight, changed)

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
                try:
                    node.input.decode(task.input, f'the input sent to "{task.node}"')
                except WrongTypeError as error:
                    raise incompatible(thread_id, f"{error}; keep accepting it until such threads finish") from error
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
        weight = self.weight + chain.weight_of(state)
        is_snapshot = self.unsaved or seq is not None or chain.needs_snapshot(weight, values.size)
        if is_snapshot:
            state = chain.dump_snapshot(values.documents())
            weight = chain.weight_of(state)
        seq = seq or head.seq + 1
        self.head = CheckpointRow(
            seq,
            head.seq or None,
            head.scope if same_superstep else seq,
            head.superstep + completed,
            self.graph.version,
            is_snapshot,
            state,
            dump_tasks(tasks),
            last_entry,
            at,
        )
        self.values, self.tasks, self.weight, self.unsaved = values, tasks, weight, False
        return self.head


def stored_tasks(thread_id: str, row: CheckpointRow) -> list[Task]:
    if row.tasks == "[]":
        return []
    with chain.reading(thread_id):
        return load_tasks(from_json(row.tasks))


def restore(graph: Graph[Any], thread_id: str, document: chain.Document, version: int) -> tuple[Values[Any], bool]:
    """The state under this code, and whether that differs from what is stored. `document` is left as it was."""
    check_version(graph, thread_id, version)
    for old in range(version, graph.version):
        document = _upgrade(graph, thread_id, document, old)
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
