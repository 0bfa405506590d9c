"""What a fold stores and revisits. No public call shows these, so the tests use the state layer itself."""

import dataclasses
import json
import operator
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, create_model

from ilmek.errors import InvalidUpdateError
from ilmek.state import Append, Delta, Merge, Overwrite, Schema


@dataclasses.dataclass
class Box:
    n: int


def schema_of(annotation, default):
    return Schema(create_model("State", x=(annotation, default)))


def fold(schema, values, *writes):
    return schema.fold(values, [schema.read_update({"x": write}, "node", None) for write in writes])


@pytest.mark.parametrize("rule", [None, AfterValidator(list), BeforeValidator(list)])
@pytest.mark.parametrize("reducer", [Append, operator.add, lambda current, new: [*current, *new]])
def test_extending_a_list_stores_only_the_new_items(reducer, rule):
    schema = schema_of(Annotated[list[Box], reducer, rule], [Box(0)])
    _, delta = fold(schema, schema.create(None), [Box(1)], [], [Box(2)])
    assert delta == Delta(extended={"x": '[{"n":1},{"n":2}]'})


@pytest.mark.parametrize("reducer", [Merge, operator.or_, lambda current, new: {**current, **new}])
def test_merging_stores_only_the_written_keys_and_tracks_the_size(reducer):
    schema = schema_of(Annotated[dict[int, str], reducer], {0: "kept", 1: "old"})
    values = schema.create(None)
    for n in range(50):
        values, delta = fold(schema, values, {1: "passing"}, {1: f"new {n}"})
        assert delta == Delta(merged={"x": f'{{"1":"new {n}"}}'})
    assert values.size == schema.restore({"x": json.loads(values.documents()["x"])})[0].size


def test_an_unchanged_value_is_not_stored_again():
    schema = schema_of(list[int], [1])
    assert fold(schema, schema.create(None), [1])[1] == Delta()


@pytest.mark.parametrize("reducer", [Append, lambda current, new: current + new])
def test_appending_does_not_validate_the_old_items_again(reducer):
    seen = set()
    schema = schema_of(Annotated[list[Annotated[int, AfterValidator(lambda n: seen.add(n) or n)]], reducer], [])
    values = schema.create({"x": list(range(100))})
    seen.clear()
    grown, _ = fold(schema, values, [100])
    assert (seen, len(grown.view().x), len(values.view().x)) == ({100}, 101, 100)
    assert grown.view() is grown.view()


def test_kept_writes_fold_as_the_originals_do():
    def add_text(current, incoming: str):
        return current + len(incoming)

    class State(BaseModel):
        boxes: Annotated[list[Box], Append] = [Box(0)]
        table: Annotated[dict[int, int], Merge] = {1: 1}
        length: Annotated[int, add_text] = 0

    schema = Schema(State)
    writes = schema.read_update({"boxes": Box(1), "table": Overwrite({2: 2}), "length": "abc"}, "node", None)
    kept = schema.load_writes(writes.dump(), "node")
    assert kept.shown() == {"boxes": [Box(1)], "table": {2: 2}, "length": "abc"}
    assert schema.fold(schema.create(None), [kept])[0].view() == State(boxes=[Box(0), Box(1)], table={2: 2}, length=3)


@pytest.mark.parametrize(
    "annotation", [Annotated[list[int], Append], list[str], Annotated[dict[str, str], Merge], Annotated[str, max]]
)
def test_kept_writes_that_no_longer_fit_are_refused(annotation):
    text = schema_of(Annotated[list[str], Append], []).read_update({"x": "a"}, "node", None).dump()
    with pytest.raises(InvalidUpdateError, match='node "node" to channel "x"'):
        schema_of(annotation, ...).load_writes(text, "node")
