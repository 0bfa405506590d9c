"""What a node hands the engine when it calls a subgraph."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ilmek.graphs.compiled import Graph
from ilmek.runtime.scope.scopes import GraphScope, Halt
from ilmek.runtime.thread.head import Head


class SubgraphRun(NamedTuple):
    scope: GraphScope
    graph: Graph[Any]
    input: object
    halt: Halt  # the engine adds the subgraph's waits to it, also when the subgraph fails
    on_commit: Callable[[Head], None]  # called when the subgraph is opened, and before each of its commits


class CutShort(Exception):
    """A stop has kept the subgraph from its end. Nothing of its last superstep is stored, as nothing will follow it."""


RunSubgraph = Callable[[SubgraphRun], Awaitable[Head]]
"""The engine's way to run a subgraph. It is handed in, since the engine imports this package."""
