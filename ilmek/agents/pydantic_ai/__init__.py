"""Pydantic AI agents, made durable as they are. Needs the extra `pydantic-ai`."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar, overload

from ilmek import Append, ArgumentError, Context
from ilmek.agents.recording import Recording

try:
    from pydantic_ai import AgentRunResult
except ModuleNotFoundError as error:
    error.add_note('ilmek.agents.pydantic_ai needs its extra: pip install "ilmek[pydantic-ai]"')
    raise
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_ai.output import OutputSpec

from ilmek.agents.pydantic_ai.durability import Durability

__all__ = ["Messages", "run_agent"]

Output = TypeVar("Output")
Prompt = str | Sequence[UserContent] | None
Assignees = Iterable[str] | None

Messages = Annotated[list[ModelMessage], Append]
"""A channel for an agent's history. Give it as `message_history`, and write `result.new_messages()` to it."""


@overload
async def run_agent(
    ctx: Context[Any],
    agent: AbstractAgent[Any, Output],
    prompt: Prompt,
    *,
    output_type: None = None,
    assignees: Assignees = None,
    **kwargs: Any,
) -> AgentRunResult[Output]: ...
@overload
async def run_agent(
    ctx: Context[Any],
    agent: AbstractAgent[Any, Any],
    prompt: Prompt,
    *,
    output_type: OutputSpec[Output],
    assignees: Assignees = None,
    **kwargs: Any,
) -> AgentRunResult[Output]: ...
async def run_agent(
    ctx: Context[Any], agent: AbstractAgent[Any, Any], prompt: Prompt, *, assignees: Assignees = None, **kwargs: Any
) -> AgentRunResult[Any]:
    """`agent.run(prompt, **kwargs)`, with model requests and tool calls as steps, and approvals as pauses.

    Only `assignees` may answer those. After a stop, the result has the history so far.
    """
    if not isinstance(agent, AbstractAgent):
        raise ArgumentError(
            f"run_agent of ilmek.agents.pydantic_ai takes a pydantic_ai.Agent, not a {type(agent).__module__}."
            f"{type(agent).__name__}; ilmek.agents.openai has the one for OpenAI Agents"
        )
    text = prompt if isinstance(prompt, str) else "\n".join(part for part in prompt or () if isinstance(part, str))
    recording = Recording(ctx, text, assignees)
    capabilities = [*(kwargs.pop("capabilities", None) or ()), Durability(recording, kwargs.get("model"))]
    kwargs.setdefault("infer_name", False)  # it would be named after this function's argument
    with recording.running(), replay_scope():
        return await agent.run(prompt, capabilities=capabilities, **kwargs)
