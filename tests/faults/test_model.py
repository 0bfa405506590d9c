"""Random calls, failures, crashes, forks, stops, cancellations and prunes, on the model and on all three backends."""

import asyncio
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ilmek import (
    START,
    InMemoryCheckpointer,
    ResumeError,
    Retry,
    StorageError,
    ThreadStateError,
    get_thread,
    graph,
    history,
    recover,
    resume_keyed,
    run,
)
from ilmek.runtime.node.context import attempt_of
from ilmek_sql import SQLCheckpointer
from tests.faults.model import GIVE_UP, PAUSE, PROGRAM, RACE, SAGA, SLEEP, STEPS, Crash, Failure, Model
from tests.faults.tap import Tap
from tests.support.clock import lapse
from tests.support.graphs import Log


async def give_up(ctx):
    async def hang() -> None:
        await ctx.deps.effect(GIVE_UP)
        timer.reschedule(0)
        await asyncio.Event().wait()

    try:
        # The step ends the wait itself, however slowly it began. On replay it does not run.
        async with asyncio.timeout(0 if GIVE_UP + "#0" in attempt_of(ctx).keys.entries else None) as timer:
            await ctx.step(GIVE_UP, hang)
    except TimeoutError:
        return GIVE_UP


async def bill_in_vain(ctx):
    try:
        async with ctx.saga() as saga:
            await ctx.step("hold", ctx.deps.effect, "hold")
            saga.undo("release", ctx.deps.effect, "release")
            await ctx.step("bill", ctx.deps.effect, "bill", retry=Retry(2, delay=0))
    except PermissionError:
        return "release"


def node_for(actions):
    async def node(state, ctx):
        lines = []
        for action in actions:
            if action == PAUSE:
                lines.append(await ctx.interrupt(assignees=ctx.deps.assignees))
            elif action == SLEEP:
                await ctx.sleep("nap", 0)
                lines.append("slept")
            elif action == RACE:
                asked = ctx.interrupt(assignees=ctx.deps.assignees)
                lines.append((await ctx.first({"answer": asked, "late": ctx.sleep("late", 86_400)}))[1])
            elif action in (GIVE_UP, SAGA):
                lines.append(await (give_up if action == GIVE_UP else bill_in_vain)(ctx))
            else:
                lines.append(await ctx.step(action, ctx.deps.effect, action))
        return {"log": lines}

    return node


def build():
    builder, sources = graph("modelled", Log), [START]
    for stage in PROGRAM:
        for name, actions in stage.items():
            builder.node(name, node_for(actions))
            for source in sources:
                builder.edge(source, name)
        sources = list(stage)
    return builder.compile()


GRAPH = build()


class Real:
    """The model's calls, made on a backend."""

    new_tap, assignees, graph = Tap, None, GRAPH

    def __init__(self, backend):
        self.backend = backend
        self.tap = self.new_tap(backend)
        self.thread_id = str(uuid.uuid4())
        self.effects = []
        self.trouble = None

    async def effect(self, name: str) -> str:
        self.effects.append(name)
        if name == "bill":
            raise PermissionError
        if self.trouble == (name, Failure):
            raise Failure
        self.tap.dead = self.trouble == (name, Crash)
        return f"{name} {len(self.effects)}"

    async def run(self, at, trouble, text, discard, submit):
        return await self._call(at, trouble, submit, run, {"log": [text]}, discard=discard)

    async def answer(self, at, trouble, text, nodes, submit):
        return await self._call(at, trouble, submit, resume_keyed, {f"{node}:interrupt#0": text for node in nodes})

    async def recover(self, at, trouble):
        return await self._call(at, trouble, False, recover)

    async def cancel(self):
        await self.backend.cancel(self.thread_id)

    async def stop(self):
        await self.backend.stop(self.thread_id)
        return await self.recover(None, None)

    async def prune(self, keep):
        return await self.backend.prune(self.thread_id, keep)

    async def _call(self, at, trouble, submit, function, *args, **options):
        self.trouble = trouble
        if at is not None:
            options["checkpoint_id"] = (await self._history())[at].checkpoint_id
        call = function(self.graph, *args, thread_id=self.thread_id, checkpointer=self.tap, deps=self, **options)
        try:
            return (await (call.submit() if submit else call)).status
        except StorageError:
            assert self.tap.dead
            self.tap = self.new_tap(self.backend)
            await lapse(self.backend, self.thread_id)
            raise Crash from None

    async def _history(self):
        return (await history(GRAPH, thread_id=self.thread_id, checkpointer=self.backend, limit=1000))[::-1]

    async def look(self):
        # A new tap has no cached state, so this reads what is stored.
        thread = await get_thread(GRAPH, thread_id=self.thread_id, checkpointer=Tap(self.backend))
        inbox = await self.backend.pending(thread_id=self.thread_id)
        assert sorted(inbox, key=lambda pause: pause.node) == (thread.pending if thread else [])
        snapshots = await self._history()
        places = {snapshot.checkpoint_id: index for index, snapshot in enumerate(snapshots)}
        return {
            "thread": thread and (thread.status, shown(thread)),
            "history": [(shown(snapshot), places.get(snapshot.parent_id)) for snapshot in snapshots],
            "effects": self.effects,
            "failed step": thread and thread.failure and thread.failure.step,
        }


def shown(found):
    return found.state.log, found.next, [pause.node for pause in found.pending]


def look(model):
    places = {point: index for index, point in enumerate(model.history)}
    return {
        "thread": model.status and (model.status, model.now.shown()),
        "history": [(point.shown(), places.get(point.parent)) for point in model.history],
        "effects": model.effects,
        "failed step": model.failed_step if model.status == "error" else None,
    }


EXPECTED = (ThreadStateError, ResumeError, Failure, Crash)


async def do_everywhere(model, reals, name, *args):
    try:
        expected = getattr(model, name)(*args)
    except EXPECTED as error:
        expected = type(error)
    for real in reals:
        try:
            outcome = await getattr(real, name)(*args)
        except EXPECTED as error:
            outcome = type(error)
        assert outcome == expected, f"{name}{args} on {real.backend}"
        assert await real.look() == look(model), f"after {name}{args} on {real.backend}"


def way_forward(model, trouble=None):
    """The call that a client makes who wants the thread to go on."""
    if model.status in (None, "done", "cancelled"):
        return "run", None, trouble, "again", "never", False
    if pauses := model.now.work.pauses:
        return "answer", None, trouble, "go on", pauses[:1], False
    return "recover", None, trouble


def rarely(strategy, otherwise=None):
    return st.integers(0, 2).flatmap(lambda die: strategy if die == 2 else st.just(otherwise))


troubles = st.none() | st.tuples(st.sampled_from(STEPS), st.sampled_from([Failure, Crash]))
forks = st.none() | st.integers(-8, -1)
texts = st.sampled_from(["a", "b", "c"])
submits = rarely(st.just(True), False)
answered = st.sampled_from([["left"], ["right"], ["left", "right"], ["bill"]])
calls = st.one_of(
    st.tuples(st.just("forward"), troubles),
    st.tuples(st.just("run"), forks, troubles, texts, st.sampled_from(["never", "failed", "always"]), submits),
    st.tuples(st.just("answer"), forks, troubles, texts, answered, submits),
    st.tuples(st.just("recover"), forks, troubles),
    st.tuples(st.sampled_from(["cancel", "stop"])) | st.tuples(st.just("prune"), st.integers(1, 5)),
)
# Between two random calls the thread may move on, or few would get past its first pause.
scripts = st.lists(st.tuples(calls, st.booleans()), min_size=6, max_size=14)


async def play(script, backends, real):
    model, reals = Model(), [real(backend) for backend in backends]
    for (name, *args), moves_on in script:
        if name == "forward":
            name, *args = way_forward(model, *args)
        elif name in ("run", "answer", "recover") and args[0] is not None:
            args[0] = args[0] % len(model.history) if model.history else None
        await do_everywhere(model, reals, name, *args)
        if moves_on:
            await do_everywhere(model, reals, *way_forward(model))
    for _ in range(6):  # to start or recover, three answers, the timer
        if model.status == "done":
            return
        await do_everywhere(model, reals, *way_forward(model))
    pytest.fail(f"the thread is stuck as {model.status}")


def check(backends, examples, real=Real):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:

        @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
        @given(scripts)
        def agrees(script):
            runner.run(play(script, backends, real))

        try:
            agrees()
        finally:
            for backend in backends:
                runner.run(backend.aclose())


def test_the_runtime_agrees_with_the_model_and_no_thread_gets_stuck():
    check([InMemoryCheckpointer()], examples=80)


def test_the_three_backends_agree_with_the_model_and_so_with_each_other(sqlite_url, postgres_url):
    check([InMemoryCheckpointer(), SQLCheckpointer(sqlite_url), SQLCheckpointer(postgres_url)], examples=10)
