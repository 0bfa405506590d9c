"""Which tasks a superstep leads to."""

import difflib
import inspect
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from ilmek.arguments import MAX_TASKS
from ilmek.errors import GraphError, LimitError
from ilmek.graphs.compiled import Edge, Graph, Router
from ilmek.graphs.control import END, START, Send
from ilmek.notes import add_note
from ilmek.state import Values, WrongTypeError, json_name


class Task(NamedTuple):
    """One execution of a node: on the state, or for a send on `input`, which is JSON."""

    node: str
    input: str | None = None


ENTRY = Task(START)
"""The task that is stored when routing from START fails, so that `recover` routes again."""


def dump_tasks(tasks: Sequence[Task]) -> str:
    if len(tasks) == 1 and tasks[0].input is None:
        return f"[{json_name(tasks[0].node)}]"
    parts = [json_name(node) if sent is None else f"[{json_name(node)},{sent}]" for node, sent in tasks]
    return f"[{','.join(parts)}]"


def load_tasks(stored: Iterable[Any]) -> list[Task]:
    return [Task(item) if isinstance(item, str) else Task(item[0], to_json(item[1]).decode()) for item in stored]


def task_names(tasks: Sequence[Task]) -> list[str]:
    """`node` for a plain task and `node#n` for a node's n-th send."""
    if len(tasks) == 1 and tasks[0].input is None:
        return [tasks[0].node]
    sends: Counter[str] = Counter()
    names = []
    for task in tasks:
        if task.input is None:
            names.append(task.node)
        else:
            names.append(f"{task.node}#{sends[task.node]}")
            sends[task.node] += 1
    return names


def in_fold_order(graph: Graph[Any], tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: (graph._nodes[task.node].position, task.input is not None))


def split_deferred(graph: Graph[Any], tasks: Sequence[Task]) -> tuple[Sequence[Task], Sequence[Task]]:
    """The tasks that run in this superstep, and those that wait for a later one."""
    if len(tasks) == 1:
        return tasks, ()
    ready = [task for task in tasks if not graph._nodes[task.node].defer]
    return (ready, [task for task in tasks if graph._nodes[task.node].defer]) if ready else (tasks, ())


def plan(
    graph: Graph[Any],
    values: Values[Any],
    finished: Iterable[tuple[str, Sequence[Task] | None]],
    deferred: Sequence[Task] = (),
) -> list[Task]:
    """The next superstep's tasks, from each finished task's node and its `goto`, if it gave one."""
    found = list(deferred)
    followed = set()
    for node, goto in finished:
        if goto is not None:
            found += goto
        elif node not in followed:
            followed.add(node)
            for way in graph._exits.get(node, ()):
                found += _follow(graph, way, values)
    if len(found) <= 1:
        return found
    tasks = [*{task for task in found if task.input is None}, *(task for task in found if task.input is not None)]
    _check_size(len(tasks))
    return in_fold_order(graph, tasks)


def _follow(graph: Graph[Any], way: Edge | Router, values: Values[Any]) -> Sequence[Task]:
    try:
        if isinstance(way, Router):
            return resolve(graph, way.fn(values.view()), f'the router after "{way.source}"', way.targets)
        holds = True if way.when is None else way.when(values.view())
        if inspect.iscoroutine(holds):
            holds.close()
            raise GraphError(f'the guard to "{way.target}" returned a coroutine; do async work in a node')
        return (Task(way.target),) if holds and way.target != END else ()
    except Exception as error:
        add_note(error, f'while routing from node "{way.source}"')
        raise


def resolve(graph: Graph[Any], route: object, who: str, allowed: Collection[str] | None = None) -> list[Task]:
    """Check what a router or a `goto` named, and turn it into tasks."""
    if type(route) is str and route in graph._nodes and (allowed is None or route in allowed):
        return [Task(route)]
    items = route if isinstance(route, list | tuple) else (route,)
    if len(items) > MAX_TASKS:
        _check_size(sum(isinstance(item, Send) for item in items))
    tasks = []
    for item in items:
        name = item.node if isinstance(item, Send) else item
        if not isinstance(name, str):
            raise GraphError(f"{who} gave a {type(name).__name__}; give a node's name, END, a Send or a list of them")
        if item == END:
            continue
        if (node := graph._nodes.get(name)) is None:
            raise unknown_node(f"{who} named", name, graph._nodes)
        if allowed is not None and name not in allowed:
            raise GraphError(f'{who} named "{name}", which is not among its targets ({_listed(allowed)}); add it there')
        try:
            sent = node.input.encode(item.input, f'the input sent to "{name}"')[0] if isinstance(item, Send) else None
        except WrongTypeError as error:
            raise GraphError(f"{who} made a Send that does not fit the node's first parameter: {error}") from error
        tasks.append(Task(node.name, sent))
    return tasks


def unknown_node(context: str, name: str, known: Collection[str]) -> GraphError:
    nearest = difflib.get_close_matches(name, known, n=1)
    if name.upper() in ("START", "END"):
        hint = f"for the graph's {name.lower()}, use the constant ilmek.{name.upper()}"
    else:
        hint = f'did you mean "{nearest[0]}"?' if nearest else f"the nodes are: {_listed(known)}"
    return GraphError(f'{context} unknown node "{name[:300]}" ({hint})')


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def _check_size(count: int) -> None:
    if count > MAX_TASKS:
        raise LimitError(f"a superstep would have {count:,} tasks and the limit is {MAX_TASKS:,}; send work in batches")
