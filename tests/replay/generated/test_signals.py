"""The generated programs with receives and drains among their leaves, and signals that come at random times."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import nullcontext

import pytest

from ilmek import InMemoryCheckpointer
from ilmek.storage.journal.fold import Journal
from tests.mail.support import in_mailbox
from tests.mail.tap import mail_tap, with_mail
from tests.replay.generated.lives import FAULTS, Life
from tests.replay.generated.passes import Pass
from tests.replay.generated.programs import Part, program, program_with_deadlines
from tests.replay.generated.simulation import simulated_database, simulation

pytestmark = pytest.mark.timeout(900)


def with_signals(part, chance):
    """To the harness a receive is a sleep: a wait that nobody is shown."""
    if part.parts:  # a leaf that is a whole node stays, since its name is the node's
        parts = [each if part.kind == "call" and not each.parts else with_signals(each, chance) for each in part.parts]
        return part._replace(parts=tuple(parts))
    if part.name == "end" or chance.random() > 0.45:
        return part
    timeout = chance.uniform(0.1, 4) if chance.random() < 0.25 else None
    return Part("sleep", f"signal:{part.name}", {"timeout": timeout, "drains": chance.random() < 0.15})


class MailPass(Pass):
    def _sleep(self, part, sagas, *, seconds=None, timeout=None, drains=False):
        if seconds is not None:
            return super()._sleep(part, sagas, seconds=seconds)
        name = part.name.removeprefix("signal:")
        return (
            self.ctx.drain(name, value_type=str) if drains else self.ctx.receive(name, value_type=str, timeout=timeout)
        )


class MailLife(Life):
    tap_class, pass_class = staticmethod(mail_tap), MailPass

    async def live(self):
        self.sent = []
        names = [part.name.removeprefix("signal:") for part in self.program.walk() if part.name.startswith("signal:")]
        senders = [asyncio.ensure_future(self._send(name, random.Random(self.random.random()))) for name in names]
        await super().live()
        await asyncio.gather(*senders)
        if not self.problems:
            await self._account_for_signals()
        return self

    async def _send(self, name, chance):
        for number in range(2):
            await asyncio.sleep(chance.choice([0, chance.uniform(0, 3), chance.uniform(0, 10)]))
            if chance.random() < 0.2:
                await self.backend.deliver(self.on["thread_id"], name, 0)
            self.sent.append(value := f"<{name} {number}>")
            await self.backend.deliver(self.on["thread_id"], name, value)

    async def _account_for_signals(self):
        """Each is in the mailbox or in the journal, not both, and one that is in the journal was seen by a node."""
        thread_id = self.on["thread_id"]
        left = await in_mailbox(self.backend, thread_id)
        rows = await self.backend.read_entries((await self.backend.read_thread(thread_id)).thread.uid)
        taken = ""
        for _, scope in itertools.groupby(rows, lambda row: row.scope):
            journal = Journal(scope)
            entries = [entry for task in journal.tasks.values() for entry in task.values()]
            taken += str(
                [each.value for each in entries if each.kind in ("signal", "drained") and each[2:4] not in journal.held]
            )
        seen = str([each.seen for witness in self.witnesses.values() for each in witness.passes])
        is_done = (await self.backend.describe(thread_id)).status == "done"  # else a replay has yet to show it
        self.taken = sum(value in taken for value in self.sent)
        for value in self.sent:
            if left.count(value) + taken.count(value) != 1:
                self.problems.append(
                    f"{value} is in the mailbox {left.count(value)} times, and taken {taken.count(value)}"
                )
            elif value in taken and value not in seen and is_done:
                self.problems.append(f"{value} was taken, and no node saw it")


def sweep(seeds, *, with_faults, url=None, program=program):
    async def all_lives(database):
        covered = Counter()
        for seed in seeds:
            made, writes = with_signals(program(seed), random.Random(seed)), None
            for point in itertools.count():
                fault = FAULTS[seed % len(FAULTS)] if point else None
                life = await MailLife(made, seed, database or InMemoryCheckpointer(), fault, point).live()
                assert not life.problems, f"seed {seed}: {life.report()}"
                covered.update(compared=life.compared, taken=life.taken, faults=bool(point))
                if point >= (writes := writes or life.writes) or not with_faults:
                    break
        return covered

    with simulation() as runner, simulated_database(url) if url else nullcontext() as database:
        return runner.run(all_lives(database and with_mail(database)))


def test_every_replay_sees_the_same_signals_and_none_is_lost():
    covered = sweep(range(200), with_faults=False)
    assert covered["compared"] > 2000 and covered["taken"] > 300


def test_so_it_does_after_a_fault_at_any_write():
    assert sweep(range(10), with_faults=True)["faults"] > 60


def test_so_it_does_on_a_database(database_url):
    assert sweep(range(200, 212), with_faults=False, url=database_url)["taken"] > 10


@pytest.mark.long
def test_a_wide_sweep():
    assert sweep(range(1000, 1600), with_faults=False)["taken"] > 1000
    assert sweep(range(1000, 1030), with_faults=True)["faults"] > 200


@pytest.mark.parametrize("seed", [859, 6209, 6649, 8959, 13479, 13919, 14969, 16759, 16829, 18279, 19969])
def test_a_timeout_that_fires_while_an_outcome_waits_for_its_turn(seed):
    assert sweep([seed], with_faults=False)["compared"] > 0


@pytest.mark.parametrize(("seed", "with_faults"), [(27769, False), (29849, False), (1219, True)])
def test_a_timeout_that_was_narrowly_beaten_behind_a_slow_commit(seed, with_faults):
    assert sweep([seed], with_faults=with_faults)["compared"] > 0


@pytest.mark.parametrize("seed", [89, 228, 605, 672, 943, 2465])
def test_an_outer_timeout_that_fires_just_after_an_outcome_or_a_give_up(seed):
    assert sweep([seed], with_faults=False, program=program_with_deadlines)["compared"] > 0
