"""The question that is asked about a tool call, and its answer. Both are the same for every SDK."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from ilmek import Stopped
from ilmek.agents.recording import Recording, as_json

K = TypeVar("K")


class Verdict(BaseModel):
    """Whether the tool may run."""

    model_config = ConfigDict(extra="forbid")

    approve: StrictBool
    reason: str | None = Field(default=None, description="What the model is told if the call is refused.")


class Decision(Verdict):
    """Whether the tool may run, and with what."""

    args: dict[str, Any] | None = Field(
        default=None, description="The arguments to run it with, in place of the model's."
    )


def ask(
    recording: Recording, tool: str, args: object, call_id: str, *, editable: bool = True
) -> Coroutine[Any, Any, Any]:
    """Give the answer to `decision_of`."""
    payload = {"tool": tool, "args": as_json(args), "call_id": call_id}
    answer_type = StrictBool | (Decision if editable else Verdict)
    key = recording.key("approve", tool, call_id)
    return recording.ctx.interrupt(payload, key=key, answer_type=answer_type, eager=True, assignees=recording.assignees)


def decision_of(answer: bool | Verdict) -> Decision:
    return Decision(approve=answer) if isinstance(answer, bool) else Decision(**dict(answer))


@dataclass
class Answers(Generic[K]):
    """A race's results, without the pauses that a stop has closed. Refuse what is unanswered in the end."""

    race: AsyncIterator[tuple[K, Any]]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[K, Any]:
        while True:
            with suppress(Stopped):
                return await anext(self.race)
