"""Pydantic AI's durable operations as steps."""

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import durable_exec as durable
from pydantic_ai.usage import RunUsage

from ilmek.agents.recording import Recording

Operation = durable.DurableOperation[Any, Any, Any]

_NAMES: dict[type, str] = {
    durable.ModelCountTokensId: "count_tokens",
    durable.ModelCompactMessagesId: "compact",
    durable.ModelCancelSuspendedResponseId: "cancel_response",
}


@dataclass
class Backend(durable.DurableOperationBackend[dict[str, Any]]):
    recording: Recording
    has_capability_operations: bool = False  # a workspace's calls count as such

    def bind(self, operation: Operation) -> "_Step":
        self.has_capability_operations |= operation.config_role == "capability"
        return _Step(self, operation)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _Step:
    backend: Backend
    operation: Operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        kind, recording = self.operation.operation_id, self.backend.recording
        if isinstance(kind, durable.EventStreamHandlerId) or recording.is_in_step:
            return await self.operation.handler(params)
        if isinstance(kind, durable.ToolsetCallToolId):
            payload = await self._call_tool(params)
        elif isinstance(kind, durable.ModelRequestId):  # streamed or not, since a replay may be the other
            payload = await self._record(params, recording.request)
        else:
            payload = await self._record(params, partial(recording.step, _parts_of(kind, params)))
        if isinstance(kind, durable.ModelRequestId) and not kind.streaming and "parts" not in payload:
            payload = payload["response"]  # a stream's record may have more around the response
        return self.operation.result_codec.load(payload)

    async def _call_tool(self, params: durable.ToolsetCallToolParams) -> Any:
        """A sub-agent adds to the usage that its tool gives it. That is recorded too, or a replay would lose it."""
        ctx = params.ctx
        own = replace(params, ctx=replace(ctx, usage=deepcopy(ctx.usage)))
        # Its key is that of the call that it is within.
        payload = await self._record(own, partial(self.backend.recording.tool_call, ()), own.ctx.usage)
        if "usage" in payload:
            ctx.usage.incr(durable.JSON_CODEC.load(RunUsage, payload.pop("usage")))
        return payload

    async def _record(self, params: object, step: Callable[..., Awaitable[Any]], usage: RunUsage | None = None) -> Any:
        has_run = False

        async def body() -> object:
            nonlocal has_run
            has_run, before = True, deepcopy(usage)
            with durable.durable_unit_scope():
                payload: Any = self.operation.result_codec.dump(await self.operation.handler(params))
            if usage is not None and before is not None and usage != before:
                payload["usage"] = durable.JSON_CODEC.dump(RunUsage, usage - before)
            return payload

        try:
            return await step(body)
        finally:
            durable.record_durable_unit(executed=has_run)  # keeps a replay out of Pydantic AI's traces


def _parts_of(kind: object, params: Any) -> tuple[str, ...]:
    if isinstance(kind, durable.CapabilityOperationId):
        call_id = getattr(params.run_context, "tool_call_id", None)
        return kind.capability_id, kind.operation, *filter(None, [call_id])
    if isinstance(kind, durable.ToolsetValidateToolArgumentsId):
        return "validate", params.name, params.ctx.tool_call_id or ""
    return (_NAMES.get(type(kind), type(kind).__name__),)
