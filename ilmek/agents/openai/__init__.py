"""OpenAI Agents, made durable as they are. Needs the extra `openai-agents`."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from ilmek import Append, ArgumentError, Context
from ilmek.agents.recording import Recording

try:
    from agents import Agent, RunResult, TResponseInputItem
except ModuleNotFoundError as error:
    error.add_note('ilmek.agents.openai needs its extra: pip install "ilmek[openai-agents]"')
    raise

from ilmek.agents.openai.runner import AgentRun

__all__ = ["Messages", "new_messages", "run_agent"]

# Providers add to these items and leave parts out, and the SDK sends them on unchecked. So they are stored as they are.
if TYPE_CHECKING:
    _Item = TResponseInputItem
else:
    _Item = dict[str, Any]

Messages = Annotated[list[_Item], Append]
"""A channel for an agent's history. Give it as the prompt, and write `new_messages(result)` to it."""


def new_messages(result: RunResult) -> list[TResponseInputItem]:
    """What the run added to the history. It is not always the end of `to_input_list()`: a handoff may rewrite that."""
    added = copy.copy(result)
    added.input = []
    return added.to_input_list()


async def run_agent(
    ctx: Context[Any],
    agent: Agent[Any],
    prompt: str | list[TResponseInputItem],
    *,
    assignees: Iterable[str] | None = None,
    **kwargs: Any,
) -> RunResult:
    """`Runner.run(agent, prompt, **kwargs)`, with model requests and tool calls as steps, and approvals as pauses.

    Only `assignees` may answer those. After a stop, the result has the history so far.
    """
    if not isinstance(agent, Agent):
        raise ArgumentError(
            f"run_agent of ilmek.agents.openai takes an agents.Agent, not a {type(agent).__module__}."
            f"{type(agent).__name__}; ilmek.agents.pydantic_ai has the one for Pydantic AI"
        )
    if not isinstance(prompt, str | list):
        raise ArgumentError(
            f"the prompt is a str or a list of input items, not a {type(prompt).__name__}; "
            "a RunState is not needed, since approvals are pauses"
        )
    last = prompt if isinstance(prompt, str) else prompt[-1].get("content") if prompt else ""
    return await AgentRun(Recording(ctx, last if isinstance(last, str) else "", assignees)).run(agent, prompt, kwargs)
