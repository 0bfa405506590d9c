"""One run of an agent as steps of its node. The keys made here are stored, so their form must not change."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote
from weakref import WeakKeyDictionary

from pydantic_core import to_jsonable_python

from ilmek import ArgumentError, Context, GraphError, Stopped, idempotency_key

_LONGEST_PART = 100  # some gateways pack a signature of several kilobytes into a call's id

NOT_RUN = "The run was stopped, and this call was not completed."  # what the model is told


class _Place(NamedTuple):
    """Where in a node's agents the running code is."""

    ctx: Context[Any]
    prefix: str
    outer_step: str | None  # the step of another run that this whole run is inside, if any
    assignees: tuple[str, ...] | None


_place: ContextVar[_Place | None] = ContextVar("ilmek_agent_place", default=None)
_seen: WeakKeyDictionary[Context[Any], Counter[object]] = WeakKeyDictionary()  # a context lasts for one pass


class Recording:
    """Keys look like `agent:model`, `agent:model.2` and `agent.2:tool:refund:call_1`.

    They are numbered here, since an SDK moves between asyncio tasks as it likes, and strict mode refuses one key from
    two tasks.
    """

    def __init__(self, ctx: Context[Any], prompt: str, assignees: Iterable[str] | None = None) -> None:
        if not isinstance(ctx, Context):
            raise ArgumentError(f"run_agent takes the node's ctx first, not a {type(ctx).__name__}")
        self.ctx = ctx
        self._seen = _seen.setdefault(ctx, Counter())
        outer, step = _place.get(), _current_step()
        inherited = None if outer is None else outer.assignees
        if outer is not None and outer.ctx is not ctx:  # this node is in a graph that an agent's tool runs
            outer = None
        if outer is not None and step != outer.outer_step:
            raise GraphError(
                f'node "{ctx.node}" called run_agent inside a tool, which is one step. Run the sub-agent there as its '
                "SDK does; or, to give it steps of its own, use durable=False on a Pydantic AI tool, or Agent.as_tool"
            )
        self.is_nested = outer is not None
        # A sub-agent must be no way around the people who approve for its caller.
        self.assignees = inherited if assignees is None else _checked(assignees)
        base = "agent" if outer is None else f"{outer.prefix}:agent"
        self.name = self._numbered(base)
        self._outer_step = step
        # A run is known by its prompt, so that strict mode notices a deploy that gives its number to another run.
        # Runs with one prompt are counted apart, so that unchanged code never looks like that.
        self._seen[base, prompt] += 1
        self._identity = (base, prompt, self._seen[base, prompt])
        self._open_calls: set[str] = set()

    @property
    def is_in_step(self) -> bool:
        return _current_step() != self._outer_step

    def running(self) -> AbstractContextManager[None]:
        return self._at(self.name)

    def within(self, *parts: str) -> AbstractContextManager[None]:
        """Steps made in this block get keys of their own, whatever runs beside it."""
        return self._at(self._under(parts))

    async def step(self, parts: tuple[str, ...], body: Callable[[], Awaitable[Any]]) -> Any:
        """`body` gives plain JSON. A stop lets it through, so that the run ends only where its history is whole."""
        key = self.key(*parts)
        try:
            return await self._step(key, body, stoppable=False)
        except Stopped:
            return await self._step(key, body, stoppable=False)

    def request(self, body: Callable[[], Awaitable[Any]]) -> Coroutine[Any, Any, Any]:
        """A model request. After a stop, this is where the run ends."""
        return self._step(self.key("model"), body, stoppable=True)

    def tool_call(self, parts: tuple[str, ...], body: Callable[[], Awaitable[Any]]) -> Coroutine[Any, Any, Any]:
        """One in flight finishes, and after a stop none begins. Answer its `Stopped` with `NOT_RUN`."""
        return self._step(self.key(*parts), body, stoppable=self.ctx.is_stopped)

    def _step(self, key: str, body: Callable[[], Awaitable[Any]], *, stoppable: bool) -> Coroutine[Any, Any, Any]:
        async def agent_step(*identity: object) -> Any:
            return await body()

        return self.ctx.step(key, agent_step, key.removeprefix(self.name), *self._identity, stoppable=stoppable)

    def key(self, *parts: str) -> str:
        return self._numbered(self._under(parts))

    def show_call(self, call_id: str, tool: str, args: object) -> None:
        if self.ctx.is_streamed and call_id not in self._open_calls:
            self._open_calls.add(call_id)
            self.ctx.emit_tool_call(call_id, tool, as_json(args))

    def show_result(self, call_id: str, result: object) -> None:
        """Only the first result of a call that was shown."""
        if call_id in self._open_calls:
            self._open_calls.remove(call_id)
            self.ctx.emit_tool_result(call_id, as_json(result))

    @contextmanager
    def _at(self, prefix: str) -> Iterator[None]:
        before = _place.get()
        _place.set(_Place(self.ctx, prefix, self._outer_step, self.assignees))
        try:
            with self.ctx.working():  # an SDK does much between two steps, and a wait beside it must not end that
                yield
        finally:
            _place.set(before)

    def _under(self, parts: tuple[str, ...]) -> str:
        place = _place.get()
        return ":".join([place.prefix if place and place.ctx is self.ctx else self.name, *map(_part, parts)])

    def _numbered(self, key: str) -> str:
        self._seen[key] = number = self._seen[key] + 1
        return key if number == 1 else f"{key}.{number}"


def as_json(value: object) -> Any:
    """For showing. An agent must not fail because someone is watching."""
    try:
        return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
    except ValueError:  # such as text with a lone surrogate
        return ascii(value)


def _checked(assignees: Iterable[str]) -> tuple[str, ...]:
    """Now, and not at the first approval, when the model has been paid."""
    names = (assignees,) if isinstance(assignees, str) else tuple(assignees) if isinstance(assignees, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError('assignees is a list of at least one id or group, as in ["finance"]; or None for anyone')
    return names


def _part(text: str) -> str:
    """A model chooses tools' names and calls' ids, so they may hold anything."""
    part = quote(text, safe="", errors="backslashreplace").replace(".", "%2E")
    return part if len(part) <= _LONGEST_PART else f"{part[:40]}~{hashlib.sha256(part.encode()).hexdigest()[:16]}"


def _current_step() -> str | None:
    try:
        return idempotency_key()
    except GraphError:
        return None
