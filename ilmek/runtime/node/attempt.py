"""One attempt at a task: running the node's body until it returns, raises or has to wait, and then ending it."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ilmek.aio import Wakeup, in_thread, resolve_future, start_task
from ilmek.arguments import MAX_KEY, checked_name
from ilmek.errors import GraphError
from ilmek.runtime.node.endings import conclude
from ilmek.runtime.node.halting import Parking
from ilmek.runtime.node.replay.branches import Branches
from ilmek.runtime.node.replay.deploys import Deploys
from ilmek.runtime.node.replay.keys import Keys, KeyUse
from ilmek.runtime.node.replay.laggards import Laggards
from ilmek.runtime.node.replay.pace import Pace
from ilmek.runtime.node.replay.retracing import Retracing
from ilmek.runtime.node.replay.setbacks import Setbacks
from ilmek.runtime.node.replay.turns import Turns
from ilmek.runtime.node.replay.wakeups import Wakeups
from ilmek.runtime.node.sleeps import Sleeps
from ilmek.runtime.node.stopping import Told, note_steps_in_flight
from ilmek.runtime.node.subgraph_runs import RunSubgraph
from ilmek.runtime.scope.scopes import Halt, RunScope, TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.paths import is_sleep_key

_MAX_REFUSALS = 100
_MOST_NESTED = 4

current_step: ContextVar["tuple[Attempt, KeyUse] | None"] = ContextVar("ilmek_step", default=None)
current_attempt: ContextVar["Attempt | None"] = ContextVar("ilmek_attempt", default=None)


def _keys_in(variables: Context) -> Keys | None:
    attempt = variables.get(current_attempt)
    return None if attempt is None else attempt.keys


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    task: TaskScope
    arguments: Callable[["Attempt"], Sequence[object]]
    run_subgraph: RunSubgraph
    body: asyncio.Task[None] | None = None
    variables: Context | None = None  # the body's context variables
    told: Told | None = None  # set at the first `Stopped`
    stragglers: tuple[asyncio.Task[Any], ...] = ()  # sync functions that the node no longer awaits
    expecting: int = 0  # replayed operations that wait for the node to cancel them, as it once did
    unwinding: int = 0  # sagas that are running their undos
    failed_sagas: tuple[Entry, ...] = ()  # those of earlier passes
    after_effects: tuple[KeyUse, ...] = ()  # operations that will raise `Stopped` once nothing is in flight
    has_ended: bool = False  # the body has returned or raised
    is_over: bool = False  # the attempt is cancelling what is left; that is not recorded as a give-up
    cancelled_wait: str | None = None  # a wait that the node cancelled by hand; it halts all the same
    dry_pass: asyncio.Task[Deploys] | None = None
    context: Any = None
    has_context: bool = False
    _value: object = None
    _error: BaseException | None = None
    _timed_out: bool = False
    _refusals: int = 0
    _parking: Parking | None = None
    _pace: Pace | None = None
    _wakeups: Wakeups | None = None
    _laggards: Laggards | None = None
    _deploys: Deploys | None = None
    run: RunScope = field(init=False)
    keys: Keys = field(init=False)
    loop: asyncio.AbstractEventLoop = field(init=False)
    in_flight: dict[int, asyncio.Task[Any] | None] = field(init=False)  # running steps and calls, by `KeyUse.index`
    is_replay: bool = field(init=False)
    retracing: Retracing | None = field(init=False)
    _changed: Wakeup = field(init=False)
    # Set by `allow_operations`.
    began: float = field(init=False)
    setbacks: Setbacks = field(init=False)
    turns: Turns = field(init=False)
    branches: Branches = field(init=False)
    sleeps: Sleeps = field(init=False)

    def __post_init__(self) -> None:
        task = self.task
        run = self.run = task.run
        self.keys, self.loop, self.in_flight, self._changed = Keys(task), asyncio.get_running_loop(), {}, Wakeup()
        self.is_replay = task.path in run.draft.journal.tasks
        self.retracing = None if run.emitter is None else Retracing(task, self.keys)

    def allow_operations(self) -> None:
        """Called for a node that takes a context, or else when it first asks for one."""
        if not self.has_context:
            self.has_context, self.began, task = True, self.loop.time(), self.task
            self.setbacks = Setbacks(task, self.keys)
            self.turns = Turns(self.loop, self._changed, self.keys.uses, self.began)
            self.branches, self.sleeps = Branches(self.loop), Sleeps()
            for entry in self.keys.entries.values() if self.is_replay else ():
                if entry.kind == kinds.WOKE and not is_sleep_key(entry.key):
                    self.wakeups.expect(entry)
                elif entry.kind == kinds.UNDOING:
                    self.failed_sagas += (entry,)
                if "times" in entry.details:
                    self.turns.is_early = self.pace.is_early

    # Made on first use, since most nodes never wait or replay.

    @property
    def parking(self) -> Parking:
        self._parking = self._parking or Parking(self.task, self.setbacks.record, self.turns.stir)
        return self._parking

    @property
    def pace(self) -> Pace:
        if self._pace is None:
            self._pace = self.setbacks.pace = Pace(self.run.draft, self.keys, self.began, self.turns.stir, _keys_in)
        return self._pace

    @property
    def wakeups(self) -> Wakeups:
        self._wakeups = self._wakeups or Wakeups(self.task, self.keys, self.turns, self.pace)
        return self._wakeups

    @property
    def laggards(self) -> Laggards:
        self._laggards = self._laggards or Laggards(self.task, self.keys, self.turns.stir)
        return self._laggards

    @property
    def deploys(self) -> Deploys:
        self._deploys = self._deploys or Deploys(self.task, self.keys)
        return self._deploys

    async def execute(self) -> object:
        """What the node returned, or a `Halt`. No step of it is in flight afterwards, however this ends."""
        node = self.task.node
        if not node.can_suspend:
            copy_context().run(next, self._call_node().__await__(), None)  # it never awaits, so it needs no task
            return self._conclude(self._error, None)
        self.variables = copy_context()
        self.body = start_task(self._call_node(), context=self.variables)
        timer = None if node.timeout is None else self.loop.call_later(node.timeout, self._time_out)
        self.run.stop.hearers[self] = None
        try:
            while not self._timed_out and self._is_busy() and not self._is_stuck():
                await self._changed.wait(self.loop)
            # Take the outcome now: what the body returns or raises after `_wind_down` cancels it is ignored.
            error, has_returned = self._error, self.has_ended and self._error is None
            if self._timed_out and error is None and self._is_busy():
                error = TimeoutError(
                    f'node "{node.name}" did not finish within its timeout of {node.timeout:g} seconds'
                )
            halt = self.parking.halt() if self._has_parked() else None
            if self.run.dry is not None and self.has_context:
                self.deploys.has_returned = has_returned and not halt
                self.deploys.may_ask_more = self.branches.has_any or error is not None or bool(self.deploys.guesses)
        finally:
            del self.run.stop.hearers[self]
            if timer is not None:
                timer.cancel()
            await self._wind_down(self.body)
        return self._conclude(error, halt)

    async def _call_node(self) -> None:
        node, token = self.task.node, current_attempt.set(self)
        try:
            args = self.arguments(self)
            if node.takes_context:
                self.branches.mark()
            value = node.fn(*args) if node.is_async else await in_thread(node.fn, args)
            self._value = await value if node.is_async or inspect.isawaitable(value) else value
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        current_attempt.reset(token)
        if self.has_context:
            self.branches.close()
        self.has_ended = True
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    def hear_stop(self) -> None:
        note_steps_in_flight(self.task, self.keys, self.in_flight)
        if self._parking is not None:
            self._parking.wake_all()

    def _is_busy(self) -> bool:
        if self.in_flight or self.unwinding or not self.has_ended:
            return True
        # After the body has failed, its other asyncio tasks still get their outcomes, so that their sagas can undo.
        return self._error is not None and bool(self.keys.uses) and self.turns.is_moving

    def _has_parked(self) -> bool:
        return self._parking is not None and bool(self._parking.parked)

    def _is_stuck(self) -> bool:
        """Whether the node can go no further in this attempt."""
        if not (self.keys.violation or self._has_parked()) or self.turns.is_moving:
            return False
        is_waiting = self.expecting or not self.turns.is_empty
        if self.keys.violation:
            return not self.in_flight and bool(is_waiting or self._has_parked())
        if not self.in_flight and (self.cancelled_wait or (not is_waiting and self.parking.may_halt())):
            return True
        self.parking.listen()
        return False

    def _conclude(self, error: BaseException | None, halt: Halt | None) -> object:
        self.context = self._error = None  # both lead back here, and a cycle would keep the whole run in memory
        if error is None and not (self.keys.uses or self.keys.violation or self.is_replay):
            return self._value
        setbacks = self.setbacks if self.has_context else None
        return conclude(self.task, self.keys, setbacks, error, halt, self.is_replay, self.cancelled_wait) or self._value

    async def _wind_down(self, body: "asyncio.Task[None]") -> None:
        self.is_over = True
        cancelled = None
        if self.has_context:
            self.sleeps.close()
        if self._is_busy() or (self.keys.uses and self.branches.has_any):
            cancelled = await self._cancel_the_rest(body)
        if self._parking is not None:
            self.run.listener.remove(self.task.path)
        if self._wakeups is not None:
            self._wakeups.close()
        if self.dry_pass is not None:
            self.dry_pass.cancel()
            self.stragglers += (self.dry_pass,)
        while self.stragglers and (unfinished := [each for each in self.stragglers if not each.done()]):
            try:
                await asyncio.wait(unfinished)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled

    async def _cancel_the_rest(self, body: "asyncio.Task[None]") -> asyncio.CancelledError | None:
        """Cancel the body and wait for its steps. Returns this task's own cancellation, if one came meanwhile."""
        body.add_done_callback(lambda _: self.wake())
        body.cancel()
        if self.has_context:
            self.turns.cancel_all()
        for use in self.keys.uses:
            if use.waiter is not None:
                use.waiter.cancel()
        cancelled = None
        strays_told = False
        while self.in_flight or not (body.done() or self._refusals > _MAX_REFUSALS):
            if body.done() and not strays_told:  # steps that the body started and no longer awaits
                strays_told = True
                for task in dict.fromkeys(self.in_flight.values()):
                    if task is not None:
                        task.cancel()
            try:
                await self._changed.wait(self.loop)
            except asyncio.CancelledError as error:
                cancelled = error
                body.cancel()
        return cancelled

    def _time_out(self) -> None:
        self._timed_out = True
        self.wake()

    # The methods below are called by operations, in the node's own asyncio tasks.

    @property
    def is_live(self) -> bool:
        """Whether a cancellation that reaches an operation now can only be the node's own doing."""
        return not (self.is_over or self.run.aborting or self.run.lease.error)

    def emit(self, type: str, **fields: Any) -> None:
        """For a streamed run: an event of the node's own, with where in the node it was made."""
        assert self.retracing is not None
        current = current_step.get()
        step = current[1].key if current is not None and current[0] is self else None
        self.task.emit(type, step=step, replayed=step is None and self.retracing.is_repeat, **fields)

    def caller(self, what: str, key: str) -> "asyncio.Task[Any]":
        """The asyncio task that is beginning `what`. Raises inside a step's function, and in sync code."""
        if (outer := current_step.get()) and outer[0].run is self.run:
            raise GraphError(
                f'node "{self.task.node.name}" began {what}, "{key}", inside step "{outer[1].key}", '
                "whose function a replay skips; move it out into the node"
            )
        try:
            caller = asyncio.current_task()
        except RuntimeError:
            caller = None
        if caller is None or caller.get_loop() is not self.loop:
            raise GraphError(
                f'node "{self.task.node.name}" began {what} from sync code; '
                "make the node `async def` and await it there"
            )
        return caller

    def use(self, key: str, expected: frozenset[str], what: str, shareable: bool = False) -> KeyUse:
        if type(key) is not str or key not in self.keys.counts:  # else it has passed before
            key = checked_name(key, f"the key of {what}", MAX_KEY)
        use = self.keys.use(key, expected, what, self.caller(what, key), shareable)
        if not (self.is_over or shareable):  # a saga or an undo cannot be held back as it is made
            self.sleeps.follow(self, use)
        if (self.in_flight or self.turns.is_moving or not self.turns.is_empty) and use.timeout_in is None:
            # After a forgotten failure, a recorded operation may be made at another moment than before.
            self.keep_place(use.key, is_new=use.entry is None or self.keys.is_exempt(use.key))
        return use

    def keep_place(self, key: str, *, is_new: bool = True) -> None:
        """The node has done what `key` names. If no outcome led it to, later ones must wait for this on replay too."""
        turns = self.turns
        if (turns.is_prompted and not turns.has_stalled) or (turns.is_empty and not self.in_flight):
            turns.stir()
        else:
            if is_new and self.is_live and not self.cancelled_wait:
                self.setbacks.record()
                self.wakeups.note(key, self.took)
            turns.prompt()
        if self.is_replay and self._wakeups is not None:
            self._wakeups.meet(key)

    def keep_cancellation(self, key: str, number: int) -> None:
        """The same for a block that is cancelled while it winds down, as each timeout around it may do."""
        if number <= _MOST_NESTED:  # AnyIO repeats it without end, and the node would never be still
            self.keep_place(f"{key} cancelled" + " again" * (number - 1))

    @property
    def took(self) -> float:
        """Seconds since the node began."""
        return round(self.loop.time() - self.began, 3)

    def halt_for(self, use: KeyUse) -> None:
        """The node has cancelled a wait by hand. It halts for it all the same, so what it does from here is void."""
        if not self.cancelled_wait:
            self.cancelled_wait = use.key
            self.parking.halted_at = self.run.draft.next_seq()
            self.setbacks.drop_latest_give_ups()
        self.turns.stir()

    async def refuse(self) -> NoReturn:
        """Cancel an operation that may not begin, as when the attempt is ending."""
        self._refusals += 1
        if self._refusals > _MAX_REFUSALS:  # a loop that swallows every cancellation: leave it behind
            self.wake()
            await self.loop.create_future()
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    def end_effect(self, use: KeyUse) -> None:
        if self.in_flight.pop(use.index, self) is not self and (self.has_ended or self.is_over) and not self.in_flight:
            self.wake()
        if self.after_effects and not self.in_flight:
            for each in self.after_effects:
                resolve_future(each.waiter)
            self.after_effects = ()

    async def wait_for_stragglers(self) -> None:
        if unfinished := [each for each in self.stragglers if not each.done()]:
            await asyncio.wait(unfinished)
