"""Telling those who wait that something may have changed. A hint can be lost or be false, so they also poll."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cached_property
from hashlib import blake2b
from typing import Literal, NamedTuple

from ilmek.aio import Wakeup
from ilmek.storage.extensions import Extension
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow

_RARE_POLL, _FREQUENT_POLL = 5.0, 0.1  # seconds
_DUE_SOON = 5_000_000  # microseconds; work that is due later than this is left to the workers' polls


class Topic(NamedTuple):
    kind: Literal["thread", "events", "due"]
    name: str

    def digest(self) -> str:
        """What stands for it between processes, since a name is a user's text."""
        return blake2b(f"{self.kind} {self.name}".encode(), digest_size=8).hexdigest()


def thread_topic(thread_id: str) -> Topic:
    """The thread's row or its mail has changed."""
    return Topic("thread", thread_id)


def events_topic(thread_id: str) -> Topic:
    """The thread has new stored events."""
    return Topic("events", thread_id)


def due_topic(graph: str) -> Topic:
    """A thread of this graph has become due."""
    return Topic("due", graph)


class Watchers:
    """Those of one event loop. Only that loop changes them or wakes them, so there is no lock for a fork to catch."""

    def __init__(self) -> None:
        self.callbacks: dict[Topic, dict[object, Callable[[], object]]] = {}
        self.by_digest: dict[str, Topic] = {}
        self.pid = 0  # a forked child inherits the watchers of loops that it does not run

    def wake(self, topic: Topic) -> None:
        for callback in list(self.callbacks.get(topic, {}).values()):
            callback()

    def wake_all(self) -> None:
        for topic in list(self.callbacks):
            self.wake(topic)


WatchersByLoop = dict[asyncio.AbstractEventLoop, Watchers]


class HintRelay(Extension):
    """Carries hints between processes. This one does nothing, which is right for storage that lives in one process."""

    description = "hints between processes"

    def send(self, topic: Topic) -> None:
        """Pass it on soon, with others."""

    async def flush(self) -> None:
        """Pass on now what was sent, unless the process is busy sending. It waits only briefly, and never fails."""

    def listen(self, watchers: WatchersByLoop) -> None:
        """Wake this loop's watchers for as long as it has any. Every new revision and stored event must wake them."""

    async def settle(self) -> None:
        """This loop has no watcher left: wait briefly for what was begun for them."""


class Waiter:
    """Remembers a hint that comes while its task is busy reading."""

    def __init__(self) -> None:
        self._has_hint = False
        self._wakeup = Wakeup()

    def hear(self) -> None:
        self._has_hint = True
        self._wakeup.set()

    async def wait(self, seconds: float | None) -> None:
        """Return at a hint, or after `seconds`; at once if a hint has come since the last wait."""
        if not self._has_hint:
            loop = asyncio.get_running_loop()
            timer = None if seconds is None else loop.call_later(seconds, self._wakeup.set)
            try:
                await self._wakeup.wait(loop)
            finally:
                if timer is not None:
                    timer.cancel()
        self._has_hint = False


class Hints:
    """One checkpointer's watchers, on any event loop."""

    def __init__(self, port: Port) -> None:
        self._port = weakref.ref(port)  # a checkpointer that is dropped closes its connections at once
        self._watchers: WatchersByLoop = {}

    @cached_property
    def _relay(self) -> HintRelay | None:
        port = self._port()
        return None if port is None else port.extension(HintRelay)

    @property
    def are_heard(self) -> bool:
        """Whether what other processes change gives hints too. A lease that lapses or a timer that is due does not."""
        return self._relay is not None

    @property
    def poll_gap(self) -> float:
        """Seconds after which a watcher should look for itself."""
        return _RARE_POLL if self.are_heard else _FREQUENT_POLL

    def send(self, topic: Topic) -> None:
        """Call it after the commit. It never waits and never fails."""
        if self._watchers:
            for loop, watchers in self._watchers.copy().items():
                if topic in watchers.callbacks and watchers.pid == os.getpid():
                    with contextlib.suppress(RuntimeError):  # the loop has closed
                        loop.call_soon_threadsafe(watchers.wake, topic)
        if self._relay is not None:
            self._relay.send(topic)

    async def flush(self) -> None:
        """Get what was sent out of this process, which may be about to exit."""
        if self._relay is not None:
            await self._relay.flush()

    async def settle(self) -> None:
        """Call it after a watch. The loop may be about to stop, and would leave a statement or a socket half done."""
        if self._relay is not None and asyncio.get_running_loop() not in self._watchers:
            await self._relay.settle()

    def announce(self, row: ThreadRow) -> None:
        """For a transition that has committed."""
        self.send(thread_topic(row.thread_id))
        if row.status != "running" and row.due_at is not None and row.due_at - row.updated_at <= _DUE_SOON:
            self.send(due_topic(row.graph))

    def announce_deletion(self, thread_id: str) -> None:
        self.send(thread_topic(thread_id))
        self.send(events_topic(thread_id))

    @contextlib.contextmanager
    def watch(self, topic: Topic, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on this loop for each hint. Watch before the first read, or one may be missed."""
        key, loop, digest = object(), asyncio.get_running_loop(), topic.digest()
        if (watchers := self._watchers.get(loop)) is None:
            watchers = self._watchers[loop] = Watchers()
        watchers.callbacks.setdefault(topic, {})[key] = callback
        watchers.by_digest[digest], watchers.pid = topic, os.getpid()
        try:
            if self._relay is not None:
                self._relay.listen(self._watchers)
            yield
        finally:
            del watchers.callbacks[topic][key]
            if not watchers.callbacks[topic]:
                del watchers.callbacks[topic], watchers.by_digest[digest]
            if not watchers.callbacks:
                del self._watchers[loop]

    @contextlib.asynccontextmanager
    async def waiting(self, *topics: Topic) -> AsyncIterator[Waiter]:
        """For one task that reads, waits, and reads again."""
        waiter = Waiter()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.settle)
            for topic in topics:
                stack.enter_context(self.watch(topic, waiter.hear))
            yield waiter
