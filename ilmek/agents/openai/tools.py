"""Tool calls as steps. Each tool is copied for the run, so the user's own stay as they are."""

import copy
import inspect
import typing
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import agents
from agents import FunctionTool, RunContextWrapper, Tool, ToolInputGuardrail, ToolInputGuardrailData
from agents.tool_context import ToolContext

from ilmek import ArgumentError, Stopped
from ilmek.agents.openai import internals
from ilmek.agents.openai.forwarding import forwarding
from ilmek.agents.openai.guardrails import with_recorded_verdicts
from ilmek.agents.openai.outputs import pack, unpack
from ilmek.agents.openai.stopping import RunStopped, raising_stops
from ilmek.agents.recording import NOT_RUN, Recording

_EDITS = ("create_file", "update_file", "delete_file")


class Tools:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._copies: dict[int, tuple[Tool, Tool]] = {}  # each holds its original, so that no id is used again
        self.edits: dict[tuple[str, str, str], str] = {}  # a person's arguments, by the call's id and the model's own

    def recorded(self, tool: Tool) -> Tool:
        if id(tool) not in self._copies:
            twin = self._function(tool) if isinstance(tool, FunctionTool) else self._other(tool)
            self._copies[id(tool)] = self._copies[id(twin)] = tool, twin
        return self._copies[id(tool)][1]

    def _function(self, tool: FunctionTool) -> FunctionTool:
        recording, declared, twin = self._recording, _return_type(tool), copy.copy(tool)

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            context.tool_arguments = arguments = self.edits.pop(_call_of(context), arguments)
            parts = ("tool", tool.name, context.tool_call_id)

            async def call() -> dict[str, Any]:
                output, is_error = await internals.invoke(tool, context, arguments)
                record = pack(output, declared, as_json=tool.output_json_schema is not None)
                return record | {"error": True} if is_error else record

            try:
                if internals.is_agent_tool(tool):  # no step, so that the sub-agent can have its own, and can pause
                    with recording.within(*parts), raising_stops():
                        output, is_error = await internals.invoke(tool, context, arguments)
                else:
                    record = await recording.tool_call(parts, call)
                    output, is_error = unpack(record, declared), "error" in record
            except (Stopped, RunStopped):
                output, is_error = NOT_RUN, True
            if is_error:
                internals.mark_as_error_text(context)
            return output

        async def needs_approval(context: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> Any:
            parts = ("needs_approval", tool.name, call_id)
            return await recording.step(parts, lambda: internals.needs_approval(tool, context, args, call_id))

        twin.on_invoke_tool, twin.timeout_seconds = invoke, None
        if callable(tool.needs_approval):
            twin.needs_approval = needs_approval
        if tool.tool_input_guardrails:
            guardrails = with_recorded_verdicts(recording, tool.tool_input_guardrails, "input", tool.name)
            twin.tool_input_guardrails = [self._seeing_edits(each) for each in guardrails]
        if guards := tool.tool_output_guardrails:
            twin.tool_output_guardrails = with_recorded_verdicts(recording, guards, "output", tool.name)
        return twin

    def _seeing_edits(self, guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
        async def run(data: ToolInputGuardrailData) -> Any:
            data.context.tool_arguments = self.edits.get(_call_of(data.context), data.context.tool_arguments)
            return await guardrail.run(data)

        return forwarding(guardrail, run=run)

    def _other(self, tool: Tool) -> Tool:
        """The SDK runs these one at a time. The rest are the provider's own, and run within a model request."""
        twin: Any = copy.copy(tool)
        if isinstance(tool, agents.ComputerTool):
            raise ArgumentError("run_agent cannot record a ComputerTool; run that agent inside one ctx.step instead")
        if isinstance(tool, agents.CustomTool):
            twin.on_invoke_tool = self._step(("tool", tool.name), tool.on_invoke_tool)
        elif isinstance(tool, agents.ShellTool | agents.LocalShellTool) and tool.executor is not None:
            twin.executor = self._step(("tool", tool.name), tool.executor, agents.ShellResult)
        elif isinstance(tool, agents.ApplyPatchTool):
            edits = {
                name: self._step(("tool", tool.name), getattr(tool.editor, name), agents.ApplyPatchResult)
                for name in _EDITS
            }
            twin.editor = forwarding(tool.editor, **edits)
        else:
            return tool
        if callable(policy := getattr(tool, "needs_approval", None)):
            twin.needs_approval = self._step(("needs_approval", tool.name), policy)
        return typing.cast(Tool, twin)

    def _step(
        self, parts: tuple[str, ...], fn: Callable[..., Any], declared: object = Any
    ) -> Callable[..., Awaitable[Any]]:
        async def recorded(*args: object) -> Any:
            async def call() -> object:
                output = fn(*args)
                return pack(await output if inspect.isawaitable(output) else output, declared)

            step = self._recording.tool_call if parts[0] == "tool" else self._recording.step
            try:
                return unpack(await step(parts, call), declared)
            except Stopped:
                return NOT_RUN

        return recorded


def _call_of(context: ToolContext[Any]) -> tuple[str, str, str]:
    given = context.tool_arguments if context.tool_call is None else context.tool_call.arguments
    return context.agent.name if context.agent else "", context.tool_call_id, given


def _return_type(tool: FunctionTool) -> object:
    with suppress(Exception):  # it has no function, or annotations that only a type checker can read
        return typing.get_type_hints(tool.__wrapped__).get("return", Any)
    return Any
