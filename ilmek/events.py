"""The events of a streamed run. More types may be added, so ignore those that you do not know."""

from typing import get_args

from ilmek.storage.shown.events import (
    Checkpoint,
    Custom,
    Event,
    Interrupt,
    NodeEnd,
    NodeError,
    NodePause,
    NodeRetry,
    NodeStart,
    RunEnd,
    RunStart,
    State,
    StepEnd,
    StepStart,
    SuperstepStart,
    Token,
    ToolCall,
    ToolResult,
)

__all__ = [
    "Checkpoint",
    "Custom",
    "Event",
    "Interrupt",
    "NodeEnd",
    "NodeError",
    "NodePause",
    "NodeRetry",
    "NodeStart",
    "RunEnd",
    "RunStart",
    "State",
    "StepEnd",
    "StepStart",
    "SuperstepStart",
    "Token",
    "ToolCall",
    "ToolResult",
]

for _kind in get_args(Event):
    _kind.__module__ = __name__  # which pickles hold
