"""What the routes that write have in common."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each item of a large body would take seconds

REPEATABLE: dict[str, Any] = {
    "parameters": [
        {
            "name": "Idempotency-Key",
            "in": "header",
            "schema": {"type": "string"},
            "description": "A request that this actor repeats with the same key adds nothing.",
        }
    ]
}


class Strict(BaseModel):
    """A misspelt member is refused, since ignoring `threadId` would start a second thread."""

    model_config = ConfigDict(extra="forbid")
