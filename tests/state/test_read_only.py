import copy
import dataclasses
import functools
import json
from collections import defaultdict, deque
from typing import Annotated, Any, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, RootModel, model_validator

from ilmek import START, Append, Merge, StateMutationError, graph, resume, run
from tests.state.threads import chain


class Cart(BaseModel):
    model_config = ConfigDict(extra="allow")
    items: list[str] = ["tea"]
    size: int = 0

    @model_validator(mode="after")
    def count(self):
        self.size = len(self.items)
        return self

    @functools.cached_property
    def label(self):
        return "+".join(self.items)


class Pair(NamedTuple):
    left: list[int]


class State(BaseModel):
    n: int = 0
    log: Annotated[list[str], Append] = ["b", "a"]
    table: Annotated[dict[str, Any], Merge] = {"deep": {"list": [1]}}
    tags: set[str] = {"x"}
    cart: Cart = Cart(notes=["n"])
    pair: tuple[Pair, ...] = (Pair([1]),)
    rooted: RootModel[list[int]] = RootModel[list[int]]([1])


MUTATIONS = [
    "s.n = 1",
    "s.n = s.n",
    "s.log += ['c']",
    "s.log.append('c')",
    "s.log.extend(['c'])",
    "s.log.insert(0, 'c')",
    "s.log.sort()",
    "s.log.reverse()",
    "s.log.pop()",
    "s.log.remove('a')",
    "s.log.clear()",
    "s.log[0] = 'c'",
    "del s.log[:]",
    "s.table['k'] = 1",
    "s.table.update(k=1)",
    "s.table.setdefault('k', 1)",
    "s.table.pop('deep')",
    "s.table.popitem()",
    "t = s.table; t |= {'k': 1}",
    "del s.table['deep']",
    "s.table['deep']['list'].append(2)",
    "s.tags.add('y')",
    "s.tags.discard('x')",
    "t = s.tags; t -= {'x'}",
    "s.cart.size = 9",
    "s.cart.items.append('jam')",
    "s.cart.notes.append('m')",
    "s.cart.other = 1",
    "s.pair[0].left.append(2)",
    "s.rooted.root.append(2)",
]


async def test_nothing_in_the_state_can_be_changed_and_a_deep_copy_can(thread):
    seen = []
    result = await thread.run(chain(State, seen.append))
    for state in (*seen, result, await thread.state(State)):
        for mutation in MUTATIONS:
            with pytest.raises(StateMutationError, match="read-only"):
                exec(mutation, {"s": state})
            exec(mutation, {"s": copy.deepcopy(state)})
            exec(mutation, {"s": state.model_copy(deep=True)})
        assert state == State()


async def test_a_node_that_mutates_fails_and_changes_nothing(thread):
    with pytest.raises(StateMutationError):
        await thread.run(chain(State, lambda state: state.log.append("c")))
    assert await thread.state(State) == State()


async def test_frozen_values_behave_as_ordinary_ones(thread):
    class Order(BaseModel):
        model_config = ConfigDict(strict=True)
        cart: Cart
        log: list[str]

    state = await thread.after(State)
    assert repr(state) == repr(State())
    assert state.model_dump_json() == State().model_dump_json()
    assert json.dumps(state.table) == '{"deep": {"list": [1]}}'
    assert state.cart.label == "tea"
    assert Order(cart=state.cart, log=state.log).cart == state.cart
    assert state.model_copy(update={"n": 1}).n == 1
    made = [state.log + state.log, state.log[:], state.table | {}, state.tags | set(), copy.copy(state.tags)]
    assert [type(each) for each in made] == [list, list, dict, set, set]


@dataclasses.dataclass
class Box:
    items: list[int]


@dataclasses.dataclass(slots=True)
class Slim:
    items: list[int]


class Checked(BaseModel):
    model_config = ConfigDict(validate_assignment=True)
    n: int = 0


class Shelf(BaseModel):
    box: Box


class Loose(BaseModel):
    model_config = ConfigDict(validate_assignment=True)
    n: int = 0
    boxes: Annotated[list[Box | None], Append] = [Box([1])]
    named: Annotated[dict[str, Box | None], Merge] = {"a": Box([1]), "b": Box([1])}
    slim: tuple[Slim] = (Slim([1]),)
    shelf: Shelf = Shelf(box=Box([1]))
    checked: Checked = Checked()
    queue: deque[int] = deque([1])
    groups: defaultdict[str, list[int]] = defaultdict(list)


async def test_what_cannot_be_frozen_is_copied_for_each_reader(thread):
    def scribble(state):
        for box in (*state.boxes, *state.named.values(), state.slim[0], state.shelf.box):
            if box is not None:
                assert len(box.items) == 1
                box.items.append(0)
        assert (state.n, state.checked.n, len(state.queue), state.groups) == (0, 0, 1, {})
        state.n = state.checked.n = 1
        state.queue.append(0)
        state.groups["new"].append(0)
        with pytest.raises(StateMutationError):
            state.boxes.append(None)

    grow = {"boxes": [None, Box([2])], "named": {"a": None, "c": Box([3])}}
    state = await thread.after(Loose, scribble, grow, scribble, scribble)
    assert state == Loose(boxes=[Box([1]), None, Box([2])], named={"a": None, "b": Box([1]), "c": Box([3])})


async def test_the_callers_objects_are_neither_frozen_nor_kept(thread):
    cart, table, box = Cart(), {"k": [1]}, Box([1])

    class Both(State):
        box: Box | None = None

    state = await thread.run(chain(Both, {"table": table, "box": box}), {"cart": cart})
    cart.items.append("jam")
    cart.size = 7
    table["k"].append(2)
    box.items.append(2)
    assert (state.cart, state.table["k"], state.box) == (Cart(), [1], Box([1]))


async def test_step_results_and_answers_are_ordinary(thread):
    async def node(state, ctx):
        cart = await ctx.step("copy", lambda: state.cart, returns=Cart)
        answer = await ctx.interrupt(answer_type=list[str])
        answer.append("jam")
        cart.items += answer
        cart.size = len(cart.items)
        return {"cart": cart}

    compiled = graph("state", State).node("n0", node).edge(START, "n0").compile()
    await run(compiled, **thread.options)
    await resume(compiled, ["egg"], **thread.options)
    assert (await thread.state(State)).cart.items == ["tea", "egg", "jam"]
