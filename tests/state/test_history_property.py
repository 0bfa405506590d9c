"""Any history, read back through deltas and snapshots, equals the same updates folded by plain Python."""

import dataclasses
import operator
import random
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel

from ilmek import Append, Merge, Overwrite, history
from tests.state.threads import chain, side_by_side


@dataclasses.dataclass
class Line:
    id: int
    price: Decimal


def upsert(current, incoming):
    return list({line.id: line for line in [*current, *incoming]}.values())


def merge_and_drop(current, incoming):
    return {key: value for key, value in {**current, **incoming}.items() if value is not None}


def last_three(items):
    return items[-3:]


class State(BaseModel):
    plain: Any = None
    log: Annotated[list[Any], Append] = []
    days: Annotated[dict[int, date], Merge] = {}
    added: Annotated[list[Any], operator.add] = []
    lines: Annotated[list[Line], upsert] = []
    table: Annotated[dict[str, Any], merge_and_drop] = {}
    recent: Annotated[list[Any], Append, AfterValidator(last_three)] = []


def any_json(rng, depth=2):
    if depth and rng.random() < 0.4:
        items = [any_json(rng, depth - 1) for _ in range(rng.randrange(3))]
        return items if rng.random() < 0.5 else {rng.choice("abc"): item for item in items}
    return rng.choice([None, 0, 1, 1.0, True, False, 10**25, 0.1, "", "],", "\x00ş😀", "x" * 900])


def some(make):
    return lambda rng: [make(rng) for _ in range(rng.randrange(3))]


CHANNELS = {
    "plain": (any_json, lambda _, incoming: incoming),
    "log": (some(any_json), operator.add),
    "days": (lambda rng: {rng.randrange(5): date(2024, 1, rng.randint(1, 9)) for _ in range(2)}, operator.or_),
    "added": (some(any_json), operator.add),
    "lines": (some(lambda rng: Line(rng.randrange(6), Decimal(rng.choice(["1", "1.0", "2"])))), upsert),
    "table": (lambda rng: {rng.choice("abcd"): any_json(rng) for _ in range(2)}, merge_and_drop),
    "recent": (some(any_json), operator.add),
}


def random_update(rng, expected):
    update = {}
    for name in rng.sample(list(CHANNELS), rng.randrange(5)):
        make, fold = CHANNELS[name]
        value, overwrites = make(rng), rng.random() < 0.1
        update[name] = Overwrite(value) if overwrites else value
        expected[name] = value if overwrites else fold(expected[name], value)
    expected["recent"] = last_three(expected["recent"])
    return update


def distinct(states):
    return [state for state, previous in zip(states, [None, *states], strict=False) if state != previous]


@pytest.mark.parametrize("seed", range(3))
async def test_every_checkpoint_reads_back_as_it_was_folded(thread, seed):
    rng = random.Random(seed)
    expected = dict(State())
    states = []  # As text, which tells types and order apart.
    for _ in range(25):
        input = random_update(rng, expected)
        states.append(repr(expected))
        updates = [random_update(rng, expected) for _ in range(rng.randint(1, 3))]
        states.append(repr(expected))
        assert repr(dict(await thread.run(side_by_side(State, *updates), input))) == states[-1]
    assert repr(dict(await thread.state(State))) == states[-1]
    snapshots = await history(chain(State), limit=1000, **thread.options)
    assert distinct([repr(dict(snapshot.state)) for snapshot in reversed(snapshots)]) == distinct(states)
