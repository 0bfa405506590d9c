"""The queue between a run and the code that streams it."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Collection
from typing import Any

from ilmek.runtime.thread.draft import Draft
from ilmek.storage.shown.events import EVENT_TYPES, Event, checked_types


class Emitter:
    """Unbounded, so that a slow reader never holds up a run or its lease. With `types=None` it only publishes."""

    def __init__(self, types: Collection[str] | None) -> None:
        self._types = frozenset() if types is None else checked_types(types)
        self.published: Draft | None = None  # its publisher gets every event
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._seq = 0
        self._ids: dict[str, Any] = {}
        self.events: deque[Event] = deque()
        self.changed = asyncio.Event()
        self.started = self.ended = False

    def start(self, run_id: str, thread_id: str, request_id: str | None = None) -> None:
        self._ids = {"run_id": run_id, "thread_id": thread_id}
        self.started = True
        self.emit("run_start", (), request_id=request_id)
        self.changed.set()

    def wants(self, type: str) -> bool:
        return type in self._types

    def emit(self, type: str, ns: tuple[str, ...], **fields: Any) -> None:
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # a sync node may outlive its run and its loop
                self._loop.call_soon_threadsafe(lambda: self.emit(type, ns, **fields))
        elif not self.ended:
            self._seq += 1
            self.ended = type == "run_end"
            if (draft := self.published) is not None and draft.publisher is not None:
                draft.publisher.add(type, draft.head.checkpoint.scope, self._seq, ns, fields)
            if type in self._types:
                self.events.append(EVENT_TYPES[type].model_construct(ns=ns, seq=self._seq, **self._ids, **fields))
                self.changed.set()
