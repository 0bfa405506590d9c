"""Random signals, messages, failures, crashes, stops and cancellations, on a model and on all three backends.

Each message's work takes one signal, makes one step, and then takes all the other signals.
"""

import asyncio
import uuid

from hypothesis import given, settings
from hypothesis import strategies as st

from ilmek import InMemoryCheckpointer, StorageError, ThreadStateError, get_thread, recover, run
from ilmek.storage.mail.inputs import waiting_numbers
from ilmek_sql import SQLCheckpointer
from tests.faults.model import Crash, Failure
from tests.mail.support import in_mailbox
from tests.mail.tap import mail_tap
from tests.support.clock import lapse
from tests.support.graphs import one_node

FINISHED = (None, "done", "cancelled")


class Model:
    def __init__(self):
        self.status, self.log = None, []
        self.mailbox, self.inputs, self.requests = [], [], set()
        self.is_working = self.is_stopped = False
        self.taken = None  # the signal of the unfinished work
        self.is_in_flight = False  # its step was, at a crash, and so a stop finishes it

    def deliver(self, value, request_id):
        if is_new := request_id is None or request_id not in self.requests:
            self.requests.add(request_id)
            self.mailbox.append(value)
        return is_new

    def say(self, text, if_busy, discard):
        """It is submitted, so it runs nothing."""
        is_free = self.status in FINISHED or discard == "always"
        if is_free and (if_busy == "refuse" or not self.inputs):
            self._begin(text)
            self.status = "queued"
        elif if_busy == "refuse":
            raise ThreadStateError
        else:
            self.inputs.append(text)
            if is_free and self.is_working:
                self.status, self.is_working, self.is_stopped = "queued", False, False
            elif if_busy == "stop":
                self.stop()

    def recover(self, trouble):
        if self.status is None:
            raise ThreadStateError
        while self.is_working or self.inputs:
            if not self.is_working:
                self._begin(self.inputs.pop(0))
            if not self.is_stopped:
                if self.taken is None and not self.mailbox:
                    self.status = "sleeping"
                    return
                self.taken = self.taken or self.mailbox.pop(0)
                self._step(trouble)
                self.log += [self.taken, *self.mailbox]
                self.mailbox = []
            elif self.is_in_flight:
                self._step(trouble)
            self.status, self.is_working = "cancelled" if self.is_stopped else "done", False

    def _step(self, trouble):
        self.is_in_flight = trouble is Crash
        if trouble:
            self.status = "error" if trouble is Failure else "stalled"
            raise trouble

    def stop(self):
        if self.status is None:
            raise ThreadStateError
        if self.is_working:
            self.status, self.is_stopped = "stalled" if self.status == "stalled" else "queued", True

    def cancel(self):
        if self.status is None:
            raise ThreadStateError
        if self.status != "done":
            self.status, self.is_working, self.inputs = "cancelled", False, []

    def prune(self):
        pass

    def _begin(self, text):
        self.log.append(text)
        self.is_working, self.is_stopped, self.is_in_flight, self.taken = True, False, False, None

    def look(self):
        has_work = self.status in ("queued", "stalled") or (self.status == "sleeping" and bool(self.mailbox))
        return self.status, self.log, self.mailbox, len(self.inputs), has_work


async def work(state, ctx):
    first = await ctx.receive("n")
    await ctx.step("work", ctx.deps.effect)
    return {"log": [first, *await ctx.drain("n")]}


GRAPH = one_node(work)


class Real:
    def __init__(self, backend):
        self.backend, self.tap, self.thread_id = backend, mail_tap(backend), str(uuid.uuid4())

    async def effect(self) -> None:
        self.tap.dead = self.trouble is Crash
        if self.trouble is Failure:
            raise Failure

    async def deliver(self, value, request_id):
        return await self.backend.deliver(self.thread_id, "n", value, request_id=request_id)

    async def say(self, text, if_busy, discard):
        on = {"thread_id": self.thread_id, "checkpointer": self.tap}
        await run(GRAPH, {"log": [text]}, if_busy=if_busy, discard=discard, **on).submit()

    async def recover(self, trouble):
        self.trouble = trouble
        try:
            await recover(GRAPH, thread_id=self.thread_id, checkpointer=self.tap, deps=self)
        except StorageError:
            assert self.tap.dead
            self.tap = mail_tap(self.backend)
            await lapse(self.backend, self.thread_id)
            raise Crash from None

    async def stop(self):
        await self.backend.stop(self.thread_id)

    async def cancel(self):
        await self.backend.cancel(self.thread_id)

    async def prune(self):
        await self.backend.prune(self.thread_id)

    async def look(self):
        mailbox = await in_mailbox(self.backend, self.thread_id)
        now, row, *_ = await self.backend.read_thread(self.thread_id)
        if row is None:
            return None, [], mailbox, 0, False
        thread = await get_thread(GRAPH, thread_id=self.thread_id, checkpointer=mail_tap(self.backend))
        is_due = row.due_at is not None and row.due_at <= now
        return thread.status, thread.state.log, mailbox, len(waiting_numbers(row)), is_due


texts = st.sampled_from("abc")
calls = st.one_of(
    st.tuples(st.just("deliver"), texts.map(str.upper), st.none() | texts),
    st.tuples(
        st.just("say"),
        texts,
        st.sampled_from(["enqueue", "stop", "refuse"]),
        st.sampled_from(["never"] * 3 + ["always"]),
    ),
    st.tuples(st.just("recover"), st.sampled_from([None, None, Failure, Crash])),
    st.tuples(st.sampled_from(["stop", "cancel", "prune"])),
)


async def outcome_of(call, *args):
    try:
        return await result if asyncio.iscoroutine(result := call(*args)) else result
    except (ThreadStateError, Failure, Crash) as error:
        return type(error)


def check(backends, examples):
    async def play(script):
        model, reals = Model(), [Real(backend) for backend in backends]
        for name, *args in [("say", "first", "enqueue", "never"), *script]:
            expected = await outcome_of(getattr(model, name), *args)
            for real in reals:
                assert await outcome_of(getattr(real, name), *args) == expected, f"{name}{args} on {real.backend}"
                assert await real.look() == model.look(), f"after {name}{args} on {real.backend}"

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:

        @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
        @given(st.lists(calls, min_size=10, max_size=25))
        def agrees(script):
            runner.run(play(script))

        try:
            agrees()
        finally:
            for backend in backends:
                runner.run(backend.aclose())


def test_mail_agrees_with_its_model():
    check([InMemoryCheckpointer()], examples=150)


def test_so_it_does_on_the_databases(sqlite_url, postgres_url):
    check([SQLCheckpointer(sqlite_url), SQLCheckpointer(postgres_url)], examples=12)
