"""A guardrail's verdict as a step, so that a replay takes the path that the first pass took.

One that looks at the world may judge otherwise once the tool has run. The guardrail itself is no step, since its
`output_info` may be any object, and it may run agents that have steps of their own.
"""

import copy
import inspect
from dataclasses import replace
from typing import Any, TypeVar

from agents import GuardrailFunctionOutput

from ilmek.agents.recording import Recording

Guardrail = TypeVar("Guardrail")


class Tripped(Exception):
    """A tripwire is the step's failure, so that `recover` asks again unless the node has gone on from it."""


def with_recorded_verdicts(recording: Recording, guardrails: list[Guardrail] | None, *parts: str) -> list[Guardrail]:
    """They run side by side and may share a name, so each is known by its place."""
    return [_recorded(recording, each, (*parts, str(place))) for place, each in enumerate(guardrails or (), 1)]


def _recorded(recording: Recording, guardrail: Any, parts: tuple[str, ...]) -> Any:
    if getattr(guardrail.guardrail_function, "recording", None) is recording:  # a sub-agent has its caller's config
        return guardrail

    async def judge(*args: Any) -> Any:
        output = guardrail.guardrail_function(*args)
        output = await output if inspect.isawaitable(output) else output
        if recording.is_in_step:
            return output
        if isinstance(output, GuardrailFunctionOutput):
            has_passed = await _verdict(recording, parts, None if output.tripwire_triggered else True)
            return replace(output, tripwire_triggered=not has_passed)
        behavior = None if output.behavior["type"] == "raise_exception" else output.behavior
        behavior = await _verdict(recording, (*parts, args[0].context.tool_call_id), behavior)
        return replace(output, behavior=behavior or {"type": "raise_exception"})

    twin = copy.copy(guardrail)
    twin.name, twin.guardrail_function, vars(judge)["recording"] = guardrail.get_name(), judge, recording
    return twin


async def _verdict(recording: Recording, parts: tuple[str, ...], fresh: object) -> Any:
    """The first that was given. `None` is a tripwire."""

    async def verdict() -> object:
        if fresh is None:
            raise Tripped
        return fresh

    try:
        return await recording.step(("guardrail", *parts), verdict)
    except Tripped:
        return None
