"""What the app serves, and who may see and do what. Every route asks here."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from ilmek import Actor, ArgumentError, Checkpointer, Graph, Pending, ThreadInfo
from ilmek.web.problems import NOT_ACCEPTED, Problem
from ilmek.web.public import Public

Served = Graph[Any] | Public

# Where a pause's `rejected` begins to quote what a validator raised. Nothing marks the quotation's end.
_QUOTATION = re.compile(
    r"(?:(?<=^the answer is not valid: )\w+: |(?<=: |; )(?:Value error|Assertion failed), ).*", re.S
)


class Site:
    """The arguments of `create_app`."""

    def __init__(
        self, graphs: Served | Iterable[Served], checkpointer: Checkpointer, authenticate: Callable[[Request], object]
    ) -> None:
        if not isinstance(checkpointer, Checkpointer):
            raise ArgumentError(f"create_app needs a Checkpointer, not a {type(checkpointer).__name__}")
        if not callable(authenticate):
            raise ArgumentError("authenticate= must be a function that takes the request and gives an Actor or None")
        self.checkpointer = checkpointer
        self._authenticate = authenticate
        self.graphs: dict[str, Graph[Any]] = {}
        self.public: dict[str, Public] = {}
        if isinstance(graphs, Mapping):
            graphs = graphs.values()
        for member in graphs if isinstance(graphs, Iterable) else [graphs]:
            self._add(member)
        if not self.graphs:
            raise ArgumentError("create_app needs at least one graph")

    async def actor_of(self, request: Request) -> Actor:
        is_async = inspect.iscoroutinefunction(self._authenticate)
        found = self._authenticate(request) if is_async else await run_in_threadpool(self._authenticate, request)
        actor = await found if inspect.isawaitable(found) else found
        if actor is None:
            raise Problem("unauthenticated")
        if not isinstance(actor, Actor):
            raise TypeError(f"authenticate must give an Actor or None, not a {type(actor).__name__}")
        return actor

    def _add(self, member: Served) -> None:
        graph = member.graph if isinstance(member, Public) else member
        if not isinstance(graph, Graph):
            raise ArgumentError(f"create_app takes compiled graphs and Public ones, not a {type(graph).__name__}")
        if graph.name in self.graphs:
            raise ArgumentError(f'two graphs are named "{graph.name}"; give each once, as Public or not')
        self.graphs[graph.name] = graph
        if isinstance(member, Public):
            self.public[graph.name] = member


class On(TypedDict):
    thread_id: str
    checkpointer: Checkpointer


@dataclass(frozen=True, slots=True)
class Access:
    """One request's actor. What is not theirs is refused just as if it did not exist."""

    site: Site
    actor: Actor
    idempotency_key: str | None = None

    @property
    def checkpointer(self) -> Checkpointer:
        return self.site.checkpointer

    def on(self, thread_id: str) -> On:
        return On(thread_id=thread_id, checkpointer=self.checkpointer)

    def request_id(self, *target: str) -> str | None:
        """The Idempotency-Key, kept apart from other actors' keys and from the same key on another target."""
        if self.idempotency_key is None:
            return None
        return hashlib.sha256(json.dumps([self.actor.id, self.idempotency_key, *target]).encode()).hexdigest()

    def limits(self, graph: str) -> Public | None:
        """What bounds this actor in a graph that they may use. Nothing bounds an operator."""
        return None if self.actor.operator else self.site.public[graph]

    def require_operator(self) -> None:
        if not self.actor.operator:
            raise Problem("forbidden", "Only an operator may do this.")

    def may_use(self, graph: str) -> bool:
        return graph in (self.site.graphs if self.actor.operator else self.site.public)

    def graph(self, name: str) -> Graph[Any]:
        if not self.may_use(name):
            raise Problem("unknown", "There is no such graph.")
        return self.site.graphs[name]

    def graph_of(self, info: ThreadInfo) -> Graph[Any]:
        if info.graph not in self.site.graphs:
            raise Problem("incompatible", f'This server does not have the graph "{info.graph}".')
        return self.site.graphs[info.graph]

    def may_read(self, info: ThreadInfo) -> bool:
        return self.actor.operator or (info.started_by == self.actor.id and info.graph in self.site.public)

    async def thread(self, thread_id: str) -> ThreadInfo:
        info = await self.checkpointer.describe(thread_id)
        if info is None or not self.may_read(info):
            raise no_thread()
        return info

    async def operated_thread(self, thread_id: str) -> ThreadInfo:
        info = await self.thread(thread_id)
        self.require_operator()
        return info

    def is_named_by(self, pause: Pending) -> bool:
        return self._is_among(pause.assignees or ())

    def may_answer(self, pause: Pending) -> bool:
        """A pause without assignees is for operators, so that nobody approves their own request by default."""
        is_asked = self.is_named_by(pause) if pause.assignees else self.actor.operator
        return is_asked and not self._is_among(pause.exclude)

    def may_see(self, pause: Pending) -> bool:
        return self.actor.operator or self.may_answer(pause)

    def shown(self, pause: Pending) -> Pending:
        if self.actor.operator or pause.rejected is None:
            return pause
        return pause.model_copy(update={"rejected": _QUOTATION.sub(NOT_ACCEPTED, pause.rejected)})

    def _is_among(self, names: Iterable[str]) -> bool:
        return not {self.actor.id, *self.actor.groups}.isdisjoint(names)


def no_thread() -> Problem:
    return Problem("unknown", "There is no such thread, or it is not yours.")


async def _access(request: Request) -> Access:
    access: Access = request.state.ilmek_access
    return access


Caller = Annotated[Access, Depends(_access)]
