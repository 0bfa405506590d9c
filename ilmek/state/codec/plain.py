"""Values that JSON is sure to give back as they are, and that therefore need no round trip to prove it."""

import math
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from ilmek.state.codec.limits import MAX_BYTES
from ilmek.state.codec.remarks.form import has_remarks
from ilmek.state.pydantic_internals.blueprints import Unchecked

REPLACEMENT = "\ufffd".encode()  # What Pydantic writes for a lone surrogate in a key.
# Far within the limits on a value, so that the full check alone decides what is past them.
_MOST_PARTS, _MOST_CHARACTERS, _DEEPEST, _LARGEST_INT = 10_000, MAX_BYTES // 16, 20, 2**63


def plain_json(value: Any, unchecked: Unchecked) -> bytes | None:
    """The JSON of a value that is made only of these exact classes; `None` if it needs the round trip."""
    cls = type(value)
    if cls not in unchecked.outer:
        return None
    if cls is int:
        return b"%d" % value if -_LARGEST_INT < value < _LARGEST_INT else None
    if not (len(value) <= _MOST_CHARACTERS if cls is str else _is_small_and_plain(value, unchecked)):
        return None
    try:
        text = to_json(value)
    except PydanticSerializationError:  # a lone surrogate
        return None
    return None if has_remarks(text) or (not text.isascii() and REPLACEMENT in text) else text


def _is_small_and_plain(value: Any, unchecked: Unchecked) -> bool:
    level, (classes, inner), parts, characters = [value], unchecked, 0, 0
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for part in level:
            cls = type(part)
            if cls not in classes or (cls is int and not -_LARGEST_INT < part < _LARGEST_INT):
                return False
            if cls is str:
                characters += len(part)
            elif cls is float:
                if not math.isfinite(part):
                    return False
            elif cls is list or cls is dict:
                if (parts := parts + len(part)) > _MOST_PARTS:
                    return False
                below += part if cls is list else part.values()
                for key in part if cls is dict else ():
                    if type(key) is not str:
                        return False
                    characters += len(key)
        if not below:
            return characters <= _MOST_CHARACTERS
        level, classes = below, inner
    return False
