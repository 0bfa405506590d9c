"""Telling those who wait that something may have changed. A hint can be lost or be false, so they also poll."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, NewType

Topic = NewType("Topic", str)


def thread_topic(thread_id: str) -> Topic:
    """The thread's row or its mail has changed."""
    return Topic(f"t{thread_id}")


def events_topic(thread_id: str) -> Topic:
    """The thread has new stored events."""
    return Topic(f"e{thread_id}")


def due_topic(graph: str) -> Topic:
    """A thread of this graph has become due."""
    return Topic(f"d{graph}")


class _Watcher(NamedTuple):
    loop: asyncio.AbstractEventLoop
    callback: Callable[[], object]


class Hints:
    """One checkpointer's watchers, on any event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watchers: dict[Topic, dict[object, _Watcher]] = {}

    def send(self, topic: Topic) -> None:
        """Call it after the commit. It never waits and never fails."""
        if topic not in self._watchers:
            return
        with self._lock:
            watchers = list(self._watchers.get(topic, {}).values())
        for loop, callback in watchers:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(callback)

    @contextlib.contextmanager
    def watch(self, topic: Topic, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on this loop for each hint. Watch before the first read, or one may be missed."""
        key, watcher = object(), _Watcher(asyncio.get_running_loop(), callback)
        with self._lock:
            self._watchers.setdefault(topic, {})[key] = watcher
        try:
            yield
        finally:
            with self._lock:
                del self._watchers[topic][key]
                if not self._watchers[topic]:
                    del self._watchers[topic]
