"""Checking an answer before it is stored, when the node is not at hand: who gives it, and whether it fits."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic_core import SchemaError, SchemaValidator, core_schema, from_json, to_json

from ilmek.errors import InvalidAnswerError, ResumeError
from ilmek.state import encode_answer
from ilmek.storage.journal.entries import Details
from ilmek.storage.journal.waits import Wait
from ilmek.storage.people.actors import Actor, names_of

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_LONGEST_FOR_BACKTRACKING = 200  # characters
_MOST_MISFITS = 20


def checked_answer(pause: Wait, answer: object, by: Actor | None) -> str:
    if why := _why_forbidden(pause, by):
        raise ResumeError(f'the answer to "{pause.id}" is forbidden: {why}. No answer was stored', reason="forbidden")
    text = encode_answer(answer, pause.answer_schema is not None, f'the answer to "{pause.id}"')
    if pause.answer_schema is not None and (misfit := misfit_of(pause.answer_schema, text)):
        error = InvalidAnswerError(
            f'the answer to "{pause.id}" does not fit its answer_schema {misfit}. The pause is still open'
        )
        error.misfits = _misfits(pause.answer_schema, text)
        raise error
    return text


def answer_details(pause: Wait, by: Actor | None, request_id: str | None) -> Details:
    details = Details() if by is None else Details(by=by.id)
    if request_id and pause.answer_schema is not None:  # the id is freed if a replay finds that the answer does not fit
        details["request"] = request_id
    return details


def _why_forbidden(pause: Wait, by: Actor | None) -> str | None:
    if not (pause.assignees or pause.exclude or pause.signed):
        return None
    if by is None:
        return "this pause must know who answers; pass by="
    names = names_of(by)
    if not names.isdisjoint(pause.exclude):
        return f'this pause excludes "{by.id}", so someone else must answer'
    if pause.assignees and names.isdisjoint(pause.assignees):
        hint = "" if by.groups else "; for a member of a group, pass by=Actor(id, groups=[...])"
        return f'neither "{by.id}" nor a group of theirs is among its assignees, which must match exactly{hint}'
    return None


def misfit_of(schema: dict[str, Any], text: str) -> str | None:
    """Where and why JSON does not fit a schema."""
    from jsonschema.exceptions import best_match

    # Most answers fit. Only one that does not is worth ranking the reasons for.
    validator, instance = _validator(to_json(schema)), from_json(text)
    misfit = None if validator.is_valid(instance) else best_match(validator.iter_errors(instance))
    return None if misfit is None else f"at {misfit.json_path}: {_shortened(misfit.message)}"


def _misfits(schema: dict[str, Any], text: str) -> tuple[tuple[tuple[str | int, ...], str], ...]:
    from jsonschema.exceptions import best_match

    found = islice(_validator(to_json(schema)).iter_errors(from_json(text)), _MOST_MISFITS)
    return tuple((tuple(best.absolute_path), _shortened(best.message)) for best in (best_match([one]) for one in found))


def _shortened(reason: str) -> str:
    return reason if len(reason) <= 300 else f"{reason[:100]} … {reason[-200:]}"


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> "Validator":
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # In binary floating point 19.99 is no multiple of 0.01, so that rule is left to the type. The empty registry
    # keeps a `$ref` in stored data from being fetched.
    keywords = {
        "multipleOf": lambda *_: (),
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    kind = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    validator: Validator = kind(json.loads(schema), registry=Registry())
    return validator


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> Callable[[str], bool | None]:
    """Whether a text matches as Pydantic reads the pattern, in linear time. `None` leaves it to the type, on replay."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:  # it looks ahead or back, which only Python's engine can, and that may backtrack for long
        try:
            search = re.compile(pattern).search
        except re.error:
            return lambda text: None
        return lambda text: bool(search(text)) if len(text) <= _LONGEST_FOR_BACKTRACKING else None


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(instance, str) and _matcher(pattern)(instance) is False:
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], instance: object, schema: object) -> Iterator[Any]:
    for name, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, wanted in patterns.items():
            if _matcher(pattern)(name):
                yield from validator.descend(value, wanted, path=name, schema_path=pattern)


def _additional_properties(validator: Any, wanted: object, instance: object, schema: dict[str, Any]) -> Iterator[Any]:
    from jsonschema import Draft202012Validator

    if isinstance(instance, dict) and (matchers := [*map(_matcher, schema.get("patternProperties", ()))]):
        instance = {name: value for name, value in instance.items() if all(m(name) is False for m in matchers)}
        schema = {"properties": schema.get("properties", {})}
    yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, wanted, instance, schema)
