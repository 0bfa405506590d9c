"""What people who are not operators may do with a graph."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, get_args

from ilmek import Actor, ArgumentError, Graph
from ilmek.events import Event

# No `state` event is stored.
EVENT_TYPES = tuple(name for kind in get_args(Event) if (name := kind.model_fields["type"].default) != "state")


class Public:
    """Opens a graph to everyone who is authenticated, each for the threads that they started.

    They write the state's `input` fields, see its `output` fields, and get these types of `events`. `message(text)`
    turns a chat message into input, and `labels(actor)` gives the labels of a thread that they start.
    """

    def __init__(
        self,
        graph: Graph[Any],
        *,
        input: Iterable[str] = (),
        output: Iterable[str] = (),
        events: Iterable[str] = ("token",),
        message: Callable[[str], object] | None = None,
        labels: Callable[[Actor], Mapping[str, str]] | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentError(f"Public takes a Graph, not a {type(graph).__name__}; end graph(...) with .compile()")
        for name, hook in (("message", message), ("labels", labels)):
            if hook is not None and not callable(hook):
                raise ArgumentError(f"Public's {name}= must be a function, not a {type(hook).__name__}")
        state = graph.state_model
        self.graph = graph
        self.input = _checked(input, state.model_fields, "input")
        self.output = _checked(output, [*state.model_fields, *state.model_computed_fields], "output")
        self.events = _checked(events, EVENT_TYPES, "events")
        self.message = message
        self.labels = labels


def _checked(names: Iterable[str], known: Collection[str], option: str) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else tuple(names)
    for name in given:
        if name not in known:
            raise ArgumentError(f"Public's {option}= names {name!r}, which is not one of {', '.join(known)}")
    return given
