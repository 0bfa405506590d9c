"""Handing outcomes to a node one at a time, in the order in which they first finished.

Every outcome, fresh or recorded, takes a turn by its rank. The next is handed out only when the node is still, that
is, when none of its asyncio tasks is ready to run. So a first pass and a replay show the node the same things in the
same order. Only operations that the node has begun take turns, so code that awaits in another order cannot hang.
"""

import asyncio
import heapq
import math
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field

from ilmek.aio import Wakeup, last_scheduled
from ilmek.storage.journal.entries import Rank

# On a busy loop, the node counts as still after this many iterations with no `stir`. A layer of `gather` takes two.
_QUIET_PASSES = 12
_LONGEST_REACTION = 0.1  # seconds
GRACE = 5.0  # seconds by which a replay may be slower than the first pass to time out or wake up


@dataclass(slots=True, order=True)
class Turn:
    rank: Rank
    number: int
    key: str = field(compare=False)  # of its operation
    future: "asyncio.Future[None] | None" = field(default=None, compare=False)  # set once the outcome is ready
    is_dropped: bool = field(default=False, compare=False)


class Turns:
    def __init__(self, loop: asyncio.AbstractEventLoop, still: Wakeup, uses: Sized, began: float) -> None:
        self._loop = loop
        self._still = still
        self._uses = uses
        self._queue: list[Turn] = []
        self._taken = 0
        self._settling: list[asyncio.Future[None]] = []
        self._quiet = 0
        self.is_moving = False
        self._holds = 0
        self._lenient_holds = 0  # those of them that let outcomes pass
        self._prompted_at = began
        self.is_early: Callable[[str], bool] | None = None  # whether the outcome with this key is; see `pace.py`
        self.must_wait: Callable[[int], bool] | None = None  # whether an outcome with this `seq` is too early
        self.settled_uses = 0  # how many operations had been made when the node was last still

    @property
    def is_empty(self) -> bool:
        return not (self._holds or self._settling or (self._queue and self._first()))

    @property
    def is_prompted(self) -> bool:
        """Whether the node is acting on an outcome, and not going on after a wait of its own."""
        return self.is_moving and self._prompted_at > -math.inf

    @property
    def has_stalled(self) -> bool:
        """Whether it has been at that for so long that a timer may have fired meanwhile."""
        return self._loop.time() - self._prompted_at > _LONGEST_REACTION

    def prompt(self) -> None:
        self._prompted_at = self._loop.time()
        self.stir()

    @property
    def next_rank(self) -> int | None:
        return first.rank[0] if (first := self._first()) else None

    def first_of(self, turn: Turn) -> Turn:
        """The head of the line that this turn is in."""
        return min(self._first() or turn, turn)

    def take(self, rank: Rank, key: str = "") -> Turn:
        """Later outcomes wait for this one until it has been handed out or dropped."""
        self._taken += 1
        heapq.heappush(self._queue, turn := Turn(rank, self._taken, key))
        return turn

    def drop(self, turn: Turn) -> None:
        turn.is_dropped = True
        if self._first():
            self.stir()

    def skip_if_alone(self, turn: Turn) -> bool:
        """Take the turn at once if it is the only one, which spares straight-line code the wait for stillness."""
        queue = self._queue
        if self._holds or self._settling or len(queue) != 1 or queue[0] is not turn or turn.is_dropped:
            return False
        queue.clear()
        return True

    def wait(self, turn: Turn) -> "asyncio.Future[None]":
        """Done when it is this turn. If the wait is cancelled, the turn keeps its place."""
        turn.future = self._loop.create_future()
        if turn.is_dropped:  # it was handed out just as its task was cancelled
            turn.future.set_result(None)
        self.stir()
        return turn.future

    def settle(self) -> "asyncio.Future[None]":
        """Done when the node is still, and has had every outcome that is ready. Fresh work begins only then."""
        self._settling.append(future := self._loop.create_future())
        self.stir()
        return future

    @contextmanager
    def held(self, *, outcomes_pass: bool = False) -> Iterator[None]:
        """Nothing begins meanwhile, and by default nothing is handed out."""
        self._holds += 1
        self._lenient_holds += outcomes_pass
        try:
            yield
        finally:
            self._holds -= 1
            self._lenient_holds -= outcomes_pass
            self.stir()

    def stir(self) -> None:
        """Note that the node is active, and start the wait for stillness again."""
        self._quiet = 0
        if not self.is_moving:
            self.is_moving = True
            self._loop.call_soon(self._watch)

    def cancel_all(self) -> None:
        for future in (*(turn.future for turn in self._queue), *self._settling):
            if future is not None:
                future.cancel()

    def _first(self) -> Turn | None:
        queue = self._queue
        while queue and queue[0].is_dropped:
            heapq.heappop(queue)
        return queue[0] if queue else None

    def _watch(self) -> None:
        self._quiet += 1
        if self._quiet <= _QUIET_PASSES and last_scheduled(self._loop) is not None:
            self._loop.call_soon(self._watch)
            return
        self.is_moving, self._prompted_at = False, -math.inf
        self.settled_uses = len(self._uses)
        if self._holds > self._lenient_holds:
            return
        first = self._first()
        if first is not None and first.future is not None and not first.future.done():
            if self.is_early is not None and self.is_early(first.key):
                self._still.set()
                return
            if self.must_wait is not None and self.must_wait(first.rank[0]):
                return
            first.is_dropped = True
            first.future.set_result(None)
            self.prompt()
        elif self._holds:
            return
        elif self._settling:
            settling, self._settling = self._settling, []
            for future in settling:
                if not future.done():
                    future.set_result(None)
            self.stir()
        else:
            self._still.set()
