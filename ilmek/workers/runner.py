"""Running the threads that a worker has found or claimed, each in a task of its own."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ilmek.aio import outlast, start_task
from ilmek.arguments import checked_count
from ilmek.errors import ArgumentError, IncompatibleThreadError, LeaseLostError, StorageError
from ilmek.graphs.compiled import Graph, check_graph
from ilmek.logs import log
from ilmek.metrics.instruments import current_metrics
from ilmek.results import Result
from ilmek.runtime.api import recover_claimed, recover_if_due
from ilmek.runtime.scope.options import RunOptions, check_checkpointer, read_options
from ilmek.runtime.thread.opening import open_thread
from ilmek.runtime.thread.versions import IncompatibleSubgraphError
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import required, retrying
from ilmek.storage.listings import ThreadInfo, info_of
from ilmek.storage.mail.extensions import Mailboxes
from ilmek.storage.port import MissingKeyError
from ilmek.storage.queue.claims import Claims
from ilmek.storage.queue.holds import Claim
from ilmek.workers.claiming import Claimer
from ilmek.workers.deps import DepsFor, check_deps_for, deps_of
from ilmek.workers.out_of_turn import claim_out_of_turn
from ilmek.workers.pacing import ActiveRuns, RecentFailures
from ilmek.workers.slots import Lendable, Slots

Outcome = Result[Any] | None
_Run = Callable[[RunOptions], Awaitable[Result[Any]]]

_GRAPHS_AT_ONCE = 100
_SIGNALS_TRIED = 100


class Runner:
    """What `Worker` and a fleet share. A run's failure is logged, and its outcome is then `None`."""

    def __init__(
        self,
        graphs: Graph[Any] | Iterable[Graph[Any]],
        store: Checkpointer,
        options: RunOptions,
        *,
        deps_for: DepsFor | None,
        max_crashes: int,
        most_suspects: int = 5,
    ) -> None:
        check_checkpointer(store)
        check_deps_for(deps_for, options.get("deps"))
        self.store = store
        self._options = options | RunOptions(checkpointer=store)
        self._deps_for = deps_for
        self._max_crashes = checked_count(max_crashes, "max_crashes")
        self._most_suspects = most_suspects
        self.graphs = _by_name(graphs, self._options)
        for graph in self.graphs.values():
            if graph.limits:
                required(store, Claims, f'a worker for graph "{graph.name}", which has limits,')
        self.claims = store.extension(Claims)
        self.claimer = None if self.claims is None else Claimer(store, self.claims)
        self.failures = RecentFailures(store.lease)
        self.active = ActiveRuns()
        self.finished = 0  # of the runs that made their own claim
        self._suspects: set[asyncio.Task[Any]] = set()
        self.report_backlogs()

    def report_backlogs(self) -> None:
        """A worker that can take nothing makes no call, and its queue matters most then."""
        if metrics := current_metrics():
            for name in self.graphs:
                metrics.gauges.watch(self.store, name)

    async def next_due(self, graphs: Iterable[str]) -> dict[str, float]:
        """For each graph that has a timer, a lease or a queued thread, the seconds until the first is due."""
        assert self.claims is not None
        names, found = list(graphs), dict[str, float]()
        for start in range(0, len(names), _GRAPHS_AT_ONCE):
            part = names[start : start + _GRAPHS_AT_ONCE]
            now, times = await retrying(self.store, self.claims.read_next_due, part)
            found |= {
                name: (due_at - now) / 1e6 for name, due_at in zip(part, times, strict=True) if due_at is not None
            }
        return found

    async def advance(self, info: ThreadInfo | None) -> Outcome:
        task = self.start(info) if info else None
        return await task if task else None

    def start(self, info: ThreadInfo, slots: Slots | None = None) -> asyncio.Task[Outcome] | None:
        """Try a thread that is not claimed, unless it is not this worker's to run now."""
        graph = self.graphs.get(info.graph)
        if graph is None or info.version > graph.version or info in self.failures:
            return None
        # A thread that crashes its process adds a crash to every other run in it, yet only it should be given up.
        # So a thread's last try runs alone, and threads on their second-last try get at most half of the slots.
        # Earlier crashes hold nothing back, since most are kills that no thread caused.
        crashes = info.crashes + 1 if info.status == "stalled" else 0  # the one that stalled it is not counted yet
        alone = crashes > 0 and crashes + 1 == self._max_crashes
        suspect = alone or (crashes > 1 and crashes + 2 == self._max_crashes)
        if suspect and len(self._suspects) >= (1 if alone else self._most_suspects):
            return None
        slot = None if slots is None else Lendable(slots)
        task = start_task(self._continue(graph, info, alone, slot))
        if slot is not None:
            task.add_done_callback(lambda _: slot.release())
        if suspect:
            self._suspects.add(task)
            task.add_done_callback(self._suspects.discard)
        return task

    async def _continue(self, graph: Graph[Any], info: ThreadInfo, alone: bool, slot: Lendable | None) -> Outcome:
        try:
            async with self.active.admit(alone):
                if not graph.limits:
                    run = partial(_recover, graph, self._max_crashes, slot, info.thread_id)
                    result = await self._with_deps(info, None, run)
                    self.finished += 1
                    return result
                assert self.claimer is not None
                claiming = start_task(claim_out_of_turn(self.store, self.claimer, graph, info.thread_id))
                try:
                    claim = await asyncio.shield(claiming)
                except asyncio.CancelledError:
                    await outlast(claiming)
                    if not claiming.exception() and (claim := claiming.result()):
                        await give_back(claim)
                    raise
                return await self._run_claimed(claim, slot) if claim else None
        except (Exception, SystemExit) as error:  # a node's sys.exit() fails its own thread, and no other
            self._report(info, error)
            return None

    async def run_claimed(self, claim: Claim, slot: Lendable | None = None) -> Outcome:
        if not self.active.is_open:  # a thread is having its last chance, alone
            await give_back(claim)
            return None
        if self.failures and info_of(claim.before, claim.now) in self.failures:
            await give_back(claim, aside=True)
            return None
        if 0 < claim.before.crashes == self._max_crashes - 1:
            return await self._run_alone(claim, slot)
        with self.active.entered():
            return await self._run_claimed(claim, slot)

    async def _run_alone(self, claim: Claim, slot: Lendable | None) -> Outcome:
        """The last chance of a thread that had to queue for a place after its crash."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                with claim.kept():
                    await stack.enter_async_context(self.active.admit(alone=True))
            except asyncio.CancelledError:
                await give_back(claim)
                raise
            return await self._run_claimed(claim, slot)

    async def _run_claimed(self, claim: Claim, slot: Lendable | None) -> Outcome:
        graph, failure = self.graphs[claim.before.graph], None
        try:
            if self._deps_for is None:
                return await recover_claimed(graph, self._max_crashes, slot, claim, self._options)
            run = partial(recover_claimed, graph, self._max_crashes, slot, claim)
            return await self._with_deps(info_of(claim.before, claim.now), claim, run)
        except (Exception, SystemExit) as error:
            failure = error
            self._hold_off(info_of(claim.before, claim.now), error)  # before anyone can find it set aside
            return None
        finally:
            if not claim.is_spent:
                await give_back(claim, aside=not _is_cancelled())
            if failure is not None and (claim.is_spent or not isinstance(failure, LeaseLostError)):
                self._report(info_of(claim.before, claim.now), failure)

    async def _with_deps(self, info: ThreadInfo, claim: Claim | None, run: _Run) -> Outcome:
        if self._deps_for is None or info.due_at is None:  # with no `due_at`, no worker runs it
            return await run(self._options)
        async with deps_of(self._deps_for, info, claim) as deps:
            return await run(self._options | RunOptions(deps=deps))
        return None  # the context manager has swallowed the run's failure

    async def can_load(self, graph: Graph[Any], info: ThreadInfo) -> bool:
        """Whether a thread that was set aside is worth a claim. It stores nothing."""
        if info in self.failures:
            return False
        try:
            _, draft = await open_thread(graph, self.store, info.thread_id)
            if draft is not None:
                draft.head.check_tasks(info.thread_id)
            if mailboxes := self.store.extension(Mailboxes):  # a signal may need a key that the rest does not
                await retrying(
                    self.store, mailboxes.read_mailbox, info.thread_id, set_aside=False, limit=_SIGNALS_TRIED
                )
        except Exception as error:
            self._report(info, error)
            return False
        return True

    def _hold_off(self, info: ThreadInfo, error: BaseException) -> None:
        # A thread whose subgraph or mail cannot be read is claimed and queued on each try, so it always looks changed.
        self.failures.add(info, until_changed=not isinstance(error, IncompatibleSubgraphError | MissingKeyError))

    def _report(self, info: ThreadInfo, error: BaseException) -> None:
        self._hold_off(info, error)
        # A node's message may quote state, so only its class is logged. These two errors are logged whole.
        is_ours = isinstance(error, IncompatibleThreadError | StorageError)
        cause = repr(error) if is_ours else type(error).__name__
        log(logging.WARNING, "could not finish thread %r: %s", info.thread_id, cause, thread_id=info.thread_id)


async def give_back(*claims: Claim, aside: bool = False) -> None:
    """Not cut short by a cancellation. If the database is away, the lease lapses instead."""
    tasks = [start_task(claim.give_back(aside=aside)) for claim in claims]
    await outlast(*tasks)
    for task in tasks:
        with contextlib.suppress(StorageError):
            task.result()


def _recover(
    graph: Graph[Any], max_crashes: int, slot: Lendable | None, thread_id: str, options: RunOptions
) -> Awaitable[Result[Any]]:
    return recover_if_due(graph, max_crashes, slot, **options | RunOptions(thread_id=thread_id))


def _is_cancelled() -> bool:
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


def _by_name(graphs: Graph[Any] | Iterable[Graph[Any]], options: RunOptions) -> dict[str, Graph[Any]]:
    if isinstance(graphs, Mapping):
        raise ArgumentError("a worker takes a list of graphs, which know their names; pass graphs.values()")
    found: dict[str, Graph[Any]] = {}
    for graph in graphs if isinstance(graphs, Iterable) else [graphs]:
        check_graph(graph)
        read_options(graph, options)
        if found.setdefault(graph.name, graph) is not graph:
            raise ArgumentError(f'two graphs are named "{graph.name}"; give a worker the newest version of each')
    if not found:
        raise ArgumentError("a worker needs at least one graph")
    return found
