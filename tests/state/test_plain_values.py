"""A plain value skips the round trip. No public call shows that, so these compare the two ways in the state layer."""

import enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, ConfigDict, Field, PlainSerializer, StrictInt, create_model

from ilmek.state import Refusal, Schema
from ilmek.state.codec import shape as shapes
from ilmek.state.codec.compare import same
from ilmek.state.codec.plain import plain_json


class Level(enum.IntEnum):
    LOW = 1


TYPES = [
    *(Any, int, str, bool, float, bytes, None, StrictInt, int | None, int | str, Level, Literal["a"], list, dict),
    *(list[int], list[str | None], list[list[int]], list[Any], list[float], list[int] | None, set[int], tuple[int]),
    *(dict[str, int], dict[int, int], dict[str, Any], dict[Any, str], dict[str, list[str]], tuple[int, ...] | None),
    Annotated[int, Field(gt=1)],
    Annotated[list[int], Field(max_length=1)],
    list[Annotated[str, Field(max_length=0)]],
    dict[Annotated[str, Field(min_length=2)], int],
    Annotated[str, AfterValidator(str.upper)],
    Annotated[int, PlainSerializer(str)],
]
LEAVES = [0, 1, -7, 2**63, 10**4400, True, None, 1.5, Level.LOW, "", " a ", "1", 'ğ"\0\n', "\ud800", "\ufffd", "$ilmek"]
LEAVES += [-0.0, float("nan"), float("inf"), 1e16, 1e22, 5e-324, 0.1 + 0.2, 1.7976931348623157e308]
VALUES = [
    *LEAVES,
    *([leaf] for leaf in LEAVES),
    *({"a": leaf} for leaf in LEAVES),
    *({leaf: 1} for leaf in LEAVES),
    *([], {}, [1, 2], [[1], [2, "a"]], {"b": [{"a": None}], "a": {}}, {"$ilmek": ["tuple", 0], "$": [1]}, (1,)),
]


def outcome(shape, value):
    try:
        return shape.encode(value)
    except Refusal as refusal:
        return type(refusal), str(refusal)


@pytest.mark.parametrize("config", [{}, {"strict": True}, {"str_strip_whitespace": True}])
@pytest.mark.parametrize("annotation", TYPES, ids=str)
def test_skipping_the_round_trip_changes_nothing(annotation, config, monkeypatch):
    model = create_model("State", x=(annotation, ...), __config__=ConfigDict(**config))
    shape = Schema(model)._channels["x"].whole
    skipping = [(value, outcome(shape, value)) for value in VALUES if plain_json(value, shape.unchecked) is not None]
    monkeypatch.setattr(shapes, "plain_json", lambda *_: None)
    for value, found in skipping:
        assert same(found, outcome(shape, value)), value
    if annotation in (Any, int, list[int], dict[str, Any]) and "str_strip_whitespace" not in config:
        assert skipping


def test_a_plain_value_shares_nothing_with_what_it_reads_as():
    shared = [1]
    _, read = Schema(create_model("State", x=(Any, None)))._channels["x"].whole.encode({"a": shared, "b": shared})
    read["a"].append(2)
    assert (shared, read["b"]) == ([1], [1])
