"""What a node can ask of its run."""

from collections.abc import Awaitable, Callable, Coroutine
from datetime import timedelta
from typing import Any, Generic, TypeVarTuple, overload

from pydantic_core import from_json
from typing_extensions import TypeVar

from ilmek.arguments import checked_delay
from ilmek.errors import ArgumentError, GraphError
from ilmek.graphs.compiled import Graph, S, check_graph
from ilmek.runtime import waits
from ilmek.runtime.attempt import Attempt
from ilmek.runtime.steps import Perform, Step
from ilmek.state import codec_for, result_codec, shown_json
from ilmek.storage import journal as kinds
from ilmek.storage.checkpointer import Checkpointer

Deps = TypeVar("Deps", covariant=True, default=Any)
T = TypeVar("T")
Args = TypeVarTuple("Args")


class Context(Generic[Deps]):
    """A node's second argument. `Context[MyDeps]` types `deps`.

    Keys are numbered when a method is called, not when it is awaited, so `gather` numbers them as they are written.
    """

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def deps(self) -> Deps:
        """The run's `deps` option: clients and anything else that is not stored."""
        deps: Deps = self._attempt.shared.options.deps
        return deps

    @property
    def thread_id(self) -> str:
        """The thread that this run is on."""
        return self._attempt.shared.options.thread_id

    @property
    def run_id(self) -> str:
        """This run. A replay has another."""
        return self._attempt.shared.run_id

    @property
    def node(self) -> str:
        """The name of this node."""
        return self._attempt.site.node.name

    @property
    def superstep(self) -> int:
        """How many supersteps this graph has completed on the thread. It is the same on replay."""
        return self._attempt.site.frame.superstep

    @property
    def remaining_supersteps(self) -> int:
        """How many more supersteps this run's `recursion_limit` allows after this one."""
        return self._attempt.site.frame.remaining

    @overload
    def step(
        self, key: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, returns: None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, key: str, fn: Callable[[*Args], T], *args: *Args, returns: None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, key: str, fn: Callable[[*Args], object], *args: *Args, returns: type[T]
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, key: str, fn: Callable[[*Args], object], *args: *Args, returns: object
    ) -> Coroutine[Any, Any, Any]: ...
    def step(
        self, key: str, fn: Callable[[*Args], Any], *args: *Args, returns: object = None
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn(*args)` and commit its result. On replay the result comes back and `fn` is not called.

        The result's type is `returns`, else `fn`'s return annotation, else plain JSON. A step in flight at a crash,
        a cancellation or a lost lease may repeat: see `idempotency_key`.
        """
        step = self._new_step(key, fn, returns)
        return step.use.awaiting(step.run(step.call, fn, args))

    @overload
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: type[T],
        timeout: float | timedelta | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: object = None,
        timeout: float | timedelta | None = None,
    ) -> Coroutine[Any, Any, Any]: ...
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: object = None,
        timeout: float | timedelta | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Wait for a person. The run ends as `interrupted`; once answered, the node replays and gets the answer here.

        Raises `InterruptTimeout` instead if `timeout` passes first.
        """
        self._require_checkpointer("ctx.interrupt")
        where = f'the answer_type of a pause in node "{self.node}"'
        codec = None if answer_type is None or answer_type is Any else codec_for(answer_type, where)
        schema = codec.json_schema(where) if codec else None
        delay = None if timeout is None else checked_delay(timeout, "timeout")
        shown = from_json(shown_json(payload, f'the payload of a pause in node "{self.node}"'))
        use = self._attempt.use(key, kinds.PAUSE_KINDS, "a pause")
        return waits.Question(
            self._attempt, use, use.awaiting(waits.pause(self._attempt, use, shown, codec, schema, delay))
        )

    def sleep(self, key: str, duration: float | timedelta) -> Coroutine[Any, Any, None]:
        """End the run as `sleeping`. Once the time has passed, `recover` or a worker replays the node past here."""
        self._require_checkpointer("ctx.sleep")
        delay = checked_delay(duration, "a sleep's duration")
        use = self._attempt.use(key, kinds.TIMER_KINDS, "a sleep")
        return use.awaiting(waits.sleep(self._attempt, use, delay))

    def call(self, key: str, graph: Graph[S], input: object = None) -> Coroutine[Any, Any, S]:
        """Run another graph inside this task, as durably as this one, and give its final state."""
        from ilmek.runtime.subgraphs import call  # a subgraph's nodes have contexts in their turn

        check_graph(graph)
        use = self._attempt.use(key, kinds.CALL_KINDS, "a subgraph call")
        return use.awaiting(call(self._attempt, use, graph, input))

    def emit(self, payload: object) -> None:
        """Send a `custom` event to whoever streams the run. It is not recorded, and works from sync code."""
        if self._attempt.shared.emitter is not None:
            shown = from_json(shown_json(payload, f'the payload that node "{self.node}" emitted'))
            self._attempt.site.emit("custom", payload=shown)

    def emit_token(self, text: str) -> None:
        """Send a `token` event to whoever streams the run. It is not recorded, and works from sync code."""
        if not isinstance(text, str):
            raise ArgumentError(f"emit_token takes a str, not {type(text).__name__}; use emit for other values")
        self._attempt.site.emit("token", text=text)

    @property
    def _checkpointer(self) -> Checkpointer | None:
        return self._attempt.shared.options.checkpointer

    def _step_through(
        self, key: str, fn: Callable[..., Any], returns: object, perform: Perform
    ) -> Coroutine[Any, Any, Any]:
        """A step whose entry `perform` commits, for `ilmek_sql.transaction`."""
        step = self._new_step(key, fn, returns)
        return step.use.awaiting(step.run(step.call_through, perform))

    def _new_step(self, key: str, fn: Callable[..., Any], returns: object) -> Step:
        if not callable(fn):
            if isinstance(fn, Coroutine):
                fn.close()
            raise GraphError(
                f'a step in node "{self.node}" was given a {type(fn).__name__}, not a function; '
                "write ctx.step(key, fn, arg), not ctx.step(key, fn(arg))"
            )
        codec = result_codec(fn, returns, f'the result of step "{key}"')
        return Step(self._attempt, self._attempt.use(key, kinds.STEP_KINDS, "a step"), codec)

    def _require_checkpointer(self, what: str) -> None:
        if self._checkpointer is None:
            raise GraphError(
                f'node "{self.node}" called {what}, and this run has no checkpointer to keep the thread; '
                "pass checkpointer=, such as InMemoryCheckpointer()"
            )
