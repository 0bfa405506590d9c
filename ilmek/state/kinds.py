"""What the walks over a value need to know about its class."""

import dataclasses
import datetime
import enum
import functools
from decimal import Decimal
from pathlib import PurePath
from uuid import UUID

from pydantic import BaseModel

SCALARS = frozenset({str, int, float, bool, type(None)})
_IMMUTABLE = (enum.Enum, bytes, complex, Decimal, UUID, PurePath, datetime.date, datetime.time, datetime.timedelta)


@functools.lru_cache(maxsize=2048)
def is_immutable(cls: type) -> bool:
    """Whether readers can share a value of this class as it is."""
    return cls in SCALARS or issubclass(cls, _IMMUTABLE)


@functools.lru_cache(maxsize=2048)
def field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a model or a dataclass; `None` for any other class."""
    if issubclass(cls, BaseModel):
        if not cls.__pydantic_complete__:
            # SDKs defer the build and make instances without validating; such a class cannot be dumped yet.
            cls.model_rebuild(raise_errors=False)
        return tuple(cls.__pydantic_fields__)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def is_root_model(value: object) -> bool:
    """Whether the value is a `RootModel`. Importing that one would build a model and load Pydantic's plugins."""
    return getattr(type(value), "__pydantic_root_model__", False)


def members(value: object, names: tuple[str, ...]) -> dict[str, object]:
    """What a model or a dataclass holds, extras included. Cached properties and fields never set are left out."""
    if isinstance(value, BaseModel):
        held = value.__dict__
        found = {name: held[name] for name in names if name in held}
        extra = value.__pydantic_extra__
        return found | extra if extra else found
    return {name: getattr(value, name) for name in names if hasattr(value, name)}
