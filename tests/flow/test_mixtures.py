"""Random nestings of sends, calls, retries, failures and pauses all end as a plain walk of the program would."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import pytest

from ilmek import START, Retry, Send, get_thread, graph, recover, resume_keyed, run
from tests.support.graphs import Log


class Program:
    """A random graph, built together with the log that it must end with."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = map(str, itertools.count())
        self.calls, self.expected_calls = Counter(), Counter()
        self.graph, self.log = self.new_graph(depth=2)

    def new_graph(self, depth):
        """One or two supersteps, each of which sends one or two bodies to its node."""
        builder, last, log = graph("g", Log), START, []
        for node in "xy"[: self.random.randint(1, 2)]:
            bodies, logs = zip(*[self.new_body(depth) for _ in range(self.random.randint(1, 2))], strict=True)
            log += itertools.chain(*logs)

            async def work(index: int, ctx, bodies=bodies):
                return {"log": await bodies[index](ctx)}

            sends = [Send(node, index) for index in range(len(bodies))]
            builder.node(node, work, retry=Retry(attempts=self.random.randint(1, 2), delay=0))
            builder.router(last, lambda state, sends=sends: sends)
            last = node
        return builder.compile(), log

    def new_body(self, depth):
        actions, logs = zip(*[self.new_action(depth) for _ in range(self.random.randint(1, 2))], strict=True)
        together = self.random.random() < 0.5

        async def body(ctx):
            if together:
                return [*itertools.chain(*await asyncio.gather(*(action(ctx) for action in actions)))]
            return [word for action in actions for word in await action(ctx)]

        return body, [*itertools.chain(*logs)]

    def new_action(self, depth):
        name = next(self.names)
        kind = self.random.choice(["step", "flaky", "pause", *["call", "call"] * bool(depth)])
        if kind == "pause":
            return lambda ctx: ctx.interrupt(name, key=name), [name]
        if kind == "call":
            child, log = self.new_graph(depth - 1)

            async def call(ctx):
                return (await ctx.call(name, child)).log

            return call, log
        self.expected_calls[name] = 1 if kind == "step" else self.random.randint(2, 3)
        return lambda ctx: ctx.step(name, self.effect, name), [name]

    async def effect(self, name) -> list[str]:
        self.calls[name] += 1
        if self.calls[name] < self.expected_calls[name]:
            raise ConnectionError(name)
        return [name]


@pytest.mark.parametrize("seed", range(8))
async def test_every_step_succeeds_once_and_every_question_is_asked_once(on, checkpointer, seed):
    program, tokens = Program(seed), {}
    g = program.graph
    call = run(g, max_concurrency=program.random.choice([None, 1]), **on)
    for _ in range(500):
        with contextlib.suppress(ConnectionError):
            await call
        thread = await get_thread(g, **on)
        assert {each.token for each in await checkpointer.pending()} == {each.token for each in thread.pending}
        if thread.status == "done":
            break
        for pause in thread.pending:
            assert tokens.setdefault(pause.payload, pause.token) == pause.token
        if thread.pending and (thread.status == "interrupted" or program.random.random() < 0.5):
            pause = program.random.choice(thread.pending)
            call = resume_keyed(g, {pause.token: [pause.payload]}, **on)
        else:
            call = recover(g, **on)
    assert (thread.status, thread.state.log, program.calls) == ("done", program.log, program.expected_calls)
