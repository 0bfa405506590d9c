"""A graph's latest checkpoint, decoded, and the making of the next one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from ilmek.graphs.compiled import Graph
from ilmek.graphs.routing import ENTRY, Task, dump_tasks, in_fold_order, load_tasks, plan
from ilmek.runtime.thread.versions import check_send, restore, upgrade_send
from ilmek.state import WORTH_REFERRING, Delta, Values, has_references, with_references, without_references
from ilmek.storage import deltas
from ilmek.storage.damage import incompatible, reading
from ilmek.storage.local import Cached
from ilmek.storage.rows import CheckpointRow, new_row

_BEFORE_THE_FIRST = CheckpointRow(0, None, 0, 0, 0, True, "{}", "[]", None, 0)


@dataclass(slots=True)
class Head:
    """The latest checkpoint of the root graph or of a subgraph.

    Where a send's or a subgraph's input repeats a long part of the state, a reference to the state is stored in its
    place. An upgrade or `update_state` may then change the state within the superstep, so `origin` keeps the old
    value for the subgraph's references to resolve against.
    """

    graph: Graph[Any]
    checkpoint: CheckpointRow
    values: Values[Any]
    tasks: Sequence[Task]
    weight: int = 0  # the size of the rows that a load would read; it decides when to snapshot
    unsaved: bool = False  # `values` differs from what is stored: it is new, upgraded or has new defaults
    origin: dict[str, str] = field(default_factory=dict)  # by channel, the earlier JSON of each long one so changed
    _checked: Sequence[Task] | None = None

    @classmethod
    def begin(cls, graph: Graph[Any], input: object) -> "Head":
        return cls(graph, _BEFORE_THE_FIRST, graph._schema.create(input), (), unsaved=True)

    @classmethod
    def load(cls, graph: Graph[Any], thread_id: str, rows: Sequence[CheckpointRow]) -> "Head":
        with reading(thread_id):
            document, origin = deltas.last_document(rows), deltas.origin_of(rows)
        last = deltas.with_tasks(rows)[-1]
        values, changed = restore(graph, thread_id, document, last.version)
        weight = sum(deltas.weight_of(row.state, row.tasks) for row in rows)
        tasks = stored_tasks(thread_id, last, lambda name: to_json(document[name]).decode())
        if changed and tasks:
            origin = _replaced({name: to_json(data).decode() for name, data in document.items()}, values) | origin
        if last.version != graph.version:
            tasks = [upgrade_send(graph, thread_id, task, last.version) for task in tasks]
        return cls(graph, last, values, tasks, weight, changed, origin)

    @classmethod
    def from_cache(cls, graph: Graph[Any], thread_id: str, row: CheckpointRow, cached: Cached) -> "Head":
        last = row if row.tasks == cached.tasks else row._replace(tasks=cached.tasks)
        tasks = cached.checked_tasks or stored_tasks(thread_id, last, cached.values.document)
        return cls(graph, last, cached.values, tasks, cached.weight, _checked=cached.checked_tasks)

    def referring(self, text: str) -> str:
        """JSON that is stored in this superstep's journal, with references in place of what it repeats of the state."""
        sizes = self.values.sizes() | {name: len(text) for name, text in self.origin.items()}
        return with_references([text], sizes, self._channel)[0]

    def resolved(self, text: str) -> str:
        """The inverse of `referring`."""
        return without_references([text], self._channel)[0]

    def _channel(self, name: str) -> str:
        return self.origin.get(name) or self.values.document(name)

    @property
    def upgraded(self) -> bool:
        return self.checkpoint.version != self.graph.version

    @property
    def checked_tasks(self) -> Sequence[Task] | None:
        """`tasks`, if `check_tasks` has passed them."""
        return self.tasks if self.tasks is self._checked else None

    def check_tasks(self, thread_id: str) -> None:
        """Refuse waiting tasks that this code cannot run, and put the rest in this code's order."""
        if not self.tasks or self.tasks is self._checked or self.tasks == [ENTRY]:
            return
        for task in self.tasks:
            if (node := self.graph._nodes.get(task.node)) is None:
                raise incompatible(
                    thread_id,
                    f'it waits on node "{task.node}", which graph "{self.graph.name}" no longer has; '
                    'keep the node until such threads finish, or drop the task with cancel or discard="always"',
                )
            if task.input is not None:
                check_send(node, task.input, thread_id)
        self.tasks = self._checked = in_fold_order(self.graph, self.tasks)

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
        resumes_subgraphs: bool = False,
        last_entry: int | None = None,
    ) -> CheckpointRow:
        """Make the next checkpoint and move to it. A fork gives `seq`, and gets a snapshot."""
        last = self.checkpoint
        changed = delta.names() if delta is not None and (same_superstep or resumes_subgraphs) else ()
        origin = self.origin if resumes_subgraphs else {}
        if resumes_subgraphs and changed:
            origin = _replaced({name: self.values.document(name) for name in changed}, values) | origin
        keeps_tasks = same_superstep and not self.unsaved and not (changed and has_references(last.tasks))
        all_tasks = last.tasks if keeps_tasks else _dump_tasks(tasks, values)
        state = deltas.dump_delta(delta, "" if keeps_tasks else all_tasks)
        weight = self.weight + deltas.weight_of(state, "" if keeps_tasks else all_tasks)
        is_snapshot = (
            self.unsaved
            or seq is not None
            or (bool(origin) and origin.keys() != self.origin.keys())
            or deltas.needs_snapshot(weight, values.size + len(all_tasks))
        )
        if is_snapshot:
            state = deltas.dump_snapshot(values.documents(), all_tasks, origin)
            weight = deltas.weight_of(state, all_tasks)
        seq = seq or last.seq + 1
        place = seq, last.seq or None, last.scope if same_superstep else seq, last.superstep + completed
        content = self.graph.version, is_snapshot, state, all_tasks, last_entry, at
        self.checkpoint = new_row(CheckpointRow, place + content)
        self.values, self.tasks, self.weight, self.unsaved, self.origin = values, tasks, weight, False, origin
        return self.checkpoint._replace(tasks="") if keeps_tasks and not is_snapshot else self.checkpoint


def _replaced(channels: dict[str, str], values: Values[Any]) -> dict[str, str]:
    """The channels that are long enough to be referred to, and that `values` has changed or lacks."""
    long = {name: text for name, text in channels.items() if len(text.encode()) >= WORTH_REFERRING}
    return {name: text for name, text in long.items() if name not in values.cells or values.document(name) != text}


def _dump_tasks(tasks: Sequence[Task], values: Values[Any]) -> str:
    text = dump_tasks(tasks)
    if len(text) < WORTH_REFERRING or not any(len(task.input or "") >= WORTH_REFERRING for task in tasks):
        return text
    return dump_tasks(_with_inputs(tasks, lambda inputs: with_references(inputs, values.sizes(), values.document)))


def _with_inputs(tasks: Sequence[Task], change: Callable[[list[str]], list[str]]) -> list[Task]:
    inputs = iter(change([task.input for task in tasks if task.input is not None]))
    return [task if task.input is None else Task(task.node, next(inputs)) for task in tasks]


def stored_tasks(thread_id: str, row: CheckpointRow, channel: Callable[[str], str] | None = None) -> list[Task]:
    """`channel` gives the JSON of the row's state. Without it, the tasks are good only for their names."""
    if row.tasks == "[]":
        return []
    with reading(thread_id):
        tasks = load_tasks(from_json(row.tasks))
        if channel is None or not has_references(row.tasks):
            return tasks
        return _with_inputs(tasks, lambda inputs: without_references(inputs, channel))


def entry_tasks(head: Head, values: Values[Any]) -> Sequence[Task]:
    """The tasks that START leads to. If routing fails, `ENTRY`: the input is stored, and the run routes again."""
    try:
        return plan(head.graph, values, [(ENTRY.node, None)])
    except Exception:
        return [ENTRY]
