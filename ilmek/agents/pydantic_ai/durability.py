"""The capability that `run_agent` adds to one run of an agent."""

import uuid
from collections.abc import AsyncIterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition, messages
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    WrapModelRequestHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from ilmek import NondeterminismError, Stopped
from ilmek.agents.pydantic_ai.approvals import Approvals
from ilmek.agents.pydantic_ai.backend import Backend
from ilmek.agents.pydantic_ai.toolsets import Relay, Toolset, with_recorded_tools
from ilmek.agents.recording import NOT_RUN, Recording

# Searching an agent's capabilities for durable operations takes longer than the rest of a run, and most have none.
_without_operations: WeakValueDictionary[int, CombinedCapability[Any]] = WeakValueDictionary()
_NO_CAPABILITIES = CombinedCapability[Any]([])


class _AsRegistered(WrapperAgent[Any, Any]):
    """The agent as Pydantic AI wants a durable one: with a model from the start, and an id on each toolset."""

    def __init__(self, agent: AbstractAgent[Any, Any], model: Model | str, relay: Relay) -> None:
        super().__init__(agent)
        self._model, self._relay = model, relay

    @property
    def model(self) -> Model | str:
        return self._model

    @property
    def root_capability(self) -> CombinedCapability[Any]:
        root = self.wrapped.root_capability
        return _NO_CAPABILITIES if id(root) in _without_operations else root

    @property
    def toolsets(self) -> Sequence[Toolset]:
        return [self._relay]


class Durability(BaseDurabilityCapability[Any]):
    engine_spec = DurabilityEngineSpec(
        engine_name="ilmek",
        durable_unit_noun="step",
        durable_container_noun="node",
        codec=JSON_CODEC,
        nondeterminism_error_types=(NondeterminismError,),
    )

    def __init__(self, recording: Recording, model: Model | str | None) -> None:
        # With a handler Pydantic AI streams its requests, so a run that nobody watches has none.
        super().__init__(name="agent", event_stream_handler=self._show if recording.ctx.is_streamed else None)
        self._recording, self._run_model = recording, model
        self._approvals = Approvals(recording)
        self._backend = Backend(recording)
        self._relay = Relay(id="ilmek")
        self._known_models: list[Model] = []
        self._model_names: set[str] = {"default"}
        self._gives_text = False  # the output of the latest request was to be plain text

    @property
    def in_durable_context(self) -> bool:
        return True

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        model = self._run_model or agent.model or "unknown"
        if isinstance(model, Model):
            self._known_models.append(model)
        bound = super().for_agent(_AsRegistered(agent, model, self._relay))
        if not self._backend.has_capability_operations:
            _without_operations[id(agent.root_capability)] = agent.root_capability
        return bound

    def get_default_run_id(self) -> str:
        return str(uuid.uuid5(uuid.UUID(self._recording.ctx.task_id), self._recording.name))

    def get_default_conversation_id(self, run_id: str) -> str:
        return conversation_id_from_run_id(run_id)

    def get_wrapper_toolset(self, toolset: Toolset) -> Toolset:
        relay = super().get_wrapper_toolset(self._relay)
        assert relay is not None
        return with_recorded_tools(toolset, relay, self._recording)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: messages.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        with self._recording.within("tool", call.tool_name, call.tool_call_id):
            try:
                return await self._approvals.execute_once(call.tool_call_id, lambda: handler(args))
            except Stopped:
                return NOT_RUN

    async def on_node_run_error(self, ctx: RunContext[Any], *, node: object, error: Exception) -> Any:
        """A stop ends the run with the text so far. That of a sub-agent is no answer, so its tool gets `Stopped`."""
        if not isinstance(error, Stopped) or self._recording.is_nested:
            raise error
        if error.text.strip():  # providers refuse a blank message
            response = messages.ModelResponse([messages.TextPart(error.text)], state="interrupted")
            response.run_id, response.conversation_id = ctx.run_id, ctx.conversation_id
            ctx.messages.append(response)
        return End(FinalResult(error.text if self._gives_text else None))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await self._approvals.resolve(ctx, requests.approvals) if requests.approvals else None

    # A request's model may come from an override, a hook or a fallback. Pydantic AI refuses one that is not registered.

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> messages.ModelResponse:
        self._register(ctx, request_context)
        self._gives_text = request_context.model_request_parameters.output_mode == "text"
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._register(ctx, request_context)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._register(ctx, request_context)
        return await super().prepare_model_request(ctx, request_context)

    def _register(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        model: Model | None = request.model
        name = request.model_id if model is ctx.model else None
        if name is not None and name not in self._model_names:  # or each request would build a new client for it
            self._model_names.add(name)
            self.register_model(name, request.model)
        while model is not None:
            if any(model is known for known in self._known_models):
                return
            model = model.wrapped if isinstance(model, WrapperModel) else None
        self._known_models.append(request.model)
        self.register_model(f"model {len(self._known_models)}", request.model)

    async def _show(self, ctx: RunContext[Any], events: AsyncIterable[messages.AgentStreamEvent]) -> None:
        recording = self._recording
        async for event in events:
            match event:
                case (
                    messages.PartStartEvent(part=messages.TextPart(content=text))
                    | messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text))
                ) if text and not recording.is_nested:
                    recording.ctx.emit_token(text)
                case messages.FunctionToolCallEvent(part=call):
                    recording.show_call(call.tool_call_id, call.tool_name, call.args_as_dict())
                case messages.FunctionToolResultEvent(part=result):
                    recording.show_result(result.tool_call_id, result.content)
