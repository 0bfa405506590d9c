"""The types of event. Users import them from `ilmek.events`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, PlainSerializer
from pydantic_core import to_jsonable_python

from ilmek.errors import ArgumentError
from ilmek.storage.listings import Pending
from ilmek.storage.shown.results import Result
from ilmek.storage.status import Status


def _state_as_json(state: BaseModel) -> Any:
    try:
        return state.model_dump(mode="json", warnings=False)  # it warns of the list that stands for an `Iterable`
    except ValueError:  # binary data, which a model dumps only if it is configured to
        return to_jsonable_python(dict(state), bytes_mode="base64")


def _result_as_json(result: Result[Any] | None) -> Any:
    return result and replace(result, state=_state_as_json(result.state))


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64")

    run_id: str
    thread_id: str
    ns: tuple[str, ...]  # the `ctx.call`s that lead to the graph this came from; empty at the root
    seq: int  # from 1, with no gaps before filtering; stored events skip some
    cursor: int = 0  # of a stored event: it grows within the thread, with gaps


class _NodeEvent(_Event):
    node: str
    task: str  # `node`, or `node#n` for a send


class _Emitted(_NodeEvent):
    step: str | None = None  # the numbered key of the step that emitted it; `None` in the node's body
    replayed: bool = False  # the body emitted it on an earlier pass too


class RunStart(_Event):
    """The call was accepted, and its input or answers are committed."""

    type: Literal["run_start"] = "run_start"
    request_id: str | None = None  # of the call whose work this run does, whoever runs it


class SuperstepStart(_Event):
    """A superstep begins or continues. `nodes` has the node of each task that will run."""

    type: Literal["superstep_start"] = "superstep_start"
    superstep: int
    nodes: list[str]


class NodeStart(_NodeEvent):
    """A task begins, or begins its replay."""

    type: Literal["node_start"] = "node_start"


class Custom(_Emitted):
    """The JSON form of what a node gave to `ctx.emit`."""

    type: Literal["custom"] = "custom"
    payload: Any


class Token(_Emitted):
    """What a node gave to `ctx.emit_token`."""

    type: Literal["token"] = "token"
    text: str


class ToolCall(_Emitted):
    """A model has asked for a tool. It may still need approval."""

    type: Literal["tool_call"] = "tool_call"
    call_id: str
    tool: str
    args: Any


class ToolResult(_Emitted):
    """The JSON form of what the model is told about a tool call."""

    type: Literal["tool_result"] = "tool_result"
    call_id: str
    result: Any


class StepStart(_NodeEvent):
    """A step's function is about to be called. A recorded step has no events."""

    type: Literal["step_start"] = "step_start"
    key: str


class StepEnd(_NodeEvent):
    """That attempt at the step is over: its result is committed, or it failed or was cancelled."""

    type: Literal["step_end"] = "step_end"
    key: str


class NodePause(_NodeEvent):
    """A task has halted, to wait for an answer or a timer."""

    type: Literal["node_pause"] = "node_pause"


class NodeRetry(_NodeEvent):
    """Attempt number `attempt`, from 1, failed; the next follows in `delay` seconds."""

    type: Literal["node_retry"] = "node_retry"
    attempt: int
    delay: float
    error: str


class NodeEnd(_NodeEvent):
    """A task returned this update. It is validated, and not yet committed. A stored event has `None`."""

    type: Literal["node_end"] = "node_end"
    update: dict[str, Any] | None


class NodeError(_NodeEvent):
    """A task failed for good."""

    type: Literal["node_error"] = "node_error"
    error: str


class State(_Event):
    """The state after a superstep, once it is committed."""

    type: Literal["state"] = "state"
    state: Annotated[Any, PlainSerializer(_state_as_json, when_used="json")]


class Checkpoint(_Event):
    """A superstep or a pause was committed."""

    type: Literal["checkpoint"] = "checkpoint"
    checkpoint_id: str


class Interrupt(_Event):
    """The run ends with these pauses open."""

    type: Literal["interrupt"] = "interrupt"
    pending: list[Pending]


class RunEnd(_Event):
    """The last event. `result` is `None` if the run lost its lease or its database, and in a stored event."""

    type: Literal["run_end"] = "run_end"
    status: Status
    result: Annotated[Result[Any] | None, PlainSerializer(_result_as_json, when_used="json")]


Event = (
    RunStart
    | SuperstepStart
    | NodeStart
    | Custom
    | Token
    | ToolCall
    | ToolResult
    | StepStart
    | StepEnd
    | NodePause
    | NodeRetry
    | NodeEnd
    | NodeError
    | State
    | Checkpoint
    | Interrupt
    | RunEnd
)
"""Any event. Comparing `type` narrows it."""

EVENT_TYPES: dict[str, type[Event]] = {kind.model_fields["type"].default: kind for kind in get_args(Event)}


def checked_types(types: Collection[str]) -> frozenset[str]:
    """Naming none asks for all."""
    for name in types:
        if not isinstance(name, str) or name not in EVENT_TYPES:
            raise ArgumentError(f"unknown event type {name!r}; the types are {', '.join(EVENT_TYPES)}")
    return frozenset(types or EVENT_TYPES)
