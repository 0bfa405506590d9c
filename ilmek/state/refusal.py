"""Why a value was refused. The code that knows whose value it was turns that into the public error."""

import re
from collections.abc import Iterable

from pydantic import ValidationError

from ilmek.errors import IlmekError, LimitError, SerializationError

_REASONS_SHOWN = 5
_MOST_REASONS_READ = 50_000  # Pydantic lists all or none, and one request's worth would take seconds
# How Pydantic names a member of a union that has a wrap validator, and the name within that.
_WRAPPER, _INNER = re.compile(r"function-wrap\[(\w+)\(\)\]"), r"\1"


class WrongTypeError(SerializationError):
    """A value, or its stored JSON, does not validate as the declared type."""


class Refusal(Exception):
    """Its text completes a sentence whose subject is the value."""

    public: type[IlmekError]

    def error(self, where: str, public: type[IlmekError] | None = None) -> IlmekError:
        """The error to raise `from refusal.__cause__`."""
        return (public or self.public)(f"{where} {self}")


class Invalid(Refusal):
    """The value does not fit its type."""

    public = WrongTypeError


class Unstorable(Refusal):
    """The value would not come back from JSON as it is."""

    public = SerializationError


class PastLimit(Refusal):
    """The value is too large or too deep."""

    public = LimitError


def invalid(error: Exception) -> Invalid:
    """A validator's failure. Pydantic's own error prints the input, so only other exceptions are kept as the cause."""
    refusal = Invalid(f"is not valid: {reasons(error)}")
    refusal.__cause__ = None if isinstance(error, ValidationError) else error
    return refusal


def reasons(error: Exception) -> str:
    """What went wrong and where, without the value."""
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {clip(str(error), 500)}"
    if error.error_count() > _MOST_REASONS_READ:
        return f"it has {error.error_count():,} faults; try a small part of it to see them"
    found = error.errors(include_url=False, include_context=False, include_input=False)
    # A union reports every member. One whose Literal tag did not match is not the one meant, so its errors go last.
    other_members = {item["loc"][:-1] for item in found if item["type"] == "literal_error" and item["loc"]}
    found.sort(key=lambda item: any(item["loc"][:end] in other_members for end in range(1, len(item["loc"]))))
    shown = [
        (f"at {_WRAPPER.sub(_INNER, path(item['loc']))}: " if item["loc"] else "") + clip(item["msg"], 300)
        for item in found[:_REASONS_SHOWN]
    ]
    if len(found) > _REASONS_SHOWN:
        shown.append(f"and {len(found) - _REASONS_SHOWN} more")
    return "; ".join(shown)


def path(steps: Iterable[object]) -> str:
    """A place inside a value, such as `items[0].price`."""
    parts = (f".{clip(s)}" if isinstance(s, str) and s.isprintable() else f"[{clip(repr(s))}]" for s in steps)
    return "".join(parts).removeprefix(".")


def clip(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[:length]}..."
