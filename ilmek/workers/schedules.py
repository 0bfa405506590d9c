"""Starting a thread for each tick of a cron expression."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from itertools import takewhile
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ilmek.aio import outlast, start_task
from ilmek.errors import ArgumentError, StorageError
from ilmek.graphs.compiled import Graph, check_graph
from ilmek.logs import log
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import Head, entry_tasks
from ilmek.state import rereadable
from ilmek.storage.checkpointer import Checkpointer, local_of
from ilmek.storage.commits import next_revision, required, retrying
from ilmek.storage.details import with_details
from ilmek.storage.hints import due_topic
from ilmek.storage.listings import to_datetime, to_microseconds
from ilmek.storage.queue.lanes import digest, in_lane
from ilmek.storage.queue.ticks import Ticks
from ilmek.storage.rows import CheckpointRow, ThreadRow
from ilmek.storage.status import Facts, Work, standing

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONGEST_NAME_IN_ID = 200
_BESIDE_POLL = 0.5


class Schedule:
    """A worker that has it starts a thread of `graph`, with `input`, at each tick of `cron` in the zone `tz`.

    It is known by those four, so one that differs in any of them is a new schedule, and begins with its next tick.
    """

    def __init__(self, graph: Graph[Any], cron: str, *, tz: str | tzinfo = "UTC", input: object = None) -> None:
        check_graph(graph)
        self.graph = graph
        self.cron = _checked_cron(cron)
        self.tz = _checked_zone(tz)
        self._input = rereadable(input)
        self._name = digest(graph.name, self.cron, str(self.tz), self._input_text())

    def __repr__(self) -> str:
        return f"<Schedule of graph {self.graph.name!r}, {self.cron!r} in {self.tz}>"

    def _ticks_after(self, time: int) -> Iterator[int]:
        # In an hour that the clocks repeat, cronsim may give a time of day that has passed already.
        ticks = (tick.astimezone(UTC) for tick in CronSim(self.cron, to_datetime(time).astimezone(self.tz)))
        return (tick for tick in map(to_microseconds, ticks) if tick > time)

    def _latest_tick(self, after: int, now: int) -> int | None:
        """Looks back twice as far each time, so a long downtime is not walked tick by tick."""
        reach = 1_000_000
        while True:
            start = max(after, now - reach)
            latest = max(takewhile(now.__ge__, self._ticks_after(start)), default=None)
            if latest is not None or start == after:
                return latest
            reach *= 2

    def _input_text(self) -> str:
        """Checks the input. Defaults are left out, since they may be random, or change with a deploy."""
        Head.begin(self.graph, given := self._input())
        return json.dumps(_plain(given) or {}, sort_keys=True)

    def _first_rows(self, tick: int, now: int) -> tuple[ThreadRow, CheckpointRow]:
        head = Head.begin(self.graph, self._input())
        draft = Draft.create(None, self._thread_id(tick), now, head)
        draft.begin_superstep(head.values, None, entry_tasks(head, head.values))
        status, due_at = standing(Facts(Work.HANDED_OFF, now))
        row = next_revision(with_details(draft.row, publishes=self.graph.publish), status=status, due_at=due_at)
        return in_lane(row, self.graph._limited_by), draft.checkpoints[0]

    def _thread_id(self, tick: int) -> str:
        return f"{self.graph.name[:_LONGEST_NAME_IN_ID]}-{to_datetime(tick):%Y%m%dT%H%M%SZ}-{self._name[:12]}"


class Scheduler:
    """Any number may run at once. They go by the database's clock."""

    def __init__(self, schedules: Iterable[Schedule], store: Checkpointer, graphs: Mapping[str, Graph[Any]]) -> None:
        given = list(schedules) if isinstance(schedules, Iterable) else [schedules]
        for each in given:
            if not isinstance(each, Schedule):
                raise ArgumentError('schedules takes a list such as [Schedule(graph, "0 9 * * *")]')
            if (known := graphs.get(each.graph.name)) is None or known.version < each.graph.version:
                raise ArgumentError(f'a schedule starts graph "{each.graph.name}"; add that to the worker\'s graphs')
        self.schedules = {each._name: each for each in given}
        self._store = store
        self._next: dict[str, float] = dict.fromkeys(self.schedules, 0)
        self._blocks = 0
        self._serving: asyncio.Task[None] | None = None
        if given:
            self._ticks = required(store, Ticks, "a schedule")

    async def serve(self, poll: float, after: float = 0) -> None:
        await asyncio.sleep(after)
        while self.schedules:
            try:
                wait = await self.tick()
            except StorageError as error:
                log(logging.WARNING, "could not look at the schedules: %s", error)
                wait = poll
            await asyncio.sleep(min(wait, poll))

    @contextlib.asynccontextmanager
    async def beside(self) -> AsyncIterator[None]:
        """Serve while any such block is open. When long jobs fill every slot of a queue, no job is left to tick."""
        self._blocks += 1
        if self._blocks == 1 and self.schedules:
            self._serving = start_task(self.serve(_BESIDE_POLL, after=_BESIDE_POLL))
        try:
            yield
        finally:
            self._blocks -= 1
            if not self._blocks and (serving := self._serving) is not None:
                serving.cancel()
                await outlast(serving)

    async def tick(self) -> float:
        """Queue the threads whose ticks have come, and give the seconds until the next."""
        store = self._store
        now, lasts = await retrying(store, self._ticks.read_ticks, list(self.schedules))
        for name, schedule in self.schedules.items():
            if name not in lasts:
                await retrying(store, self._ticks.write_schedule, name)
            elif now < self._next[name]:
                continue
            elif (tick := schedule._latest_tick(lasts[name], now)) is not None:
                await self._start(schedule, tick, now)
            self._next[name] = next(schedule._ticks_after(now), math.inf)
        return (min(self._next.values()) - now) / 1e6

    async def _start(self, schedule: Schedule, tick: int, now: int) -> None:
        graph, thread_id = schedule.graph, schedule._thread_id(tick)
        try:
            thread, checkpoint = schedule._first_rows(tick, now)
        except Exception as error:  # of a validator, a default or a router, whose message may quote the input
            log(logging.ERROR, "%r skips a tick: %s was raised", schedule, type(error).__name__, thread_id=thread_id)
            return
        await retrying(self._store, self._ticks.write_tick, schedule._name, tick, thread, checkpoint)
        local_of(self._store).hints.send(due_topic(graph.name))


def _plain(value: object) -> Any:
    """As JSON that is the same in every process, where the order of a set is not."""
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in value.model_fields_set}
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda unknown: type(unknown).__name__)


def _checked_cron(cron: object) -> str:
    if not isinstance(cron, str):
        raise ArgumentError(f'a schedule takes a cron expression such as "0 9 * * 1-5", not a {type(cron).__name__}')
    cron = _NICKNAMES.get(cron.strip().lower()) or " ".join(cron.upper().split())
    try:
        next(CronSim(cron, datetime.now(UTC) - timedelta(days=1)))
    except (CronSimError, ValueError) as error:
        fields = "minute, hour, day of month, month and day of week"
        raise ArgumentError(
            f'cannot read the cron expression {cron!r}: {error}; give {fields}, as in "0 9 * * 1-5"'
        ) from None
    except StopIteration:
        raise ArgumentError(f"the cron expression {cron!r} names a day that never comes") from None
    return cron


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def _checked_zone(tz: object) -> tzinfo:
    if isinstance(tz, ZoneInfo | timezone):  # another kind may have no name that is the same in every process
        return tz
    if isinstance(tz, str):
        wanted = tz.strip().replace(" ", "_").lower()
        if wanted == "utc":
            return UTC
        if wanted in _zone_names():
            return ZoneInfo(_zone_names()[wanted])
    raise ArgumentError(f'unknown time zone {tz!r}; give a name such as "Europe/Istanbul" (on Windows, install tzdata)')
