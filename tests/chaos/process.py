"""One process of the fleet: it starts the threads that it is sent, answers the inbox, and runs a worker."""

import asyncio
import contextlib
import faulthandler
import logging
import math
import os
import random
import secrets
import signal
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from ilmek import Actor, LeaseLostError, ResumeError, StorageError, Worker, resume_keyed, run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.queries import statements
from tests.chaos.ledger import Ledger
from tests.chaos.letters import LETTERS, STAMP, has_letters, write_letters
from tests.chaos.limits import LIMITED, has_burst, note_claims, send_burst
from tests.chaos.repairs import REPAIRED, needs_repair, operate, start_failing
from tests.chaos.trips import TRIP, call_off, has_trip
from tests.chaos.workload import ORDER, PUBLISHED

AT_ONCE = 20
LABELS = {"tenant": "acme"}


class Settings(NamedTuple):
    url: str
    lease: float
    fencing: bool
    ledger_path: Path
    time_limit: float
    keys: list[bytes] | None = None


class Fork(NamedTuple):
    life: float  # seconds
    closes: bool  # whether the child then closes the checkpointer, or just exits as a prefork pool's children do


class Unfenced(SQLCheckpointer):
    """The bug that the check must catch: a holder that was taken over goes on writing."""

    def __init__(self, url, **options):
        super().__init__(url, **options)
        statements.fence = self._any_holder

    @staticmethod
    def _any_holder(sql):
        threads = sql.tables.threads
        any_lease = statements.text("held").is_not(None)  # the statement must keep its parameters
        return sa.select(threads.c.uid).where(threads.c.uid == statements.number("uid"), any_lease)

    async def write_renewal(self, uid, lease):
        await super().write_renewal(uid, lease)
        return True


def graph_of(thread):
    """Workers always publish. So half of the threads mix runs that do with runs that do not."""
    return PUBLISHED if int(thread[-1]) % 2 else ORDER


class Process:
    def __init__(self, checkpointer, ledger, fork=None):
        self._checkpointer = checkpointer
        self._ledger = ledger
        self._fork = fork
        self._starting = asyncio.Queue()
        self._answering = set()

    async def obey(self, orders):
        asyncio.get_running_loop().add_reader(orders, self._receive, orders)
        await self._serve()

    async def _serve(self):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._work(PUBLISHED))
            tasks.create_task(self._work([TRIP, LETTERS, STAMP, REPAIRED, LIMITED]))
            tasks.create_task(operate(self._checkpointer, self._ledger))
            for _ in range(AT_ONCE):
                tasks.create_task(self._start_threads())
            while True:
                with contextlib.suppress(StorageError):
                    await self._answer_some(tasks)
                await asyncio.sleep(random.uniform(0.02, 0.2))

    def _receive(self, orders):
        try:
            fork, threads = orders.recv()
        except EOFError:  # nobody is left to end this process
            os._exit(0)
        if fork is None:
            self._enqueue(threads)
        elif os.fork() == 0:  # in the midst of whatever this process's runs and its database threads are doing
            try:
                self._ledger.note("fork", None, pid=os.getpid())
                orders.close()
                signal.alarm(math.ceil(fork.life) + 30)
                asyncio.run(Process(self._checkpointer, self._ledger, fork)._live(threads))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def _enqueue(self, threads):
        for thread in threads:
            self._starting.put_nowait(thread)

    async def _live(self, threads):
        self._enqueue(threads)
        serving = asyncio.create_task(self._serve())
        await asyncio.wait([serving], timeout=self._fork.life)
        if serving.done():
            serving.result()
        if self._fork.closes:
            serving.cancel()
            await asyncio.wait([serving])
            await self._checkpointer.aclose()
        self._ledger.note("exit", None, pid=os.getpid())
        os._exit(0)

    async def _work(self, graph):
        # A thread may well meet many kills in a row here without being their cause.
        worker = Worker(graph, self._checkpointer, self._ledger, AT_ONCE, poll=0.1, grace=0, max_crashes=1000)
        while True:
            with contextlib.suppress(StorageError):  # it started while the database was down
                await worker.serve()
            await asyncio.sleep(0.1)

    async def _start_threads(self):
        while True:
            thread = await self._starting.get()
            if needs_repair(thread):  # first, so that it is sent again with the order if this process dies
                await start_failing(thread, self._checkpointer)
            elif has_burst(thread):
                await send_burst(thread, self._checkpointer)
            named = {"by": "clerk", "labels": LABELS} if thread[-1] in "01234" else {}
            call = run(
                graph_of(thread), {"log": [f"input={thread}"]}, request_id="order", **named, **self._options(thread)
            )
            if not await self._make(call, thread, "input", thread):
                await asyncio.sleep(0.1)
                self._starting.put_nowait(thread)
            elif has_trip(thread):
                await call_off(thread, self._checkpointer, self._ledger)
            elif has_letters(thread):
                await write_letters(thread, self._checkpointer, self._ledger)

    async def _answer_some(self, tasks):
        """Every process reads the same inbox, so different answers race for one pause."""
        # A pause with assignees is found only through its tags, so one that lacks them leaves its thread stuck.
        pauses = await self._checkpointer.pending(actor=Actor("reader", ["staff"]), labels=LABELS)
        pauses += [pause for pause in await self._checkpointer.pending() if not pause.assignees]
        pauses = [pause for pause in pauses if pause.token not in self._answering]
        for pause in random.sample(pauses, min(len(pauses), AT_ONCE - len(self._answering))):
            self._answering.add(pause.token)
            tasks.create_task(self._answer(pause))

    async def _answer(self, pause):
        answer = secrets.token_hex(6)
        by = Actor(f"giver of {answer}", ["staff"]) if pause.assignees else None
        call = resume_keyed(graph_of(pause.thread_id), {pause.token: answer}, by=by, **self._options(pause.thread_id))
        with contextlib.suppress(ResumeError):
            await self._make(call, pause.thread_id, pause.payload, answer)
        self._answering.remove(pause.token)

    async def _make(self, call, thread, name, value):
        """Run the call here or hand it off, and say whether it was accepted. After that it is never repeated."""
        accepted, sent_at = False, time.monotonic()
        with contextlib.suppress(StorageError, LeaseLostError):
            async with contextlib.AsyncExitStack() as stack:
                # A call that ran here and was cancelled would leave its thread `aborted`, which no worker takes.
                if random.random() < 0.3 or (self._fork and self._fork.closes):
                    delay = random.choice([None, 0.05]) if name == "input" else None  # an answer may be only stored
                    await call.submit(priority=random.randint(-1, 1), delay=delay)
                    events = None
                else:
                    events = await stack.enter_async_context(call.stream("run_end"))
                facts = {"sent_at": sent_at, "at": time.monotonic(), "forked": self._fork is not None}
                self._ledger.note("accepted", thread, name=name, value=value, **facts)
                accepted = True
                if events is not None:
                    await anext(events)
        return accepted

    def _options(self, thread):
        return {"thread_id": thread, "checkpointer": self._checkpointer, "deps": self._ledger}


class Takeovers(logging.Handler):
    def __init__(self, ledger):
        super().__init__()
        self._ledger = ledger

    def emit(self, record):
        if record.getMessage().startswith("taking over"):
            self._ledger.note("takeover", record.thread_id)


def main(settings, orders):
    faulthandler.enable()
    signal.alarm(math.ceil(settings.time_limit) + 300)  # bounds every loop here, even if the fleet hangs
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forked children need no reaping
    ledger = Ledger(settings.ledger_path)
    logging.getLogger("ilmek").addHandler(Takeovers(ledger))
    kind = SQLCheckpointer if settings.fencing else Unfenced
    checkpointer = kind(settings.url, lease=settings.lease, keys=settings.keys)
    note_claims(checkpointer, ledger)
    asyncio.run(Process(checkpointer, ledger).obey(orders))
