"""Building a graph, and refusing the mistakes that can be seen before it runs."""

import dis
import inspect
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import MappingProxyType, UnionType
from typing import Any, Generic, Self, Union, get_args, get_origin

from typing_extensions import is_protocol

from ilmek.arguments import checked_count, checked_name, checked_seconds
from ilmek.errors import GraphError
from ilmek.graphs.compiled import Edge, Graph, Node, Router, S, Upgrade
from ilmek.graphs.control import END, START, Retry, Route
from ilmek.graphs.limits import Limit, checked_limits
from ilmek.graphs.routing import unknown_node
from ilmek.state import Schema, parameter_annotation, peel


def graph(
    name: str,
    state: type[S],
    /,
    *,
    version: int = 1,
    upgrades: Mapping[int, Upgrade] | None = None,
    publish: bool = False,
    limits: Iterable[Limit] = (),
) -> "GraphBuilder[S]":
    """Start a graph whose state is this model.

    `upgrades[n]` turns version n's state, as plain JSON, into that of version n + 1. With `publish`, the events of
    every run are stored, for `Checkpointer.subscribe`. `limits` bound what workers run.
    """
    return GraphBuilder(name, state, version=version, upgrades=upgrades, publish=publish, limits=limits)


class GraphBuilder(Generic[S]):
    """Collects nodes and edges, in any order. Each method returns the builder."""

    def __init__(
        self,
        name: str,
        state: type[S],
        /,
        *,
        version: int = 1,
        upgrades: Mapping[int, Upgrade] | None = None,
        publish: bool = False,
        limits: Iterable[Limit] = (),
    ) -> None:
        self._name = checked_name(name, "graph name")
        self._version = checked_count(version, "version")
        if not isinstance(publish, bool):
            raise GraphError(f'graph "{name}" has publish={publish!r}; pass True or False')
        self._publish = publish
        if upgrades is not None and not isinstance(upgrades, Mapping):
            raise GraphError(f'the upgrades of graph "{name}" must be a dict from each older version to its function')
        self._upgrades = dict(upgrades or {})
        for old, upgrade in self._upgrades.items():
            if not isinstance(old, int) or not 1 <= old < version:
                raise GraphError(
                    f'graph "{name}" is version {version} and cannot upgrade from {old!r}; '
                    "each key of upgrades is the older version that its function reads"
                )
            _check_pure(upgrade, f"the upgrade from version {old}")
        self._limits = checked_limits(limits)
        self._schema = Schema(state)
        self._nodes: dict[str, Node] = {}
        self._exits: list[Edge | Router] = []

    def node(
        self,
        name: str,
        fn: Callable[[Any], object] | Callable[[Any, Any], object],
        *,
        retry: Retry | None = None,
        timeout: float | timedelta | None = None,
        defer: bool = False,
    ) -> Self:
        """Add `fn(state)` or `fn(state, ctx)`, async or sync. Updates fold in the order that nodes are added.

        `timeout` bounds one attempt. A node with `defer` waits until only deferred tasks are left.
        """
        name = checked_name(name, "node name")
        if name in (START, END):
            raise GraphError(f'node name "{name}" is reserved for START and END; choose another')
        if name in self._nodes:
            raise GraphError(f'graph "{self._name}" already has a node "{name}"; give each node its own name')
        if set(name) & set(":#/"):
            raise GraphError(f'node name "{name}" contains ":", "#" or "/", which separate the parts of a pause\'s id')
        if retry is not None and not isinstance(retry, Retry):
            raise GraphError(f'node "{name}" has retry={retry!r}; pass Retry(attempts=...)')
        self._nodes[name] = Node(
            name=name,
            position=len(self._nodes),
            fn=fn,
            takes_context=_takes_context(name, fn),
            is_async=inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__),
            can_suspend=_can_suspend(fn),
            retry=retry,
            timeout=None if timeout is None else checked_seconds(timeout, f'the timeout of node "{name}"'),
            defer=defer,
        )
        return self

    def edge(self, source: str, target: str, when: Callable[[S], object] | None = None) -> Self:
        """Run `target` after `source`; with `when`, only if it holds for the state after the fold."""
        source, target = checked_name(source, "an edge's source"), checked_name(target, "an edge's target")
        if when is not None:
            _check_pure(when, f'the guard from "{source}" to "{target}"')
        self._exits.append(Edge(source, target, when))
        return self

    def router(self, source: str, fn: Callable[[S], Route], targets: Iterable[str] | None = None) -> Self:
        """After `source`, run what `fn(state)` names: a node, `END`, a `Send`, or a list of them.

        `targets` declares the nodes that it may name, to be checked and drawn.
        """
        source = checked_name(source, "a router's source")
        _check_pure(fn, f'the router after "{source}"')
        if isinstance(targets, str | Mapping) or not isinstance(targets, Iterable | None):
            raise GraphError(f'the targets of the router after "{source}" must be a list of node names')
        declared = None if targets is None else tuple(checked_name(each, "a router's target") for each in targets)
        self._exits.append(Router(source, fn, declared))
        return self

    def compile(self) -> Graph[S]:
        """Check the graph as a whole and freeze it. Later changes to the builder do not reach it."""
        exits: dict[str, list[Edge | Router]] = {}
        for way in self._exits:
            self._check_ends(way)
            exits.setdefault(way.source, []).append(way)
        if START not in exits:
            raise GraphError(f'nothing leaves START in graph "{self._name}"; add .edge(START, <first node>)')
        return Graph(
            self._name,
            self._version,
            self._schema,
            MappingProxyType(dict(self._upgrades)),
            MappingProxyType(dict(self._nodes)),
            MappingProxyType({source: tuple(ways) for source, ways in exits.items()}),
            publish=self._publish,
            limits=self._limits,
        )

    def _check_ends(self, way: Edge | Router) -> None:
        what = "an edge" if isinstance(way, Edge) else "a router"
        if way.source == END:
            raise GraphError(f"{what} leaves END, where a branch is over; start it from a node")
        if way.source != START and way.source not in self._nodes:
            raise unknown_node(f"{what} leaves", way.source, self._nodes)
        for target in (way.target,) if isinstance(way, Edge) else way.targets or ():
            if target == START:
                raise GraphError(f'{what} from "{way.source}" leads to START; lead it to the first node instead')
            if target != END and target not in self._nodes:
                raise unknown_node(f'{what} from "{way.source}" leads to', target, self._nodes)


def _accepts(fn: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        return count == 1
    return True


def _takes_context(name: str, fn: Callable[..., object]) -> bool:
    if isinstance(fn, Graph):
        raise GraphError(f'node "{name}" is a graph; run it from a function with `await ctx.call(key, graph, input)`')
    with_state, with_context = _accepts(fn, 1), _accepts(fn, 2)
    if not with_state and not with_context:
        raise GraphError(f'node "{name}" must be a function that takes (state) or (state, ctx)')
    if not (with_state and with_context):
        return with_context
    # An optional second parameter is usually a captured loop variable, as in `lambda state, n=n: ...`.
    second = list(inspect.signature(fn).parameters.values())[:2][-1]
    if "Context" in str(second.annotation):
        return not _names_another_class(fn)
    return second.kind is second.VAR_POSITIONAL or second.name == "ctx"


def _names_another_class(fn: Callable[..., object]) -> bool:
    """Whether the second parameter is surely not for our `Context`, as an `ssl.SSLContext | None` is not."""
    try:
        annotation = peel(parameter_annotation(fn, 1))[0]
    except Exception:  # its name may be imported only for type checkers
        return False
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return all(
        isinstance(cls, type)
        and not is_protocol(cls)
        and not any(base.__module__.startswith("ilmek.") for base in cls.__mro__)
        and cls is not inspect.Parameter.empty
        for cls in (get_origin(member) or member for member in (peel(each)[0] for each in members))
    )


def _can_suspend(fn: Callable[..., object]) -> bool:
    if not inspect.isfunction(fn) or not fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return any(instruction.opname == "YIELD_VALUE" for instruction in dis.get_instructions(fn))


def _check_pure(fn: Callable[..., object], what: str) -> None:
    if inspect.iscoroutinefunction(fn) or not _accepts(fn, 1):
        raise GraphError(f"{what} must be a plain function of the state alone; do async work in a node")
