"""A JSON number may have more digits than a float holds. A `Decimal` must get them all."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

_MAY_BE_LONG = re.compile(rb"\d[\d.]{15}")
_MOST_LINKS = 20


class _Rounded(float):
    text: str


def read_json(body: bytes) -> Any:
    """Whatever is stored of the result must first pass `with_numbers_for`."""
    data = from_json(body, allow_inf_nan=False)  # it bounds the nesting, which Python's reader does not
    return json.loads(body, parse_float=_number) if _MAY_BE_LONG.search(body) else data


def _number(text: str) -> float:
    number = float(text)
    if "e" in text.lower() or Decimal(text) == Decimal(repr(number)):  # an exponent says that a float wrote it
        return number
    rounded = _Rounded(number)
    rounded.text = text
    return rounded


def with_numbers_for(schema: dict[str, Any] | None, value: Any) -> Any:
    """A long number as text where the JSON Schema takes both, as a `Decimal`'s does, and elsewhere as a float."""
    definitions = (schema or {}).get("$defs", {})

    def choices(schema: object, links: int = 0) -> Iterator[dict[str, Any]]:
        if isinstance(schema, dict) and links < _MOST_LINKS:
            yield schema
            target = definitions.get(schema.get("$ref", "").rpartition("/")[2])
            for each in (target, *schema.get("anyOf", ()), *schema.get("oneOf", ())):
                yield from choices(each, links + 1)

    def fitted(value: Any, schemas: list[object]) -> Any:
        if not isinstance(value, dict | list | _Rounded):
            return value
        found = list({id(each): each for schema in schemas for each in choices(schema)}.values())
        if isinstance(value, dict):
            return {key: fitted(item, [_member(each, key) for each in found]) for key, item in value.items()}
        if isinstance(value, list):
            return [fitted(item, [_item(each, index) for each in found]) for index, item in enumerate(value)]
        types = [each.get("type") for each in found]
        return value.text if "number" in types and "string" in types else float(value)

    return fitted(value, [schema]) if _has_rounded(value) else value


def _member(schema: dict[str, Any], key: str) -> object:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: dict[str, Any], index: int) -> object:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")


def _has_rounded(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Rounded)
