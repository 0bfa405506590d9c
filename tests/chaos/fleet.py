"""The processes, and the faults done to them and to the database."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import signal
import time
from collections import Counter

from ilmek import StorageError
from tests.chaos import process

# Forking from a server that has done the imports replaces a killed process in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([process.__name__, "ilmek_sql.schema", "alembic.command", "aiosqlite"])


class Member:
    """One place in the fleet. A new process is sent the threads whose input its forerunner never confirmed."""

    def __init__(self, arguments):
        self._arguments = arguments
        self.unconfirmed = set()
        self.frozen = False
        self.start()

    def start(self):
        orders, self._orders = _context.Pipe(duplex=False)
        self.process = _context.Process(target=process.main, args=(*self._arguments, orders), daemon=True)
        self.process.start()
        orders.close()
        for thread in sorted(self.unconfirmed):
            self.send(thread)

    def send(self, thread):
        self.unconfirmed.add(thread)
        with contextlib.suppress(BrokenPipeError):  # it died unasked, which `kill` reports
            self._orders.send(thread)

    def kill(self):
        """Give the exit code in a list if the process had died of something else."""
        self.process.kill()
        self.process.join()
        self._orders.close()
        return [] if self.process.exitcode == -signal.SIGKILL else [f"exit code {self.process.exitcode}"]

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)


class Fleet:
    def __init__(self, options, url, server, ledger, ledger_path):
        self._options, self._server, self._ledger = options, server, ledger
        self._random = random.Random(options.seed)
        self._arguments = (url, options.lease, options.fencing, ledger_path)
        self._members = []
        self.notes = []
        self.counts = Counter()
        self.deaths = []

    def __enter__(self):
        self._members.extend(Member(self._arguments) for _ in range(self._options.processes))
        return self

    def __exit__(self, *exc_info):
        for member in self._members:
            self.deaths += member.kill()
        self._read_ledger()

    async def torment(self, threads):
        """Threads arrive between the faults, so that every fault meets work under way."""
        faults = self._plan()
        async with asyncio.TaskGroup() as thaws:
            for index, fault in enumerate(faults):
                for thread in threads[index :: len(faults)]:
                    self._random.choice(self._members).send(thread)
                await self._wait_for_effects()
                await asyncio.sleep(self._random.uniform(0, 0.5))
                await self._inflict(fault, thaws)
                self.counts[fault] += 1

    async def settle(self, threads, checkpointer):
        """Wait for the fleet to finish on its own, for as long as it keeps moving."""
        moved_at, seen = time.monotonic(), len(self.notes)
        while time.monotonic() - moved_at < 20 * self._options.lease + 10:
            await asyncio.sleep(0.25)
            self._read_ledger()
            if len(self.notes) > seen:
                moved_at, seen = time.monotonic(), len(self.notes)
            with contextlib.suppress(StorageError):
                done = await checkpointer.threads(status="done", limit=len(threads))
                if len(done) == len(threads) and not any(member.unconfirmed for member in self._members):
                    return

    def _plan(self):
        signals, restarts = self._options.signals, self._options.restarts if self._server else 0
        faults = [("kills", "freezes")[index % 2] for index in range(signals)] + ["restarts"] * restarts
        self._random.shuffle(faults)
        return faults

    async def _wait_for_effects(self):
        self._read_ledger()
        while not any(note["kind"] == "effect" for note in self._read_ledger()):
            await asyncio.sleep(0.01)

    async def _inflict(self, fault, thaws):
        if fault == "restarts":
            await asyncio.to_thread(self._server.restart, crash=self.counts[fault] % 2 == 0)
            return
        # One process stays awake, to take over from the others.
        while len(awake := [member for member in self._members if not member.frozen]) < 2:
            await asyncio.sleep(0.01)
        member = awake[int(self._random.random() * len(awake))]
        if fault == "kills":
            self.deaths += member.kill()
            self._read_ledger()
            member.start()
        else:
            member.frozen = True
            member.signal(signal.SIGSTOP)
            thaws.create_task(self._thaw(member, self._random.uniform(0.5, 2.5) * self._options.lease))

    async def _thaw(self, member, delay):
        await asyncio.sleep(delay)
        member.signal(signal.SIGCONT)
        member.frozen = False

    def _read_ledger(self):
        news = self._ledger.news()
        self.notes += news
        confirmed = {note["thread"] for note in news if note["kind"] == "accepted" and note["name"] == "input"}
        for member in self._members:
            member.unconfirmed -= confirmed
        return news
