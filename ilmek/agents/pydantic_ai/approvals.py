"""Asking about a response's tool calls.

Pydantic AI wants the answers to all of them at once, and a call must not wait for the approval of another. So one that
is approved while others are open runs at once. When Pydantic AI then comes to run it, it gets that outcome.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from pydantic_ai import DeferredToolResults, RunContext, ToolApproved, ToolDenied, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart

from ilmek.agents.approvals import Answers, Decision, ask, decision_of
from ilmek.agents.recording import NOT_RUN, Recording

_NOT_FAILURES = (ToolRetryError, ToolFailedError, ApprovalRequired, CallDeferred)  # Pydantic AI handles these later


class Approvals:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._outcomes: dict[str, tuple[Any, Exception | None] | None] = {}  # `None` while it runs

    async def resolve(self, ctx: RunContext[Any], calls: list[ToolCallPart]) -> DeferredToolResults:
        recording, results = self._recording, DeferredToolResults()
        asked = {
            n: ask(recording, call.tool_name, call.args_as_dict(), call.tool_call_id) for n, call in enumerate(calls)
        }
        async with recording.ctx.race(asked) as race:
            async for n, answer in Answers(race):
                if n < 0:  # a call that ran early
                    continue
                call, decision = calls[n], decision_of(answer)
                results.approvals[call.tool_call_id] = _result_of(decision)
                if decision.approve and len(results.approvals) < len(calls) and _may_run_early(ctx, call):
                    race.add(
                        ~n, self._run_early(ctx, call if decision.args is None else replace(call, args=decision.args))
                    )
        for call in calls:
            results.approvals.setdefault(call.tool_call_id, ToolDenied(NOT_RUN))
        return results

    async def execute_once(self, call_id: str, execute: Callable[[], Awaitable[Any]]) -> Any:
        if call_id not in self._outcomes:
            return await execute()
        if (outcome := self._outcomes[call_id]) is None:
            try:
                outcome = self._outcomes[call_id] = await execute(), None
            except Exception as error:
                self._outcomes[call_id] = None, error
                raise
        else:
            del self._outcomes[call_id]
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    async def _run_early(self, ctx: RunContext[Any], call: ToolCallPart) -> None:
        manager, call_id = ctx.tool_manager, call.tool_call_id
        assert manager is not None
        self._outcomes[call_id] = None
        try:
            with self._recording.ctx.working():
                result = await manager.execute_tool_call(await manager.validate_tool_call(call, approved=True))
        except _NOT_FAILURES:
            return
        finally:
            if self._outcomes[call_id] is None:  # it was refused before it ran
                del self._outcomes[call_id]
        self._recording.show_result(call_id, result.return_value if isinstance(result, ToolReturn) else result)


def _result_of(decision: Decision) -> ToolApproved | ToolDenied:
    if decision.approve:
        return ToolApproved(override_args=decision.args)
    return ToolDenied(decision.reason) if decision.reason else ToolDenied()


def _may_run_early(ctx: RunContext[Any], call: ToolCallPart) -> bool:
    """Not if the agent keeps its calls in order, or limits their number, which is checked for all of them together."""
    manager, limits = ctx.tool_manager, ctx.usage_limits
    if manager is None or manager.get_parallel_execution_mode() == "sequential":
        return False
    tool = manager.get_tool_def(call.tool_name)
    return tool is not None and not tool.sequential and (limits is None or limits.tool_calls_limit is None)
