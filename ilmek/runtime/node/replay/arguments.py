"""A digest of a step's function and arguments, by which a replay knows the same call under another key.

It is the same in any process, and its cost is bounded: of a long collection or text, only the length and the two ends
count. An argument that is not data, such as a client, counts by its class alone.
"""

import dataclasses
import datetime
import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel

from ilmek.runtime.node.replay.code import code_digest

_WHOLE_ITEMS, _END_ITEMS = 64, 4
_WHOLE_TEXT = 4096
_MOST_PARTS = 1000
_DEEPEST = 12
_EMPTY = blake2b(digest_size=7)  # copying it is quicker than making one
_AS_TEXT = (Decimal, UUID, PurePath, datetime.date, datetime.time, datetime.timedelta)


class Digests(NamedTuple):
    """The two parts of `Details.call`, which is stored with a dot between them."""

    call: str  # from `digest_call`
    code: str  # `Asker.digest`

    @classmethod
    def load(cls, text: str) -> "Digests":
        call, _, code = text.partition(".")
        return cls(call, code)


def name_of(fn: Callable[..., Any]) -> str:
    """Without its module, so that moving a function is not renaming it. A lambda has `~` and a digest of its code."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__qualname__", None) or type(fn).__qualname__).rpartition("<locals>.")[2]
    if name != "<lambda>":
        return name
    return "~" + (code_digest(fn.__code__).portable if hasattr(fn, "__code__") else name)


def digest_call(fn: Callable[..., Any], args: Sequence[object], name: str | None = None) -> str:
    """It begins with `~` for a lambda, which has no name to be known by. `name` is `name_of(fn)`, if at hand."""
    name = name or name_of(fn)
    while isinstance(fn, functools.partial):
        args = (*fn.args, *args, *sorted(fn.keywords.items(), key=lambda item: item[0]))
        fn = fn.func
    is_lambda = name[:1] == "~"
    parts = [name[1:] if is_lambda else name]
    try:
        for argument in args:
            _describe(argument, parts, 0)
    except Exception:  # as when another thread changes a dict meanwhile; a digest must never fail its step
        del parts[1:]
    (digest := _EMPTY.copy()).update("\0".join(parts).encode("utf-8", "replace"))
    return "~" + digest.hexdigest() if is_lambda else digest.hexdigest()


def _describe(value: Any, parts: list[str], depth: int) -> None:
    kind = type(value)
    if kind is str:
        parts.append(repr(value) if len(value) <= _WHOLE_TEXT else _ends(value))
    elif kind is int:
        parts.append(hex(value))
    elif value is None or kind is bool or kind is float:
        parts.append(repr(value))
    elif isinstance(value, Enum):
        parts.append(f"{kind.__name__}.{value.name}")
    elif isinstance(value, str | bytes | bytearray):
        parts.append(repr(value[:]) if len(value) <= _WHOLE_TEXT else _ends(value))
    elif isinstance(value, (*_AS_TEXT, int, float)):
        parts.append(str(value))
    elif depth < _DEEPEST and len(parts) < _MOST_PARTS and (members := _members(value, parts)) is not None:
        for member in members:
            _describe(member, parts, depth + 1)
    else:
        parts.append(kind.__name__)


def _members(value: Any, parts: list[str]) -> Iterable[object] | None:
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        parts.append(type(value).__name__)
        names = (
            type(value).model_fields
            if isinstance(value, BaseModel)
            else [each.name for each in dataclasses.fields(value)]
        )
        return [getattr(value, name, None) for name in names]
    if not isinstance(value, list | tuple | deque | dict | set | frozenset):
        return None
    parts.append(f"[{len(value)}")
    items: Any = value.items() if isinstance(value, dict) else value
    if not isinstance(value, dict | set | frozenset):
        return items if len(value) <= _WHOLE_ITEMS else _both_ends(items)
    if len(value) > _WHOLE_ITEMS:
        return _both_ends(items) if isinstance(value, dict) else ()
    # The order of a set differs from one process to the next.
    return sorted(items, key=lambda item: _sort_key(item[0] if isinstance(value, dict) else item))


def _sort_key(value: object) -> list[str]:
    parts: list[str] = []
    _describe(value, parts, _DEEPEST - 2)
    return parts


def _both_ends(items: Any) -> list[object]:
    return [*islice(items, _END_ITEMS), *islice(reversed(items), _END_ITEMS)]


def _ends(text: str | bytes | bytearray) -> str:
    return f"{len(text)}{text[: _WHOLE_TEXT // 2]!r}{text[-_WHOLE_TEXT // 2 :]!r}"
