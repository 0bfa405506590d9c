"""The rule itself: whatever a node does, and wherever it is cut short, a replay sees what the first pass saw."""

import re
from collections import Counter
from contextlib import nullcontext

import pytest

from ilmek import InMemoryCheckpointer, aio
from ilmek.runtime.node.operations.giving_up import Abandonable
from ilmek.runtime.node.replay import branches, pace, turns
from ilmek.runtime.node.replay.wakeups import Wakeups
from tests.replay.generated.lives import FAULTS, lives
from tests.replay.generated.programs import KINDS, program, program_that_does_not_wait, program_with_deadlines
from tests.replay.generated.simulation import simulated_database, simulation

pytestmark = pytest.mark.timeout(900)  # a hang is found in simulated time; this only bounds a slow machine


def sweep(seeds, *, with_faults, url=None, program=program):
    """Count what was covered. Each program meets one kind of fault."""

    async def all_lives(database):
        covered = Counter()
        for seed in seeds:
            faults = [FAULTS[seed % len(FAULTS)]] if with_faults else []
            async for life in lives(seed, database or InMemoryCheckpointer(), faults, program):
                assert not life.problems, f"seed {seed}: {life.report()}"
                covered.update({part.kind for part in life.program.walk()} | set(life.journal.values()))
                covered.update(compared=life.compared, faults=life.fault is not None and life.writes >= life.point)
        return covered

    with simulation() as runner, simulated_database(url) if url else nullcontext() as database:
        return runner.run(all_lives(database))


def finds(problem, program=program):
    async def search():
        for seed in range(200):
            async for life in lives(seed, InMemoryCheckpointer(), [], program):
                if any(re.search(problem, each) for each in life.problems):
                    return True
        return False

    with simulation() as runner:
        return runner.run(search())


def test_every_replay_sees_what_the_first_pass_saw():
    covered = sweep(range(200), with_faults=False)
    assert covered.keys() >= {*KINDS, "failure", "abandoned", "withdrawn", "timeout", "undoing"}
    assert covered["compared"] > 2000


def test_so_it_does_after_a_fault_at_any_write():
    assert sweep(range(10), with_faults=True)["faults"] > 60


def test_so_it_does_on_a_database(database_url):
    assert sweep(range(200, 212), with_faults=False, url=database_url)["compared"] > 100


def test_so_it_does_on_a_database_after_a_crash_at_any_write(database_url):
    assert sweep([11], with_faults=True, url=database_url)["faults"] > 5


def test_so_it_does_on_a_loop_that_hides_what_it_has_scheduled(monkeypatch):
    for module in (branches, turns):
        monkeypatch.setattr(module, "last_scheduled", lambda loop: aio.UNKNOWN)
    assert sweep(range(300, 340), with_faults=False)["compared"] > 400


def test_so_it_does_with_timeouts_within_and_beside_each_other():
    assert sweep([*range(50), 88, 122, 295, 1926], with_faults=False, program=program_with_deadlines)["compared"] > 1000


def test_so_it_does_with_those_on_a_database(database_url):
    assert sweep(range(50, 54), with_faults=False, url=database_url, program=program_with_deadlines)["compared"] > 40


def test_so_it_does_when_a_cancelled_subgraph_is_slow_to_end():
    assert sweep([33378], with_faults=False)["compared"] > 0


@pytest.mark.parametrize("seed", [1715, 2140, 2335, 760993])
def test_a_give_up_that_outlasts_a_forgotten_failure_keeps_its_new_place(seed):
    assert sweep([seed], with_faults=False, program=program_with_deadlines)["compared"] > 0


def test_a_wakeup_that_was_forgotten_is_noted_again_for_a_recorded_call():
    assert sweep([750758], with_faults=False)["compared"] > 0


def test_so_it_does_when_the_node_does_not_wait_for_what_it_cancels():
    assert sweep([*range(30), 761342], with_faults=False, program=program_that_does_not_wait)["compared"] > 500


def test_it_fails_without_knowing_which_timers_run(monkeypatch):
    monkeypatch.setattr(pace, "_timers", lambda loop: ())
    assert finds(r"saw .* in place of", program_with_deadlines)


def test_it_fails_without_ordering(monkeypatch):
    take = turns.Turns.take
    monkeypatch.setattr(turns.Turns, "take", lambda self, rank, key="": take(self, (0, 0)))  # first come, first served
    assert finds(r"saw .* in place of")


def test_it_fails_without_abandonment(monkeypatch):
    monkeypatch.setattr(Abandonable, "_give_up", lambda self, cancellation: False)
    assert finds(r"step\d+ was called again")


def test_it_fails_without_wakeups(monkeypatch):
    monkeypatch.setattr(Wakeups, "note", lambda self, key, took: None)
    assert finds(r"saw .* in place of")


@pytest.mark.long
@pytest.mark.parametrize("first", [1000, 2000])
def test_a_wide_sweep(first):
    assert sweep(range(first, first + 1000), with_faults=False)["compared"] > 10_000
    assert sweep(range(first, first + 60), with_faults=True)["faults"] > 400


@pytest.mark.long
def test_a_wide_sweep_on_a_database(database_url):
    assert sweep(range(20), with_faults=True, url=database_url)["faults"] > 150
