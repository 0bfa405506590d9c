"""The processes, and the pace at which they are given threads and faults."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import time
from collections import deque

from ilmek import StorageError
from tests.chaos import process
from tests.chaos.ledger import Ledger
from tests.chaos.letters import are_read
from tests.chaos.limits import have_run
from tests.chaos.repairs import are_repaired
from tests.chaos.trips import have_ended
from tests.chaos.workload import ORDER

# Forking from a server that has done the imports replaces a killed process in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([process.__name__, "ilmek_sql.schema", "alembic.command", "aiosqlite", "asyncpg"])

_MOST_UNDER_WAY = 200  # threads; with no bound, a slow fleet would do most of its work after the last fault


class Member:
    """One place in the fleet. A new process is sent the threads whose input its forerunner never confirmed."""

    def __init__(self, settings, proxies):
        self._settings = settings
        self.proxies = proxies
        self.unconfirmed = set()
        self.frozen = False
        self.start()

    def start(self):
        orders, self._orders = _context.Pipe(duplex=False)
        self.process = _context.Process(target=process.main, args=(self._settings, orders), daemon=True)
        self.process.start()
        orders.close()
        self.send_again(self.unconfirmed)

    def send(self, order, threads):
        self.unconfirmed.update(threads)
        with contextlib.suppress(BrokenPipeError):  # it died unasked, which `kill` reports
            self._orders.send((order, threads))

    def send_again(self, threads):
        self.send(None, sorted(self.unconfirmed.intersection(threads)))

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
    def __init__(self, settings, size, database, random):
        self._settings, self._size, self._database, self._random = settings, size, database, random
        self._patience = 20 * settings.lease + 10
        self._stack = contextlib.AsyncExitStack()
        self._arriving = deque()
        self._under_way = set()
        self.children = set()  # forked processes that have yet to say that they exit
        self.members, self.notes, self.deaths = [], [], []

    async def __aenter__(self):
        self._ledger = self._stack.enter_context(contextlib.closing(Ledger(self._settings.ledger_path)))
        for index in range(self._size):
            url, proxies = self._database.url, []
            if index % 2 == 0:
                url, proxies = await self._stack.enter_async_context(self._database.route())
            self.members.append(Member(self._settings._replace(url=url), proxies))
        return self

    async def __aexit__(self, *exc_info):
        async with self._stack:
            for member in self.members:
                self.deaths += member.kill()
            self._read_ledger()

    async def torment(self, threads, plan, faults, report):
        """Threads arrive between the faults, so that every fault meets work under way."""
        for index, fault in enumerate(plan):
            await self._wait_for(lambda news: len(self._under_way) < _MOST_UNDER_WAY)
            self._arriving.extend(threads[index :: len(plan)])
            self._under_way.update(self._arriving)
            kept = (len(self._arriving) + 1) // 2 if fault == "forks" else 0  # for the child to start
            while len(self._arriving) > kept:
                self._random.choice(self.members).send(None, [self._arriving.popleft()])
            if self._under_way.difference(self._arriving):
                await self._wait_for(lambda news: any(note["kind"] == "effect" for note in news) or not self._under_way)
            await asyncio.sleep(self._random.uniform(0, 0.2))
            await faults.inflict(fault)
            report(index + 1, len(self._under_way))

    async def settle(self, threads, checkpointer):
        """Wait for the fleet to finish on its own, for as long as it keeps moving."""
        moved_at = time.monotonic()
        while time.monotonic() - moved_at < self._patience:
            await asyncio.sleep(0.25)
            if self._read_ledger():
                moved_at = time.monotonic()
            elif not self.children and not any(member.unconfirmed for member in self.members):
                with contextlib.suppress(StorageError):
                    done = await checkpointer.threads(graph=ORDER.name, status="done", limit=len(threads))
                    others = (have_ended, are_read, are_repaired, have_run)
                    if len(done) == len(threads) and all([await are_over(checkpointer) for are_over in others]):
                        return

    def replace(self, member):
        self.deaths += member.kill()
        self._read_ledger()
        member.start()

    def fork(self, member, life, *, closes):
        """Gives the threads that the child is to start."""
        threads = [self._arriving.popleft() for _ in range(len(self._arriving))]
        member.send(process.Fork(life, closes), threads)
        return threads

    async def _wait_for(self, condition):
        """Or give up, and leave it to the audit to say which threads are stuck."""
        self._read_ledger()
        give_up = time.monotonic() + self._patience
        while not condition(self._read_ledger()) and time.monotonic() < give_up:
            await asyncio.sleep(0.02)

    def _read_ledger(self):
        news = self._ledger.news()
        self.notes += news
        confirmed = {note["thread"] for note in news if note["kind"] == "accepted" and note["name"] == "input"}
        for member in self.members:
            member.unconfirmed -= confirmed
        self._under_way -= {note["thread"] for note in news if note["kind"] == "recorded" and note["name"] == "ship"}
        self.children |= {note["pid"] for note in news if note["kind"] == "fork"}
        self.children -= {note["pid"] for note in news if note["kind"] == "exit"}
        return news
