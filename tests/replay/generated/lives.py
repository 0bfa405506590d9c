"""Taking a generated program's thread to its end through a fault, and judging every pass on the way.

A pass may have seen things that a crash then loses, such as a failure that nothing followed. What binds later passes
is all that the node had seen when it made a step whose function then began, or a pause that somebody then saw.
"""

import asyncio
import itertools
import random
from collections import Counter
from functools import partial

from ilmek import START, ResumeError, Retry, StorageError, ThreadBusyError, graph, history, recover, resume_keyed, run
from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.port import TransientStorageError
from ilmek.storage.status import FINISHED
from tests.faults.tap import Tap
from tests.replay.generated.passes import Declined, Pass, is_expected
from tests.replay.generated.programs import TIMEOUTS, program
from tests.support.graphs import Log

FAULTS = [("crash", "before"), ("crash", "after"), ("stop", "after"), ("fail", "after"), ("drop", "after")]
_OUTCOMES = ("step", "failure", "abandoned", "stopped")
_OPERATIONS = ("step", "call", "pause", "sleep", "signal", "race")
_SETBACKS = ("failure", "abandoned", "withdrawn", "timeout", "stopped")
_threads = itertools.count()


def kinds_in(journal):
    entries = (entry for task in journal.tasks.values() for entry in task.values())
    return {entry.key.removesuffix("#0"): entry.kind for entry in entries if entry.kind in kinds.KEYED_KINDS}


class Witness:
    """What one node has been bound to."""

    def __init__(self, name, life):
        self.name, self.life = name, life
        self.bound = []
        self.passes = []
        self.has_concluded = False

    def bind(self, current, count):
        if current is self.passes[-1] and count > len(self.bound):
            self.bound = current.seen[:count]

    def compare(self, current):
        index = len(current.seen) - 1
        if index < len(self.bound):
            self.life.compared += 1
            if current.seen[index] != self.bound[index]:
                self.life.problems.append(f"{self.name} saw {current.seen[index]} in place of {self.bound[index]}")

    def release(self, journal):
        """A node that ends may forget failures and give-ups, and takes its own path from the first of those."""
        if self.has_concluded:
            self.has_concluded = False
            last = next((each.seen for each in reversed(self.passes) if each.seen), [])
            forgotten = {
                (name, outcome)
                for name, outcome in (*self.bound, *last)
                if outcome.startswith("!") and name.startswith(_OPERATIONS) and journal.get(name) not in _SETBACKS
            }
            # A timeout that does not wait for what it cancels is seen first, and is forgotten with it.
            forgotten |= {
                (part.name, "!TimeoutError")
                for part in self.life.program.walk()
                if part.kind in TIMEOUTS and any((each.name, "!cancelled") in forgotten for each in part.walk())
            }
            self.bound = list(itertools.takewhile(lambda seen: seen not in forgotten, self.bound))


class Life:
    tap_class, pass_class = Tap, Pass

    def __init__(self, program, seed, backend, fault=None, point=None, *, upkeep=None):
        self.program, self.backend, self.fault, self.point = program, backend, fault, point
        self.upkeep = upkeep  # "prune" before each call, or "fork" at the end
        self.random = random.Random(seed)
        self.latency = self.random.choice([0, 0.004, 0.3])
        self.tick = self.random.choice([0, 0, 0.0005])
        self.on = {"thread_id": f"life {next(_threads)}", "deps": self}
        calls = [part for part in program.walk() if part.kind == "call"]
        self.witnesses = {node.name: Witness(node.name, self) for call in calls for node in call.parts}
        self.graphs = {call.name: self._graph(call) for call in calls}
        self.graph = self.graphs[program.name]
        self.problems, self.story = [], []
        self.writes = self.compared = self.failures_due = 0
        self.calls, self.undoing, self.journal = Counter(), set(), {}
        self.results, self.pauses_made = set(), []
        self.tap = self.call = None

    def _graph(self, call):
        builder, retry = graph(call.name, Log), call.options["retries"] and Retry(2, delay=0.3)
        for part in call.parts:
            builder.node(part.name, self._node(part), retry=retry).edge(START, part.name)
        return builder.compile()

    def _node(self, part):
        witness = self.witnesses[part.name]

        async def node(state, ctx):
            current = self.pass_class(ctx, witness)
            if current.counts:
                witness.passes.append(current)
                if witness.has_concluded:  # under `Retry`
                    self.journal = kinds_in(current.attempt.run.draft.journal)
                    witness.release(self.journal)
            try:
                return {"log": [str(await current.do(part))]}
            finally:
                witness.has_concluded |= current.attempt.is_live and not current.attempt.run.dry

        return node

    def effect(self, current, name, seconds, failures, *, sync=False, inside=(), undoes=None):
        """The function of a step that is being made now."""
        count = len(current.seen)

        def begin():
            self.story.append(f"{name} begins")
            if self.journal.get(name) in _OUTCOMES or name in dict(current.witness.bound):
                self.problems.append(f"{name} was called again")
            if self.undoing.intersection(inside):
                self.problems.append(f"{name} went forward after an undo")
            self.undoing.add(undoes)
            current.witness.bind(current, count)
            self.calls[name] += 1
            fails, self.failures_due = self.calls[name] <= failures or self.failures_due, 0
            return None if fails else f"{name} {self.calls[name]}"

        def end(result):
            if result is None:
                raise Declined(name)
            return result

        def in_thread() -> str:
            result = begin()
            loop.block(seconds)
            return end(result)

        async def in_loop() -> str:
            result = begin()
            if seconds:
                await asyncio.sleep(seconds)
            return end(result)

        loop = asyncio.get_running_loop()
        return in_thread if sync else in_loop

    async def _hook(self, side, method):
        if method == "write_renewal":
            return
        if self.latency:
            await asyncio.sleep(self.random.uniform(0, self.latency))
        fault, faulty_side = self.fault or (None, "after")
        self.writes += side == faulty_side
        if side == faulty_side and self.writes == self.point:
            self.story.append(f"{fault} {side} {method}")
            if fault == "crash":
                self.tap.die()
            elif fault == "drop":
                raise TransientStorageError("connection lost")
            elif fault == "stop":
                self.call.cancel()
            self.failures_due = fault == "fail"

    async def live(self):
        asyncio.get_running_loop().tick, errors = self.tick, 0
        for _ in range(100):
            info = await self.backend.describe(self.on["thread_id"])
            status = info and info.status
            errors += status == "error"
            if status in FINISHED or errors > 3 or self.problems:
                break
            await self._make(await self._next_call(status))
        else:
            self.problems.append(f"the thread is stuck as {status}")
        if status in FINISHED and await self._pending():
            self.problems.append("a pause is left in the inbox")
        return self

    async def _pending(self):
        pauses = await self.backend.pending(thread_id=self.on["thread_id"])
        for pause in pauses:
            witness = self.witnesses[pause.payload]
            first = next(each for each in witness.passes if pause.key[:-2] in each.asked_after)
            if not witness.has_concluded:
                witness.bind(first, first.asked_after[pause.key[:-2]])
        return sorted(pauses, key=lambda pause: pause.id)

    def _answer(self, pause):
        self.story.append(f"answering {pause.id}")
        return lambda **on: resume_keyed(self.graph, {pause.token: f"yes {len(self.story)}"}, **on)

    async def fork(self):
        """Go back to a time when the thread was paused, and from there to an end again."""
        snapshot, passes, bound, self.undoing, self.journal = self.random.choice(self.pauses_made)
        for name, witness in self.witnesses.items():
            witness.passes, witness.bound, witness.has_concluded = passes[name], bound[name], False
        self.story.append("forking")
        self.results, answers = set(), {snapshot.pending[0].id: "again"}
        await self._make(partial(resume_keyed, self.graph, answers, checkpoint_id=snapshot.checkpoint_id))
        return await self.live()

    async def _remember_pause(self):
        on = {"thread_id": self.on["thread_id"], "checkpointer": self.backend}
        [snapshot] = await history(self.graph, limit=1, **on)
        if snapshot.pending and not any(snapshot.checkpoint_id == each[0].checkpoint_id for each in self.pauses_made):
            passes = {name: witness.passes[:] for name, witness in self.witnesses.items()}
            bound = {name: witness.bound[:] for name, witness in self.witnesses.items()}
            self.pauses_made.append((snapshot, passes, bound, set(self.undoing), self.journal))

    async def _read_journal(self):
        journal = Journal((await self.backend.read_state(self.on["thread_id"])).entries)
        self.journal = kinds_in(journal)
        results = {(entry.key, entry.value) for task in journal.tasks.values() for entry in task.values()}
        if lost := self.results - results:
            self.problems.append(f"the journal has lost {lost}")
        self.results = {(key, value) for key, value in results if value.startswith(f'"{key[:-2]} ')}

    async def _next_call(self, status):
        if status is None:
            return lambda **on: run(self.graph, **on)
        if self.upkeep == "prune":
            await self.backend.prune(self.on["thread_id"], 1)
        await self._read_journal()
        self.story.append(f"{status}: {self.journal}")
        if status in ("interrupted", "sleeping"):
            await asyncio.sleep(self.random.choice([0, 1, 5] if status == "interrupted" else [1, 5, 60]))
        pauses = await self._pending()
        for witness in self.witnesses.values():
            witness.release(self.journal)
        if self.upkeep == "fork" and status == "interrupted":
            await self._remember_pause()
        if pauses and self.random.random() < (0.8 if status == "interrupted" else 0.2):
            return self._answer(self.random.choice(pauses))
        return lambda **on: recover(self.graph, **on)

    async def _make(self, call):
        tap = self.tap = self.tap_class(self.backend, self._hook)
        self.call = asyncio.ensure_future(call(checkpointer=tap, **self.on))
        calls = [self.call]
        while not (await asyncio.wait([self.call], timeout=self.random.uniform(0.1, 3) * len(calls)))[0]:
            if len(calls) > 20:
                self.problems.append("the run hangs")
                self.call.cancel()
            pauses = await self._pending()
            answer = self._answer(self.random.choice(pauses))(checkpointer=tap, **self.on) if pauses else None
            calls.append(asyncio.ensure_future(answer or asyncio.sleep(0)))
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                self.story.append(repr(outcome))
                is_fault = isinstance(outcome, StorageError if tap.dead else asyncio.CancelledError) and self.fault
                if not (is_fault or is_expected(outcome) or isinstance(outcome, ResumeError | ThreadBusyError)):
                    self.problems.append(f"the call raised {outcome!r}")
        if tap.dead:
            await asyncio.sleep(self.backend.lease)

    def report(self):
        passes = [f"{name} saw {each.seen}" for name, witness in self.witnesses.items() for each in witness.passes]
        heading = f"{self.fault} at write {self.point}, latency {self.latency}, tick {self.tick}"
        story = [line for line, _ in itertools.groupby(self.story)][:40]
        return "\n".join([*self.problems[:2], heading, str(self.program), *story, *passes])


async def lives(seed, backend, faults, program=program):
    """The undisturbed life of one program, and one for each of `faults` at each of its writes."""
    life = partial(Life, program(seed), seed, backend)
    yield (calm := await life(upkeep=["fork", "prune", None][seed % 3]).live())
    writes = calm.writes
    if calm.pauses_made:
        yield await calm.fork()
    for fault, point in itertools.product(faults, range(1, writes + 1)):
        yield await life(fault, point).live()
