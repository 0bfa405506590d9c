"""Small graphs that write given updates, and reads that bypass the runtime's cache."""

import uuid

from ilmek import END, START, get_thread, graph, run


def returning(update):
    async def node(state):
        return update(state) if callable(update) else update

    return node


def chain(model, *updates):
    """One node per update, `n0`, `n1`..., each in a superstep of its own. A function is called with the state."""
    builder, source = graph("state", model), START
    for index, update in enumerate(updates or [None]):
        builder = builder.node(f"n{index}", returning(update)).edge(source, f"n{index}")
        source = f"n{index}"
    return builder.edge(source, END).compile()


def side_by_side(model, *updates):
    """One node per update, all in one superstep."""
    builder = graph("state", model)
    for index, update in enumerate(updates):
        builder = builder.node(f"n{index}", returning(update)).edge(START, f"n{index}")
    return builder.compile()


class Thread:
    """One thread on one checkpointer."""

    def __init__(self, checkpointer):
        self.options = {"thread_id": uuid.uuid4().hex, "checkpointer": checkpointer}

    async def run(self, compiled, input=None):
        return (await run(compiled, input, discard="failed", **self.options)).state

    async def read(self, model):
        """The stored thread, through a graph that has never seen it."""
        return await get_thread(chain(model, None, None, None), **self.options)

    async def state(self, model):
        return (await self.read(model)).state

    async def after(self, model, *updates, input=None, layout=chain):
        """The stored state after the updates, having checked that the run gave the same."""
        result = await self.run(layout(model, *updates), input)
        stored = await self.state(model)
        assert stored == result
        return stored
