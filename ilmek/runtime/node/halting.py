"""The waits at which an attempt's branches are parked, and whether it should halt for them.

A pause is not an exception, since `except` could swallow one. The waiting branch awaits a future instead. Either
the answer comes while the attempt lives, or the attempt halts: its body is cancelled once it has nothing else to do.
"""

from collections.abc import Callable

from ilmek.runtime.node.blocks import OpenRace, Work, current_work
from ilmek.runtime.node.replay.keys import KeyUse
from ilmek.runtime.scope.scopes import Halt, TaskScope
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.paths import Address, call_path, owner_key
from ilmek.storage.journal.waits import Wait


class Parking:
    def __init__(self, task: TaskScope, before_storing: Callable[[], None], stir: Callable[[], None]) -> None:
        self._task = task
        self._before_storing = before_storing
        self._stir = stir
        self._unvisited: dict[str, KeyUse] = {}  # parked since the listener was last told
        self._unstored: dict[str, KeyUse] = {}  # eager, with waits that the listener has yet to store
        self._calls: dict[str, KeyUse] = {}  # by the subgraph's path
        self.parked: dict[str, KeyUse] = {}
        self.races: list[OpenRace] = []
        self.works: set[Work] = set()
        self.halted_at: int | None = None  # the `seq` from which the node hears nothing, if that is before it halts

    def is_racing(self) -> bool:
        return bool(self.races) or self._task.superstep.graph.is_racing()

    def add(self, use: KeyUse) -> None:
        self.parked[use.key] = self._unvisited[use.key] = self._calls[call_path(self._task.path, use.key)] = use
        self._task.run.listener.add(self._task.path, self)
        work = current_work.get()
        while work is not None:
            if work in self.works:
                work.waits.append(use)
            work = work.outer

    def remove(self, use: KeyUse) -> None:
        for uses in (self.parked, self._unvisited, self._unstored):
            uses.pop(use.key, None)

    def open_race(self, race: OpenRace) -> None:
        self.races.append(race)
        self._unvisited.update(self.parked)

    def may_halt(self) -> bool:
        """False during `ctx.working()` or the handling of a race's result, unless a wait made there is parked."""
        if not all(any(use.key in self.parked for use in reversed(work.waits)) for work in self.works):
            return False
        busy_from = max((race.handed_at for race in self.races if race.handed_at is not None), default=0)
        return any(use.index >= busy_from for use in reversed(self.parked.values()))

    def halt(self) -> Halt:
        halt = Halt({self._task.path: self.halted_at or self._task.run.draft.next_seq()})
        for use in self.parked.values():
            halt.absorb(use.halt or Halt())
        if self.is_racing():
            halt.make_eager()
        return halt

    def listen(self) -> None:
        """Pass the eager waits to the listener. Called when work in flight keeps the attempt from halting."""
        uses, self._unvisited, is_racing = self._unvisited, {}, self.is_racing()
        for use in uses.values() if self._task.run.dry is None else ():
            if use.halt is not None and (is_racing or use.halt.eager):
                if is_racing:
                    use.halt.make_eager()
                self._unstored[use.key] = use
                self._task.run.listener.listen(self._task.path, use.halt.first_deadline())

    def unstored_waits(self) -> dict[Address, tuple[str, Wait]]:
        uses, self._unstored = self._unstored, {}
        self._before_storing()
        return {
            address: wait for use in uses.values() if use.halt for address, wait in use.halt.take_eager_waits().items()
        }

    def hear(self, entry: Entry) -> None:
        path = self._task.path
        if entry.task == path:
            use = self.parked.get(owner_key(entry.key))
        else:
            use = self._calls.get("/".join(entry.task.split("/")[: path.count("/") + 2]))
        if use is not None:
            self._wake(use)

    def wake_all(self) -> None:
        for use in list(self.parked.values()):
            self._wake(use)

    def _wake(self, use: KeyUse) -> None:
        if use.key in self.parked and use.waiter is not None and not use.waiter.done():
            self.remove(use)
            self._task.run.waking = None
            use.waiter.set_result(None)
            self._stir()
