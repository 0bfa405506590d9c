"""A graph's input: its JSON Schema, reading it from JSON, and where it does not fit."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from ilmek import Graph
from ilmek.web.encoding import encode
from ilmek.web.numbers import with_numbers_for
from ilmek.web.problems import NOT_ACCEPTED, Misfit

# Pydantic's messages for these quote the exception that a validator raised.
_FROM_EXCEPTIONS = ("value_error", "assertion_error")
_MOST_READ = 1_000  # errors; listing the many that one body can hold would take seconds


class _Lenient(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


@lru_cache(maxsize=256)
def input_schema(graph: Graph[Any], fields: tuple[str, ...] | None) -> dict[str, Any]:
    """Given `fields`, it tells nothing of the others, nor of the types that only they use."""
    whole: dict[str, Any] = graph.state_model.model_json_schema(by_alias=False, schema_generator=_Lenient)
    definitions = whole.get("$defs", {})
    if "$ref" in whole:  # a state that contains its own type
        whole = {**definitions[_name(whole["$ref"])], "$defs": definitions}
    if fields is None:
        return whole
    properties = {name: schema for name, schema in whole.get("properties", {}).items() if name in fields}
    used: dict[str, Any] = {}
    wanted = list(_references(properties))
    while wanted:
        if (name := wanted.pop()) in definitions and name not in used:
            used[name] = definitions[name]
            wanted += _references(used[name])
    required = [name for name in whole.get("required", ()) if name in fields]
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return schema | ({"$defs": used} if used else {})


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("$ref"), str):
            yield _name(schema["$ref"])
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _references(part)


def _name(reference: str) -> str:
    return reference.rpartition("/")[2]


def read_input(graph: Graph[Any], given: dict[str, Any] | None) -> dict[str, Any] | None:
    """The library validates Python values, and JSON has no date for a strict field, nor a nested model's aliases."""
    if given is None:
        return None
    fields = with_numbers_for(input_schema(graph, None), given)
    return {name: _as_python(graph.state_model, name, value) for name, value in fields.items()}


def _as_python(state: type[BaseModel], name: str, value: object) -> object:
    """It stays as it is unless JSON reads otherwise, since the state's own validators may expect it raw."""
    if name not in state.model_fields:
        return value
    for given in (value, [value]):  # a list's reducer takes one item too
        with suppress(Exception):  # whatever does not fit, the library refuses
            adapter = _adapter(state, name)
            [read] = adapter.validate_json(encode([given]), by_alias=True, by_name=True)
            with suppress(ValidationError):
                if adapter.validate_python([given]) == [read]:
                    return value
            return read if given is value else read[0]
    return value


@lru_cache(maxsize=4096)
def _adapter(state: type[BaseModel], name: str) -> TypeAdapter[list[Any]]:
    """For a list of the field's type, since the adapter of a model takes no config."""
    items: Any = GenericAlias(list, state.model_fields[name].rebuild_annotation())
    return TypeAdapter(items, config=state.model_config)


def input_misfits(
    state: type[BaseModel], input: object, fields: Collection[str] | None, is_first: bool
) -> list[Misfit]:
    """For an input that the library refused, whose error names only the first place and is not for everyone."""
    try:
        state.model_validate_json(encode(input), by_alias=False, by_name=True)
    except ValidationError as error:
        if error.error_count() > _MOST_READ:
            return []
        return [
            Misfit(
                path=list(each["loc"]),
                message=NOT_ACCEPTED if fields is not None and each["type"] in _FROM_EXCEPTIONS else each["msg"],
            )
            for each in error.errors(include_url=False, include_input=False)
            if each["loc"]
            and (fields is None or each["loc"][0] in fields)
            and (is_first or each["type"] != "missing" or len(each["loc"]) > 1)
        ]
    except Exception:  # a validator's own failure, which has no place
        return []
    return []
