"""A graph once it is built."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from ilmek.errors import ArgumentError
from ilmek.graphs.control import Retry, Route
from ilmek.graphs.document import GraphSpec
from ilmek.graphs.limits import Limit
from ilmek.notes import add_note
from ilmek.state import Codec, Schema, input_codec

S = TypeVar("S", bound=BaseModel)

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Node:
    name: str
    position: int  # in the order of declaration, which is the order of the fold
    fn: Callable[..., Any]
    is_async: bool
    can_suspend: bool  # false for an `async def` with no `await`, which needs no asyncio task of its own
    takes_context: bool
    retry: Retry | None
    timeout: float | None
    defer: bool

    @cached_property
    def input(self) -> Codec:
        """The codec of what a `Send` gives this node. Made on first use, since most nodes only ever take the state."""
        return input_codec(self.fn, f'the input of node "{self.name}"')

    def explain(self, error: Exception) -> None:
        """Add a note if the node failed because a decorator hides how many arguments it takes."""
        if isinstance(error, TypeError) and "positional argument" in str(error) and _takes_any_arguments(self.fn):
            add_note(
                error,
                f'node "{self.name}" takes *args, so ilmek cannot tell whether to give it (state) or (state, ctx); '
                "if it is a decorator's wrapper, put @functools.wraps(fn) on it",
            )


def _takes_any_arguments(fn: Callable[..., Any]) -> bool:
    if not inspect.isfunction(fn) or hasattr(fn, "__wrapped__"):
        return False
    return bool(fn.__code__.co_flags & inspect.CO_VARARGS)


@dataclass(frozen=True, slots=True)
class Edge:
    source: str
    target: str
    when: Callable[[Any], object] | None


@dataclass(frozen=True, slots=True)
class Router:
    source: str
    fn: Callable[[Any], Route]
    targets: tuple[str, ...] | None


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Generic[S]):
    """An immutable graph, made by `graph(...).compile()`. One serves any number of threads and runs at once."""

    name: str
    version: int
    _schema: Schema[S]
    _upgrades: Mapping[int, Upgrade]
    _nodes: Mapping[str, Node]
    _exits: Mapping[str, tuple[Edge | Router, ...]]
    _spec: GraphSpec | None = None  # its own copy of the document that it was made from
    publish: bool = False
    limits: tuple[Limit, ...] = ()

    @cached_property
    def _limited_by(self) -> tuple[str, ...]:
        """The labels that its limits name."""
        return tuple(sorted({limit.per for limit in self.limits if limit.per is not None}))

    @property
    def state_model(self) -> type[S]:
        """The model that it was built with."""
        return self._schema.model

    @property
    def nodes(self) -> list[str]:
        """Their names, in the order of declaration."""
        return list(self._nodes)

    @property
    def edges(self) -> list[tuple[str, str | None, bool]]:
        """Source, target, and whether a guard or a router decides. A router without `targets` has the target `None`."""
        edges: list[tuple[str, str | None, bool]] = []
        for way in (way for exits in self._exits.values() for way in exits):
            if isinstance(way, Edge):
                edges.append((way.source, way.target, way.when is not None))
            else:
                edges += [(way.source, target, True) for target in way.targets or [None]]
        return list(dict.fromkeys(edges))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}, version {self.version}, {len(self._nodes)} nodes>"


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"expected a Graph, not a {type(graph).__name__}; end graph(...) with .compile()")
