"""The round trip that every stored value makes: validate, dump, load, compare, and add remarks where it differs."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from ilmek.errors import StateMutationError
from ilmek.state.classes import SCALARS, field_names, members, with_members
from ilmek.state.codec.compare import difference, same
from ilmek.state.codec.limits import MAX_BYTES, check_limits, too_large
from ilmek.state.codec.losses import log_dropped_fields, log_dropped_keys
from ilmek.state.codec.plain import REPLACEMENT, plain_json
from ilmek.state.codec.remarks.form import has_remarks
from ilmek.state.codec.remarks.reading import Classes, Reading
from ilmek.state.codec.remarks.writing import UNREAD, Writer, class_name, writable
from ilmek.state.hints import cache_key
from ilmek.state.pydantic_internals.blueprints import Blueprint
from ilmek.state.pydantic_internals.models import is_lazy_iterable
from ilmek.state.readonly.frozen import plain_type
from ilmek.state.refusal import Invalid, Unstorable, clip, invalid, path, reasons

_NO_FORM = "Use plain data or a model in its place, and pass clients, connections and secrets in deps"
# One pass makes the JSON readable, one finds an SDK's subclasses, and one mends what is inside those.
_PASSES = 3


class Shape:
    """One type's way to JSON and back. Its methods raise a `Refusal`."""

    def __init__(self, blueprint: Blueprint, annotation: Any, *, reads_answers: bool = False) -> None:
        if blueprint.imports_names():
            raise TypeError("ImportString would import what stored data names; store the name as a str")
        self._annotation = annotation
        self._validator = blueprint.validator()
        self._serializer, self._loader = blueprint.json_pair()
        self._has_iterables = blueprint.has_iterables()
        self._drops_keys = blueprint.drops_keys()
        self._omits_computed = not blueprint.stores_computed_fields()
        self.classes = blueprint.classes()
        self.unchecked = blueprint.unchecked()
        aliases = blueprint.aliases()
        self.writes_aliases = aliases.stored
        self._reads_aliases = reads_answers or aliases.stored or not aliases.clash
        # After user code has had the parsed JSON, Pydantic validates it as Python: a strict date would refuse its text.
        self._strict = False if blueprint.sees_raw_json() and not reads_answers else None

    def encode(self, value: object) -> tuple[bytes, Any]:
        """The JSON of a value from outside, and the fresh value that it reads as."""
        if (text := plain_json(value, self.unchecked)) is not None:
            return text, value if type(value) in SCALARS else from_json(text)
        iterator = check_limits(value)
        try:
            try:
                valid = self._validator.validate_python(value)
            except StateMutationError:
                # The value holds parts of the state, and a validator works in place.
                valid = self._validator.validate_python(copy.deepcopy(value))
            if self._has_iterables:
                valid = _listed(valid)
        except Exception as error:
            raise invalid(error)  # noqa: B904
        if (iterator is not None or self._has_iterables) and (iterator := check_limits(valid)) is not None:
            # Dumping it would use it up, and might never end.
            raise Unstorable(f"cannot be stored: it holds a {type(iterator).__name__}. Make a list of it first")
        if self._drops_keys:
            log_dropped_keys(value, valid, cache_key(self._annotation))
        return self.store(valid)

    def store(self, valid: object) -> tuple[bytes, Any]:
        """As `encode`, for a value that is validated and within the limits."""
        text, decoded, is_same = self._round_trip(valid, self.dump(valid), [self._annotation])
        if is_same:
            return text, decoded
        log_dropped_fields(valid, decoded, cache_key(self._annotation))
        # The change is allowed once. The decoded value may be stored again, so it must not change any further.
        return self._round_trip(decoded, self.dump(decoded), [])[:2]

    def with_remarks(self, valid: object, text: bytes) -> bytes | None:
        """The text with the remarks that make it read as exactly this value, if any do."""
        text, _, is_same = self._round_trip(valid, text, [self._annotation])
        return text if is_same else None

    def _round_trip(self, value: object, text: bytes, annotations: list[Any]) -> tuple[bytes, Any, bool]:
        """The best JSON, what it reads as, and whether that is the very same and not only an allowed change."""
        try:
            decoded, failure = self._load(text), None
        except Exception as error:
            decoded, failure = UNREAD, error
        else:
            if same(value, decoded, True):
                return text, decoded, True
        return self._mended(value, text, decoded, failure, annotations)

    def _mended(
        self, value: object, text: bytes, decoded: Any, failure: Exception | None, annotations: list[Any]
    ) -> tuple[bytes, Any, bool]:
        """The rest of `_round_trip`, for a value whose own JSON did not give it back."""
        readings = [] if failure is not None else [(text, decoded)]
        dumped = text
        misread: set[int] = set()
        for number in range(_PASSES):
            if text == (text := self._amended(value, decoded, text, failure, number == 0, misread)):
                break
            try:
                decoded, failure = self._load(text), None
            except Exception as error:
                decoded, failure = UNREAD, error
            else:
                if same(value, decoded, widening=True):
                    return text, decoded, True
                readings.append((text, decoded))
        if not readings:
            assert failure is not None
            raise self._unreadable(value, failure)
        for text, decoded in reversed(readings):
            if difference(value, decoded, annotations) is None:
                return text, decoded, False
        text, decoded = readings[-1]
        if not annotations and self.dump(decoded) == dumped:  # It has no `==` of its own, but its JSON holds still.
            return text, decoded, False
        found = difference(value, decoded, annotations)
        assert found is not None
        raise Unstorable(f"cannot be stored: {f'at {path(found.steps)}, ' if found.steps else ''}{found.what}")

    def _amended(
        self, value: object, decoded: object, text: bytes, failure: Exception | None, is_first: bool, misread: set[int]
    ) -> bytes:
        errors = failure.errors(include_input=False) if isinstance(failure, ValidationError) else ()
        is_refused = functools.cache(lambda: difference(value, decoded, [self._annotation]) is not None)
        writer = Writer(
            self.writes_aliases,
            failed={step for error in errors for step in error["loc"]},
            rebuilds=lambda cls: self._nameable.find(class_name(cls)) is not None and is_refused(),
            is_first=is_first,
            misread=misread,
        )
        try:
            text = to_json(writer.amend(value, decoded, from_json(text)))
        except ValueError:  # A part has no JSON form of its own, or is an int too long to parse.
            return text
        if len(text) > MAX_BYTES:
            raise too_large()
        return text

    def dump(self, value: object) -> bytes:
        """The type's own JSON, unchecked and with no remark."""
        try:
            text = self._dump(value)
            if has_remarks(text) or (not text.isascii() and REPLACEMENT in text):
                text = self._dump(writable(value, keep_bytes=True))
        except Exception:
            try:
                text = self._dump(writable(value))
            except Exception as error:
                raise no_json_form(value, error) from error
        if len(text) > MAX_BYTES:
            raise too_large()
        return text

    def _dump(self, value: object) -> bytes:
        return self._serializer.to_json(
            value, by_alias=self.writes_aliases, round_trip=self._omits_computed, warnings=False
        )

    def load(self, text: str | bytes) -> Any:
        """The value of stored JSON."""
        try:
            return self._load(text)
        except Exception as error:
            raise invalid(error)  # noqa: B904

    def _load(self, text: str | bytes) -> Any:
        reading = Reading(text, self._nameable) if has_remarks(text) else None
        if reading is None or reading.is_json:
            text = text if reading is None else to_json(reading.data)
            value = self._loader.validate_json(text, strict=self._strict, by_alias=self._reads_aliases, by_name=True)
        else:
            value = self._loader.validate_python(reading.data, strict=False, by_alias=self._reads_aliases, by_name=True)
        if self._has_iterables:
            value = _listed(value)
        if reading is not None:
            reading.finish(value, self.writes_aliases)
        return value

    @functools.cached_property
    def _nameable(self) -> Classes:
        return Classes(self.classes)

    def _unreadable(self, value: object, failure: Exception) -> Invalid | Unstorable:
        if (broken := self._invalid_instance(value)) is not None:
            return broken
        why = reasons(failure)
        if "number out of range" in why:
            return Unstorable("cannot be stored: an int may have at most 4,300 digits. Store it as text")
        refusal = Unstorable(
            f"cannot be stored: its JSON would not read back ({why}). NaN, infinity and excluded fields are not "
            "written, so use None for those, and a validator must accept the JSON form of its own result"
        )
        refusal.__cause__ = invalid(failure).__cause__
        return refusal

    def _invalid_instance(self, value: object) -> Invalid | None:
        """Pydantic trusts an instance, so one that was changed or built unchecked fails only when it is read."""
        if not _holds_instance(value):
            return None
        try:
            fields = self._serializer.to_python(
                value, by_alias=self.writes_aliases, round_trip=self._omits_computed, warnings=False
            )
            self._validator.validate_python(fields, strict=False, by_alias=self._reads_aliases, by_name=True)
        except ValidationError as error:
            if any(item["type"] != "missing" for item in error.errors(include_input=False)):
                return Invalid(f"is not valid: {reasons(error)}")
        except Exception:
            pass  # The caller reports the first failure, which is the one that counts.
        return None


def no_json_form(value: object, error: Exception) -> Unstorable:
    """The refusal of a value that Pydantic failed to dump."""
    place = path(_unknown_place(value))
    return Unstorable(f"has no JSON form{f' at {place}' if place else ''} ({clip(str(error), 300)}). {_NO_FORM}")


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    names = field_names(plain_type(value))
    if names is not None:
        yield from members(value, names).items()
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from enumerate(value)


def _holds_instance(value: object) -> bool:
    return field_names(plain_type(value)) is not None or any(_holds_instance(item) for _, item in _parts(value))


def _unknown_place(value: object) -> list[object]:
    """The way to the first part that has no JSON form of its own."""
    for step, item in _parts(value):
        try:
            to_json(writable(item), bytes_mode="base64")
        except Exception:
            return [step, *_unknown_place(item)]
    return []


def _listed(value: Any) -> Any:
    """The value with a list in place of each iterator that Pydantic made for an `Iterable` field."""
    cls = plain_type(value)
    if cls in SCALARS:
        return value
    if cls is list or is_lazy_iterable(cls):
        return [_listed(item) for item in value]
    if cls is tuple:
        return tuple(_listed(item) for item in value)
    if cls is dict:
        return {key: _listed(item) for key, item in value.items()}
    names = field_names(cls)
    if names is None:
        return value
    return with_members(value, {name: _listed(item) for name, item in members(value, names).items()})
