"""What a node can ask of its run."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Generic, TypeVarTuple, overload

from pydantic_core import from_json
from typing_extensions import TypeVar

from ilmek.arguments import checked_delay, checked_id, checked_seconds
from ilmek.errors import ArgumentError, GraphError
from ilmek.graphs.compiled import Graph, S, check_graph
from ilmek.graphs.control import Retry
from ilmek.runtime.node.attempt import Attempt, current_attempt, current_step
from ilmek.runtime.node.operations.calls import SubgraphCall
from ilmek.runtime.node.operations.mail.children import Join, spawner
from ilmek.runtime.node.operations.mail.signals import Drain, Receipt, Receive
from ilmek.runtime.node.operations.races import Race, first_of
from ilmek.runtime.node.operations.sagas import Saga
from ilmek.runtime.node.operations.steps import Step, uuid_of
from ilmek.runtime.node.operations.stoppable_steps import StoppableStep
from ilmek.runtime.node.operations.waits import Asking, Pause, Question, Sleep, checked_people
from ilmek.runtime.node.signed import refuse_inner_signed, unsigned
from ilmek.runtime.node.working import working
from ilmek.state import codec_for, shown_json
from ilmek.storage.details import details_of

Deps = TypeVar("Deps", covariant=True, default=Any)
T = TypeVar("T")
K = TypeVar("K")
Args = TypeVarTuple("Args")


class Context(Generic[Deps]):
    """A node's second argument. `Context[MyDeps]` types `deps`.

    Keys are numbered when a method is called, not when it is awaited, so `gather` numbers them as they are written.
    """

    __slots__ = ("__weakref__", "_attempt")

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def deps(self) -> Deps:
        """The run's `deps` option: clients and anything else that is not stored."""
        deps: Deps = self._attempt.run.options.deps
        return deps

    @property
    def thread_id(self) -> str:
        """The thread that this run is on."""
        return self._attempt.run.options.thread_id

    @property
    def started_by(self) -> str | None:
        """The id that was given as `by` to the call that created the thread."""
        return details_of(self._attempt.run.draft.row).get("started_by")

    @property
    def labels(self) -> dict[str, str]:
        """A copy of the thread's labels."""
        return dict(details_of(self._attempt.run.draft.row).get("labels", ()))

    @property
    def run_id(self) -> str:
        """This run. A replay has another."""
        return self._attempt.run.run_id

    @property
    def task_id(self) -> str:
        """A UUID that is the same on replay, and different for any other task, loop visit, fork or thread."""
        return uuid_of(self._attempt, "")

    @property
    def is_streamed(self) -> bool:
        """Whether anyone gets what this run emits. It can differ on replay, so never let it decide on steps."""
        return self._attempt.run.emitter is not None

    @property
    def is_stopped(self) -> bool:
        """Whether this task has had `Stopped`, which a library may have caught. It is the same on replay."""
        return self._attempt.keys.stopped_at is not None

    @property
    def node(self) -> str:
        """The name of this node."""
        return self._attempt.task.node.name

    @property
    def superstep(self) -> int:
        """How many supersteps this graph has completed on the thread. It is the same on replay."""
        return self._attempt.task.superstep.number

    @property
    def remaining_supersteps(self) -> int:
        """How many more supersteps this run's `recursion_limit` allows after this one."""
        return self._attempt.task.superstep.remaining

    @overload
    def step(
        self,
        key: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        returns: None = None,
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        stoppable: bool = False,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self,
        key: str,
        fn: Callable[[*Args], T],
        *args: *Args,
        returns: None = None,
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        stoppable: bool = False,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self,
        key: str,
        fn: Callable[[*Args], object],
        *args: *Args,
        returns: type[T],
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        stoppable: bool = False,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self,
        key: str,
        fn: Callable[[*Args], object],
        *args: *Args,
        returns: object,
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        stoppable: bool = False,
    ) -> Coroutine[Any, Any, Any]: ...
    def step(
        self,
        key: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        returns: object = None,
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        stoppable: bool = False,
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn(*args)` and commit its result. On replay the result comes back and `fn` is not called.

        The result's type is `returns`, else `fn`'s return annotation, else plain JSON. A step in flight at a crash,
        a cancellation or a lost lease may repeat: see `idempotency_key`.

        `timeout` bounds each attempt, and `retry` tries this step alone again. A stop lets the step finish, unless it
        is `stoppable`: then `fn` is cancelled, and `Stopped` is raised.
        """
        seconds = None if timeout is None else checked_seconds(timeout, "a step's timeout")
        if type(stoppable) is not bool:
            raise ArgumentError(f"stoppable must be True or False, not {stoppable!r}")
        return (StoppableStep if stoppable else Step)(self._attempt, key, fn, args, returns, seconds, retry).awaitable()

    @overload
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: type[T],
        timeout: float | timedelta | None = None,
        eager: bool = False,
        assignees: Iterable[str] | None = None,
        exclude: Iterable[str | None] = (),
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: object = None,
        timeout: float | timedelta | None = None,
        eager: bool = False,
        assignees: Iterable[str] | None = None,
        exclude: Iterable[str | None] = (),
    ) -> Coroutine[Any, Any, Any]: ...
    def interrupt(
        self,
        payload: object = None,
        *,
        key: str = "interrupt",
        answer_type: object = None,
        timeout: float | timedelta | None = None,
        eager: bool = False,
        assignees: Iterable[str] | None = None,
        exclude: Iterable[str | None] = (),
    ) -> Coroutine[Any, Any, Any]:
        """Wait for a person. The run ends as `interrupted`; once answered, the node replays and gets the answer here.

        Raises `InterruptTimeout` instead if `timeout` passes first. With `eager`, its answer continues this task
        at once, while other pauses stay open. Only the ids and groups in `assignees` may answer, and none in `exclude`.
        """
        self._require_checkpointer("ctx.interrupt")
        where = f'the answer_type of a pause in node "{self.node}"'
        answer_type, signed = unsigned(answer_type)
        codec = None if answer_type is None or answer_type is Any else codec_for(answer_type, where)
        if schema := codec.json_schema(where) if codec else None:
            refuse_inner_signed(schema)
        delay = None if timeout is None else checked_delay(timeout, "timeout")
        shown = from_json(shown_json(payload, f'the payload of a pause in node "{self.node}"'))
        if not isinstance(eager, bool):
            raise ArgumentError(f"eager must be True or False, not {eager!r}")
        asking = Asking(shown, codec, schema, eager, *checked_people(assignees, exclude), signed)
        return Question(Pause(self._attempt, key, delay, asking))

    def sleep(self, key: str, duration: float | timedelta) -> Coroutine[Any, Any, None]:
        """End the run as `sleeping`. Once the time has passed, `recover` or a worker replays the node past here."""
        self._require_checkpointer("ctx.sleep")
        delay = checked_delay(duration, "a sleep's duration")
        return Sleep(self._attempt, key, delay).awaitable()

    @overload
    def receive(
        self, name: str, *, value_type: type[T], timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def receive(
        self, name: str, *, value_type: object = None, timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def receive(
        self, name: str, *, value_type: object = None, timeout: float | timedelta | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Take the oldest signal of this name. With none there, the run ends as `sleeping` until one is delivered.

        Raises `InterruptTimeout` instead if `timeout` passes first.
        """
        self._require_checkpointer("ctx.receive")
        delay = None if timeout is None else checked_delay(timeout, "timeout")
        return Receipt(Receive(self._attempt, name, value_type, delay))

    @overload
    def drain(self, name: str, *, value_type: type[T]) -> Coroutine[Any, Any, list[T]]: ...
    @overload
    def drain(self, name: str, *, value_type: object = None) -> Coroutine[Any, Any, list[Any]]: ...
    def drain(self, name: str, *, value_type: object = None) -> Coroutine[Any, Any, list[Any]]:
        """Take all signals of this name that are there, oldest first. It never waits."""
        self._require_checkpointer("ctx.drain")
        return Receipt(Drain(self._attempt, name, value_type))

    def call(self, key: str, graph: Graph[S], input: object = None) -> Coroutine[Any, Any, S]:
        """Run another graph inside this task, as durably as this one, and give its final state."""
        check_graph(graph)
        return SubgraphCall(self._attempt, key, graph, input).awaitable()

    def spawn(self, key: str, graph: Graph[Any], input: object = None) -> Coroutine[Any, Any, str]:
        """Queue a thread of its own for any worker, exactly once and with this thread's labels, and give its id."""
        self._require_checkpointer("ctx.spawn")
        check_graph(graph)
        return Step(self._attempt, key, spawner(self._attempt, graph), (graph.name, input), str).awaitable()

    def join(self, key: str, graph: Graph[S], child: str) -> Coroutine[Any, Any, S]:
        """Give the final state of a child of this thread. Until it has one, the run ends as `sleeping`.

        Raises `ChildError` instead if the child failed, or was cancelled or deleted.
        """
        self._require_checkpointer("ctx.join")
        check_graph(graph)
        return Join(
            self._attempt, key, graph, checked_id(child, "the child's id, which `await ctx.spawn` gives,")
        ).awaitable()

    def race(self, branches: Mapping[K, Awaitable[Any]]) -> Race[K]:
        """Await branches together: `async with ctx.race({...}) as race`, then `async for name, value in race`.

        They come in the order in which they finished. Leaving the block withdraws those that are left.
        """
        return Race(self._attempt, branches)

    def first(self, branches: Mapping[K, Awaitable[Any]]) -> Coroutine[Any, Any, tuple[K, Any]]:
        """The name and value of the branch that finishes first. The others are withdrawn."""
        return first_of(Race(self._attempt, branches))

    def saga(self) -> Saga:
        """A block whose undos run, newest first, if it fails: `async with ctx.saga() as saga`, then `saga.undo`."""
        return Saga(self._attempt)

    def working(self) -> AbstractContextManager[None]:
        """A block that another branch's pause or timer does not cut short: `with ctx.working():`.

        The node halts only when the block has ended, or is at a wait of its own. On replay, outcomes that
        came after the block's own wait for it to catch up.
        """
        return working(self._attempt)

    def emit(self, payload: object) -> None:
        """Send a `custom` event to whoever streams the run. It is not recorded, and works from sync code."""
        if self._attempt.run.emitter is not None:
            self._attempt.emit("custom", payload=self._shown(payload, "the payload"))

    def emit_token(self, text: str) -> None:
        """Send a `token` event to whoever streams the run. It is not recorded, and works from sync code."""
        if not isinstance(text, str):
            raise ArgumentError(f"emit_token takes a str, not {type(text).__name__}; use emit for other values")
        if (step := current_step.get()) is not None and step[1].tokens is not None:
            step[1].tokens.append(text)
        if self._attempt.run.emitter is not None:
            self._attempt.emit("token", text=text)

    def emit_tool_call(self, call_id: str, tool: str, args: object) -> None:
        """Send a `tool_call` event: a model has asked for this tool. `args` is the parsed object, not its JSON."""
        if not isinstance(call_id, str) or not isinstance(tool, str):
            raise ArgumentError(f"emit_tool_call takes a str as call_id and as tool, not {call_id!r} and {tool!r}")
        if self._attempt.run.emitter is not None:
            self._attempt.emit("tool_call", call_id=call_id, tool=tool, args=self._shown(args, "the tool's arguments"))

    def emit_tool_result(self, call_id: str, result: object) -> None:
        """Send a `tool_result` event: what the model is told about that call."""
        if not isinstance(call_id, str):
            raise ArgumentError(f"emit_tool_result takes a str as call_id, not {call_id!r}")
        if self._attempt.run.emitter is not None:
            self._attempt.emit("tool_result", call_id=call_id, result=self._shown(result, "the tool's result"))

    def _shown(self, value: object, what: str) -> Any:
        return from_json(shown_json(value, f'{what} that node "{self.node}" emitted'))

    def _require_checkpointer(self, what: str) -> None:
        if self._attempt.run.options.checkpointer is None:
            raise GraphError(
                f'node "{self.node}" called {what}, and this run has no checkpointer to keep the thread; '
                "pass checkpointer=, such as InMemoryCheckpointer()"
            )


def current_context() -> Context[Any]:
    """The context of the running node, for code that it calls, such as an agent's tool."""
    if (attempt := current_attempt.get()) is None:
        raise GraphError(
            "current_context() was called outside a node. In a thread of your own, use asyncio.to_thread, or pass ctx"
        )
    return context_of(attempt)


def context_of(attempt: Attempt) -> Context[Any]:
    """One for each attempt, so that a library can keep what it knows of a pass under its context."""
    if attempt.context is None:
        attempt.allow_operations()
        attempt.context = Context(attempt)
    context: Context[Any] = attempt.context
    return context


def attempt_of(ctx: Context[Any]) -> Attempt:
    """For operations that are not methods of the context. A function, so that it is no public attribute."""
    return ctx._attempt
