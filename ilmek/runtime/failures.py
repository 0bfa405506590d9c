"""Recording an exception that a node caught, and raising it again on replay without running any of its code."""

import contextlib
import sys
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError, from_json, to_json

from ilmek.errors import IlmekError, StepError
from ilmek.state import shown_json

_SUMMARY_LENGTH = 4000


def message_of(error: BaseException) -> str:
    try:
        return str(error).encode(errors="backslashreplace").decode()
    except Exception:
        return ""


def summary_of(error: BaseException) -> str:
    """Text that any backend can store."""
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    text = "; ".join([f"{type(error).__name__}: {message_of(error)}".removesuffix(": "), *map(summary_of, members)])
    return text[:_SUMMARY_LENGTH].replace("\0", "\\0")


def chain_of(error: BaseException) -> set[int]:
    """The ids of an exception and of all that it carries as a cause, a context or a member."""
    seen: set[int] = set()
    unseen: list[BaseException | None] = [error]
    while unseen:
        if (each := unseen.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            unseen += (each.__cause__, each.__context__)
            unseen += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return seen


def dump_failure(error: BaseException) -> str:
    return to_json(_describe(error)).decode()


def load_failure(text: str) -> Exception:
    return _rebuild(from_json(text))


def _describe(error: BaseException) -> dict[str, Any]:
    record = {"module": type(error).__module__, "class": type(error).__qualname__, "message": message_of(error)}
    details = {"args": error.args, "attributes": _json_values(dict(_attributes(error)))}
    if isinstance(error, BaseExceptionGroup):
        return record | details | {"args": [error.message], "members": [_describe(each) for each in error.exceptions]}
    if isinstance(error, ValidationError):
        details |= {"args": [error.title], "errors": from_json(error.json(include_url=False))}
    return record | _json_values(details)


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    yield from ((name, value) for name, value in vars(error).items() if not name.startswith("__"))
    for kind in type(error).__mro__:  # slots, and built-in fields such as `errno`
        for name, member in vars(kind).items():
            is_field = isinstance(member, MemberDescriptorType) and not name.startswith("__")
            if is_field and (value := getattr(error, name, _UNSET)) is not _UNSET and not _unset_field(kind, value):
                yield name, value


_UNSET = object()


def _unset_field(kind: type, value: object) -> bool:
    # Setting OSError.filename to None would show in the message.
    return value is None and kind.__module__ == "builtins"


def _json_values(values: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        with contextlib.suppress(IlmekError):
            kept[name] = from_json(shown_json(value, name))
    return kept


def _rebuild(record: dict[str, Any]) -> Exception:
    message = record["message"]
    error = None
    if kind := _loaded_class(record["module"], record["class"]):
        with contextlib.suppress(Exception):
            error = _build(kind, record)
    if error is None:
        error = _build(StepError, {"message": message, "attributes": record.get("attributes", {})})
        error.add_note(f"recorded as {record['module']}.{record['class']}, which is not loaded or cannot be rebuilt")
    return error


def _build(kind: type[Exception], record: dict[str, Any]) -> Exception:
    message, args = record["message"], record.get("args", [record["message"]])
    if issubclass(kind, ValidationError):
        lines = [
            InitErrorDetails(type=PydanticCustomError(e["type"], e["msg"]), loc=tuple(e["loc"]), input=e["input"])
            for e in record["errors"]
        ]
        return kind.from_exception_data(args[0], lines)
    if issubclass(kind, ExceptionGroup):
        error: Exception = BaseExceptionGroup.__new__(kind, args[0], [_rebuild(each) for each in record["members"]])
    else:
        built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, Exception))
        error = built_in.__new__(kind)
    for name, value in record.get("attributes", {}).items():
        if not name.startswith("__"):
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(error, name, value)
    for candidate in (args, [message]):
        object.__setattr__(error, "args", tuple(candidate))
        if message_of(error) == message:
            return error
    if record.get("last_resort"):
        return error
    # Its __str__ needs something that JSON could not hold. A subclass still meets the node's `except` clause.
    stand_in = type(kind.__name__, (kind,), {"__str__": lambda _: message, "__module__": __name__})
    return _build(stand_in, record | {"last_resort": True})


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    """Never imports, and never triggers a module's lazy attributes."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    # A class made inside a function, or one whose module does not export it. The newest of that name wins.
    unseen: list[type[Exception]] = [Exception]
    while unseen:
        kind = unseen.pop()
        if (kind.__module__, kind.__qualname__) == (module, name):
            return kind
        unseen += type.__subclasses__(kind)
    return None
