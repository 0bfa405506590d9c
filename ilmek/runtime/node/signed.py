"""An answer together with who gave it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, get_args, get_origin

from typing_extensions import TypeVar

from ilmek.errors import ArgumentError

T = TypeVar("T", default=Any)


@dataclass(frozen=True)
class Signed(Generic[T]):
    """With `answer_type=Signed[T]` a person answers with a `T`, and the node gets it with their id and the time."""

    value: T
    by: str
    at: datetime

    def __bool__(self) -> bool:
        """That of `value`, or `if await ctx.interrupt(answer_type=Signed[bool])` would take a no for a yes."""
        return bool(self.value)


def unsigned(answer_type: object) -> tuple[object, bool]:
    """The type that a person answers with, and whether `Signed` was around it."""
    if answer_type is Signed:
        return None, True
    is_signed = get_origin(answer_type) is Signed
    inner = get_args(answer_type)[0] if is_signed else answer_type
    if _holds_signed(inner):
        raise ArgumentError(
            "Signed must be the whole answer_type, or the answer itself could say who gave it; "
            "put the rest inside, as in Signed[bool | None]"
        )
    return inner, is_signed


def _holds_signed(hint: object) -> bool:
    kind = get_origin(hint) or hint
    return (isinstance(kind, type) and issubclass(kind, Signed)) or any(map(_holds_signed, get_args(hint)))
