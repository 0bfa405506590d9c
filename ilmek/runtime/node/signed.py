"""An answer together with who gave it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, get_args, get_origin

from typing_extensions import TypeVar

from ilmek.errors import ArgumentError

T = TypeVar("T", default=Any)

_MARK = "x-signed"


@dataclass(frozen=True)
class Signed(Generic[T]):
    """With `answer_type=Signed[T]` a person answers with a `T`, and the node gets it with their id and the time."""

    value: T
    by: str
    at: datetime

    def __bool__(self) -> bool:
        """That of `value`, or `if await ctx.interrupt(answer_type=Signed[bool])` would take a no for a yes."""
        return bool(self.value)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        """Marked, so that it is found at any depth of an `answer_type`."""
        made = handler(schema)
        handler.resolve_ref_schema(made)[_MARK] = True
        return made


def unsigned(answer_type: object) -> tuple[object, bool]:
    """The type that a person answers with, and whether `Signed` was around it."""
    if answer_type is Signed:
        return None, True
    return (get_args(answer_type)[0], True) if get_origin(answer_type) is Signed else (answer_type, False)


def refuse_inner_signed(schema: dict[str, Any]) -> None:
    """`schema` is of what a person answers with. A class is at its top or among its definitions."""
    if any(_MARK in each for each in (schema, *schema.get("$defs", {}).values())):
        raise ArgumentError(
            "Signed must be the whole answer_type, and not in a field, a union or a type alias, or the answer itself "
            "could say who gave it; put the rest inside, as in Signed[bool | None]"
        )
