"""All that depends on private parts of asyncio's tasks."""

import asyncio
from contextlib import suppress
from typing import Any


def let_go_quietly(task: asyncio.Task[Any]) -> None:
    """If its loop stops first, have asyncio not log that it was destroyed while pending."""
    with suppress(AttributeError):
        task._log_destroy_pending = False  # type: ignore[attr-defined]
