"""A stop at each write of generated programs, with a crash or a lost connection after it."""

import asyncio
from collections import Counter
from contextlib import nullcontext, suppress

import pytest

from ilmek import InMemoryCheckpointer, ThreadStateError
from ilmek.runtime.node.operations.stopping import Stoppable
from ilmek.storage import DetailedRows
from ilmek.storage.checkpointer import local_of
from ilmek.storage.hints import HintRelay, thread_topic
from ilmek.storage.journal.fold import Journal
from tests.faults.tap import Tap
from tests.replay.generated.lives import FAULTS, Life, kinds_in
from tests.replay.generated.programs import program
from tests.replay.generated.simulation import simulated_database, simulation

pytestmark = pytest.mark.timeout(900)


class HearingTap(Tap):
    def extensions(self):
        return DetailedRows(), HintRelay()


class StoppedLife(Life):
    """Another process stops the thread soon after write `stop_at`, and its hint may be slow."""

    tap_class = HearingTap

    def __init__(self, seed, backend, stop_at, fault=None, point=None):
        super().__init__(program(seed), seed, backend, fault, point)
        self.stop_at, self.commits, self.stopping, self.was_unfinished = stop_at, 0, None, False

    async def _hook(self, side, method):
        if side == "after" and method != "write_renewal":
            self.commits += 1
            if self.commits == self.stop_at:
                self.stopping = asyncio.ensure_future(self._stop())
        await super()._hook(side, method)

    async def _stop(self):
        thread_id, chance = self.on["thread_id"], type(self.random)(self.stop_at)
        await asyncio.sleep(chance.choice([0, 0, 0.2, 1]))
        with suppress(ThreadStateError):
            await self.backend.stop(thread_id)
        self.was_unfinished = (await self.backend.describe(thread_id)).status != "done"
        self.story.append("stopped")
        await asyncio.sleep(chance.choice([0, 0, 0.3]))
        local_of(self.tap).hints.send(thread_topic(thread_id))

    def effect(self, current, name, *args, **options):
        fn = super().effect(current, name, *args, **options)
        may_begin = "undoes" in options or current.ctx.is_stopped

        def check():
            was_in_flight = f"{name}#0 finishing" in current.attempt.keys.entries
            if current.attempt.run.stop.is_asked and not (may_begin or was_in_flight):
                self.problems.append(f"{name} began unaware of the stop")

        def in_thread() -> str:
            return fn()

        async def in_loop() -> str:
            check()
            return await fn()

        return in_loop if asyncio.iscoroutinefunction(fn) else in_thread

    async def check(self):
        await self.live()
        await (self.stopping or asyncio.sleep(0))
        await self.live()
        row = (await self.backend.read_thread(self.on["thread_id"])).thread
        journal = Journal(await self.backend.read_entries(row.uid))
        self.journal = kinds_in(journal)
        if self.was_unfinished and row.status not in ("cancelled", "error"):
            self.problems.append(f"the thread is {row.status}")
        if (row.error or "").startswith("Stopped"):
            self.problems.append("the stop is a failure")
        assert not self.problems, f"stopped at write {self.stop_at}: {self.report()}"
        return Counter({row.status, *self.journal.values()}) + Counter(compared=self.compared)


def sweep(seeds, url=None):
    async def all_lives(database):
        covered = Counter()
        for seed in seeds:
            backend = database or InMemoryCheckpointer()
            await (calm := StoppedLife(seed, backend, None)).check()
            for stop_at in range(1, calm.commits + 1):
                fault = [None, *FAULTS][(seed + stop_at) % (len(FAULTS) + 1)]
                try:
                    covered += await StoppedLife(seed, backend, stop_at, fault, stop_at + 1 + seed % 3).check()
                except AssertionError as error:
                    raise AssertionError(f"seed {seed}: {error}") from None
        return covered

    with simulation() as runner, simulated_database(url) if url else nullcontext() as database:
        return runner.run(all_lives(database))


def test_a_stopped_program_winds_down_and_every_replay_sees_the_same():
    covered = sweep(range(30))
    assert min(covered["cancelled"], covered["stopped"]) > 100
    assert covered["undoing"] and covered["compared"] > 500


def test_so_it_does_on_a_database(database_url):
    assert sweep([11], database_url)["cancelled"] > 3


def test_it_fails_if_steps_ignore_the_stop(monkeypatch):
    monkeypatch.setattr(Stoppable, "is_cut_short", lambda self: not self.has_effect)
    with pytest.raises(AssertionError, match="began unaware"):
        sweep(range(30))


@pytest.mark.long
def test_a_wide_sweep():
    assert sweep(range(1000, 1150))["cancelled"] > 600
