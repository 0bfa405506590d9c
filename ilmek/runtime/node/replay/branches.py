"""Telling whether a node is straight-line code at the moment, in which case its outcomes have no order to keep."""

import asyncio
from typing import Any

from ilmek.aio import UNKNOWN, last_scheduled


class Branches:
    __slots__ = ("_loop", "_scheduled", "_tasks", "has_any")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._tasks: list[asyncio.Task[Any]] = []
        self._scheduled: object = None
        self.has_any = False  # the node has had another asyncio task than its own, or may have

    def mark(self) -> None:
        """Note the loop's newest callback, just before the node's own task runs the node's code."""
        self._scheduled = last_scheduled(self._loop)

    def close(self) -> None:
        """The marked callback may be any task's, and would keep that task's whole run in memory."""
        self._scheduled = None

    def add(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.append(task)
        self.has_any = True

    def is_alone(self, *, if_unknown: bool) -> bool:
        """Whether the node's own task has scheduled nothing since `mark`, and its other tasks are done.

        `if_unknown` stands for the first of these on a loop that does not say.
        """
        now = last_scheduled(self._loop)
        if now is not None and (now is not self._scheduled or now is UNKNOWN):
            self.has_any = True
            if now is not UNKNOWN or not if_unknown:
                return False
        return not self._tasks or self.are_done()

    def are_done(self) -> bool:
        tasks = self._tasks
        while tasks and tasks[-1].done():
            tasks.pop()
        return not tasks
