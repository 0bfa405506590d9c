"""How a step's, a send's or an answer's type is found and used."""

import functools
import gc
import json
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import pytest
from pydantic import BaseModel, Field, SecretStr, computed_field

from ilmek.errors import GraphError, SerializationError
from ilmek.state import (
    WrongTypeError,
    codec_for,
    encode_answer,
    encode_by_own_type,
    input_codec,
    result_codec,
    shown_json,
)

DAY = date(2024, 2, 29)


class Order(BaseModel):
    id: int

    def again(self) -> Self: ...
    def __call__(self) -> "Order": ...


class Reply(BaseModel):
    due_on: date = Field(validation_alias="dueOn", serialization_alias="due")

    @computed_field
    def year(self) -> int:
        return self.due_on.year


class Swapped(BaseModel):
    first: int = Field(alias="second")
    second: int = Field(alias="first")


class Opaque:
    pass


def plain(client: "Undefined", n=0) -> Order: ...  # noqa: F821
async def postponed() -> "Order": ...
def awaitable() -> Awaitable["Order"]: ...
def coroutine() -> Coroutine[Any, Any, Order]: ...
def either() -> Order | Awaitable[Order]: ...
def unusable() -> Opaque: ...
def unresolved() -> "Undefined": ...  # noqa: F821


@functools.wraps(postponed)
def wrapper(*args): ...


@pytest.mark.parametrize(
    "fn",
    [
        *(plain, postponed, awaitable, coroutine, either, wrapper, functools.cache(plain)),
        *(functools.partial(functools.partial(plain, 1), n=2), Order, Order(id=1), Order(id=1).again),
        Order.model_validate,
    ],
)
def test_a_result_has_its_functions_return_type(fn):
    assert result_codec(fn, None, "it").decode('{"id": 1}', "it") == Order(id=1)


def test_returns_wins_and_no_annotation_means_plain_json():
    assert result_codec(unusable, date, "it").decode('"2024-02-29"', "it") == DAY
    assert not any(result_codec(fn, None, "it").typed for fn in (lambda: 1, len, functools.partial(print)))


@pytest.mark.parametrize("fn", [unusable, unresolved])
def test_an_unusable_return_type_is_a_graph_error(fn):
    with pytest.raises(GraphError, match=r"the result.*(Opaque|Undefined)"):
        result_codec(fn, None, "the result")


def test_closures_are_told_apart_and_not_kept():
    def make(kind):
        def step() -> "list[kind]":
            return [kind()]

        return step

    assert result_codec(make(date), None, "it").decode('["2024-02-29"]', "it") == [DAY]
    step = make(str)
    assert result_codec(step, None, "it").decode('["2024-02-29"]', "it") == ["2024-02-29"]
    alive = weakref.ref(step)
    del step
    gc.collect()
    assert alive() is None


def test_types_that_compare_equal_get_their_own_codecs():
    assert codec_for(list[date | Decimal], "it") is codec_for(list[date | Decimal], "it")
    assert codec_for(int | str, "it").json_schema("it") != codec_for(str | int, "it").json_schema("it")
    assert [repr(codec_for(kind, "it").json_schema("it")["const"]) for kind in (Literal[1], Literal[True])] == [
        "1",
        "True",
    ]
    assert codec_for(Annotated[list[Annotated[int, []]], {}], "it").encode(["1"], "it") == ("[1]", [1])


def test_a_send_has_its_nodes_first_parameter_type():
    def node(order: "Order", ctx: "Undefined"): ...  # noqa: F821

    assert input_codec(node, "it").decode('{"id": 1}', "it") == Order(id=1)
    assert not input_codec(lambda item: None, "it").typed


def test_a_value_of_the_wrong_type_is_told_from_one_that_would_change():
    with pytest.raises(WrongTypeError, match="it is not valid: at id"):
        codec_for(Order, "it").encode({"id": "x"}, "it")
    with pytest.raises(SerializationError) as caught:
        codec_for(Any, "it").encode(DAY, "it")
    assert not isinstance(caught.value, WrongTypeError)
    with pytest.raises(GraphError, match="no JSON Schema"):
        codec_for(Callable[[], int], "it").json_schema("it")


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Order(id=1), Order),
        (Reply(dueOn=DAY), Reply),
        (Swapped(first=1, second=2), Swapped),
        ([Order(id=1)], list[Order]),
        ({1: (DAY, Decimal("1.10"), b"\xff")}, dict[int, tuple[date, Decimal, bytes]]),
        ({DAY}, set[date]),
    ],
)
def test_json_by_a_values_own_type_reads_back_through_the_declared_one(value, kind):
    assert codec_for(kind, "it").decode(encode_by_own_type(value), "it") == value
    assert codec_for(kind, "it").decode(encode_answer(value, True, "it"), "it") == value
    with pytest.raises(SerializationError):
        encode_answer(value, False, "it")


@pytest.mark.parametrize("value", [Opaque(), [float("nan")], {"key": SecretStr("s")}, {1: 0, "1": 0}, iter([1])])
def test_no_type_brings_back_what_loses_data(value):
    assert encode_by_own_type(value) is None
    with pytest.raises(SerializationError, match="the answer"):
        encode_answer(value, True, "the answer")


def test_a_typed_answer_has_the_shape_of_the_schema():
    assert encode_answer([Reply(dueOn=DAY)], True, "it") == '[{"dueOn":"2024-02-29"}]'


def test_a_payload_needs_only_a_json_form():
    shown = shown_json({1: (Reply(dueOn=DAY), float("nan"))}, "it")
    assert json.loads(shown) == {"1": [{"due_on": "2024-02-29", "year": 2024}, None]}
    with pytest.raises(SerializationError, match="the payload has no JSON form at client"):
        shown_json({"client": Opaque()}, "the payload")
