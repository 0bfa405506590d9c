"""A guardrail's verdict as a step, so that a replay takes the path that the first pass took.

One that looks at the world may judge otherwise once the tool has run. The guardrail itself is no step, since its
`output_info` may be any object, and it may run agents that have steps of their own.
"""

from dataclasses import replace
from typing import Any, TypeVar

from agents import InputGuardrail, OutputGuardrail

from ilmek.agents.openai.forwarding import forwarding, original_of
from ilmek.agents.recording import Recording

Guardrail = TypeVar("Guardrail")


class Tripped(Exception):
    """A tripwire is the step's failure, so that `recover` asks again unless the node has gone on from it."""


def with_recorded_verdicts(recording: Recording, guardrails: list[Guardrail] | None, *parts: str) -> list[Guardrail]:
    """They run side by side and may share a name, so each is known by its place."""
    return [_recorded(recording, each, (*parts, str(place))) for place, each in enumerate(guardrails or (), 1)]


def _recorded(recording: Recording, guardrail: Any, parts: tuple[str, ...]) -> Any:
    guardrail = original_of(guardrail)  # a sub-agent has its caller's config

    async def run(*args: Any, **kwargs: Any) -> Any:
        result = await guardrail.run(*args, **kwargs)
        if recording.is_in_step:
            return result
        if isinstance(guardrail, InputGuardrail | OutputGuardrail):
            has_passed = await _verdict(recording, parts, None if result.output.tripwire_triggered else True)
            return replace(result, output=replace(result.output, tripwire_triggered=not has_passed))
        behavior = None if result.behavior["type"] == "raise_exception" else result.behavior
        behavior = await _verdict(recording, (*parts, args[0].context.tool_call_id), behavior)
        return replace(result, behavior=behavior or {"type": "raise_exception"})

    return forwarding(guardrail, run=run)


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
