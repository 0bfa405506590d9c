"""One field of the state: how a write to it is read, how it starts, and how it is stored."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import pydantic

from ilmek.errors import GraphError
from ilmek.state.channels.cells import Cell, cell_of
from ilmek.state.channels.defaults import Default
from ilmek.state.channels.field_shapes import ExcludedShape, FieldShape
from ilmek.state.channels.langgraph import any_messages, as_messages, is_add_messages
from ilmek.state.channels.reducers import find_reducer
from ilmek.state.channels.restoring import restored
from ilmek.state.channels.upserts import take_removals
from ilmek.state.channels.writes import Write
from ilmek.state.codec.declared import plain_codec
from ilmek.state.codec.limits import check_limits
from ilmek.state.codec.shape import Shape
from ilmek.state.hints import MISSING, parameter_annotation, peel
from ilmek.state.markers import Append, LastWrite, Merge, Removal, Replacement, Upsert
from ilmek.state.pydantic_internals.blueprints import Blueprint, Unchecked
from ilmek.state.pydantic_internals.state_model import Container, ModelParts
from ilmek.state.refusal import Invalid, Refusal, Unstorable
from ilmek.state.validator_info import NeedsState

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

_NEEDS: dict[type, type] = {Append: list, Merge: dict, Upsert: list}
_CONCATENATORS: dict[type, tuple[object, ...]] = {
    list: (operator.add, operator.iadd, operator.concat, operator.iconcat),
    dict: (operator.or_, operator.ior),
}


class Channel:
    """A field of the state model. Its methods raise a `Refusal`."""

    def __init__(self, name: str, index: int, field: "FieldInfo", parts: ModelParts, config: Any, where: str) -> None:
        self.name = name
        self.index = index
        self.field = field
        self.reducer = find_reducer(field, where)
        self._parts = parts
        self._annotation = field.rebuild_annotation()
        blueprint = parts.field(name)
        self.takes_info = blueprint.takes_info
        self.reads_others = False  # Set once a validator has been seen to read `info.data`.
        try:
            self.whole = self._whole_shape(blueprint)
        except TypeError as error:
            raise GraphError(f"{where} cannot be stored: {error}") from error
        if (container := parts.container(name, blueprint)) and not (container.opaque or field.exclude):
            self.whole.container = container
        self.container = self._find_container(blueprint)
        self._check_container(where)
        fn, known = self.reducer.fn, _CONCATENATORS[self.container.cls] if self.container else ()
        self.concatenates = any(fn is each for each in known)
        self.appends = self.concatenates or self.reducer.marker is Append
        self.adds_messages = is_add_messages(fn)
        # Whether a write adds to a list or dict, which therefore starts empty, and counts as empty while it is `None`.
        self.collects = self.reducer.marker in _NEEDS or self.concatenates or (self.adds_messages and bool(known))
        self._incoming = self._incoming_shape(where)
        self._forms = self._write_forms()
        empty = self.container.cls if self.container and self.collects else None
        is_reduced = self.reducer.marker is not LastWrite
        self._default = None if self.required else Default(field, self.whole, config, empty, is_reduced)

    def _whole_shape(self, blueprint: Blueprint) -> FieldShape:
        if not self.field.exclude:
            return FieldShape(blueprint, self._annotation)
        shape = ExcludedShape(blueprint, self._annotation)
        shape.field, shape.unchecked = self.field, Unchecked()
        return shape

    def _find_container(self, blueprint: Blueprint) -> Container | None:
        if self.reducer.marker is LastWrite:
            return None
        container = self._parts.container(self.name, blueprint)
        if container is None and self._bare_blueprint is not None:
            # A plain validator takes the place of the type in the field's schema.
            container = self._parts.container(self.name, self._bare_blueprint)
            return container and container._replace(opaque=True)
        return container and container._replace(opaque=container.opaque or bool(self.field.exclude))

    def itemwise(self) -> Container | None:
        """The field as a list, whatever its reducer, if each of its items can be read without the others."""
        found = self.whole.container
        return found if found and found.cls is list and not found.rules else None

    def _check_container(self, where: str) -> None:
        needed = _NEEDS.get(self.reducer.marker)
        if needed is not None and (self.container is None or self.container.cls is not needed):
            annotation = peel(self.field.annotation)[0]
            shown = getattr(get_origin(annotation) or annotation, "__name__", annotation)
            raise GraphError(
                f"{where} has the reducer {self.reducer.marker.__name__}, which needs a {needed.__name__}, "
                f"not {shown}. Change the type, or use Reduce(fn)"
            )

    def _incoming_shape(self, where: str) -> Shape | None:
        if self.reducer.fn is None:
            return None
        try:
            annotation = parameter_annotation(self.reducer.fn, 1)
            if annotation is MISSING:
                return None
            return Shape(self._parts.other_type(self.name, annotation), annotation)
        except Exception as error:
            raise GraphError(
                f"{where} has a reducer whose second parameter's annotation Pydantic cannot use: "
                f"{str(error).splitlines()[0]}"
            ) from error

    def _write_forms(self) -> tuple[str, ...]:
        """The shapes that an ordinary write may take, best first."""
        if self.reducer.marker is LastWrite:
            return ("whole",)
        own = "items" if self.container else "bare"
        if self.adds_messages:
            return ("messages", own)
        # `def add(a: list, b: list)` says too little to store models, but the field's type says enough.
        return ("incoming", own) if self._incoming else (own,)

    @functools.cached_property
    def _bare_blueprint(self) -> Blueprint | None:
        annotation = peel(self.field.annotation)[0]
        if self.field.discriminator is not None:
            annotation = Annotated[annotation, pydantic.Field(discriminator=self.field.discriminator)]
        try:
            return self._parts.other_type(self.name, annotation)
        except Exception:  # The type means nothing to Pydantic without the field's metadata.
            return None

    @functools.cached_property
    def items(self) -> Shape:
        """A list or dict of this channel's items, under no rule about the whole."""
        assert self.container is not None
        return self.whole.items if self.whole.container else Shape(self.container.items, self._annotation)

    @functools.cached_property
    def _bare(self) -> Shape:
        return self.whole if self._bare_blueprint is None else Shape(self._bare_blueprint, self._annotation)

    @functools.cached_property
    def _messages(self) -> Shape:
        return Shape(self._parts.other_type(self.name, any_messages()), any_messages())

    def shape(self, form: str) -> Shape:
        """The shape that a write's form names. Forms are stored with kept writes.

        "whole" is the field with all its rules, "items" its items alone, "bare" its type with no constraint,
        "incoming" its reducer's second parameter, "messages" what `add_messages` takes, and "json" plain JSON.
        """
        if form == "whole":
            return self.whole
        if form == "items" and self.container:
            return self.items
        if form == "incoming" and self._incoming:
            return self._incoming
        if form == "messages" and self.adds_messages:
            return self._messages
        return plain_codec().shape if form == "json" else self._bare

    def read(self, value: object) -> Write:
        """Validate a write and take it through JSON."""
        marker = self.reducer.marker
        if type(value) is Replacement:
            return self._read(value.value, ("whole",), True)
        if marker is Upsert:
            items, removals = take_removals(value if isinstance(value, list) else [value])
            write = self._read(items, self._forms, False)
            write.removals = removals
            return write
        if marker is Append and not isinstance(value, list):
            value = [value]
        elif self.adds_messages:
            try:
                value = as_messages(value)
            except Exception as error:
                raise Invalid(f"is not a message that add_messages takes ({type(error).__name__})") from error
        try:
            return self._read(value, self._forms, marker is LastWrite)
        except Refusal as refusal:
            if (advice := self._advice(value, refusal)) is None:
                raise
            raise Invalid(advice) from refusal.__cause__

    def _advice(self, value: object, refusal: Refusal) -> str | None:
        """A better message for a write that was meant for another reducer."""
        if any(type(item) is Removal for item in (value if isinstance(value, list) else [value])):
            return 'has a Remove, which needs the reducer Upsert: declare Annotated[list[T], Upsert(key="id")]'
        if isinstance(refusal, Invalid) and self.reducer.fn and not (self._incoming or self.collects):
            return (
                f"{refusal}. A write must have the field's type, unless the reducer's second parameter is annotated "
                "with another"
            )
        return None

    def _read(self, value: object, forms: tuple[str, ...], replaces: bool) -> Write:
        try:
            return Write(cell_of(*self.shape(forms[0]).encode(value)), forms[0], replaces)
        except NeedsState:
            # Its validators run in the fold, where the other channels are known.
            return self._read_as(value, ("bare", "json"), replaces, None)
        except Unstorable as refusal:
            return self._read_as(value, (*forms[1:], "whole") if forms[-1] == "bare" else forms[1:], replaces, refusal)

    def _read_as(self, value: object, forms: tuple[str, ...], replaces: bool, first: Refusal | None) -> Write:
        # A value that holds an iterator gets no second try: the first one used it up.
        for form in forms if check_limits(value) is None else ():
            try:
                return Write(cell_of(*self.shape(form).encode(value)), form, replaces)
            except Refusal as refusal:
                first = first or refusal
            except NeedsState:
                continue
        raise first or Unstorable("cannot be stored before its validators have seen the state; write plain JSON data")

    def loaded(self, text: bytes, value: Any) -> Cell:
        """The cell of JSON that other code may have stored. Validators of the whole list may have moved its items."""
        return cell_of(text, value, in_order=self.container is not None and not self.container.rules)

    def restore(self, data: Any) -> tuple[Cell, bool]:
        """The cell of stored, parsed JSON, and whether a model inside it has gained defaults that must be stored."""
        text, value, changed = restored(self.whole, data)
        return self.loaded(text, value), changed

    @property
    def required(self) -> bool:
        """Whether the channel has no value until one is written."""
        return self.field.is_required() and not self.collects

    @property
    def starts_from_others(self) -> bool:
        """Whether its default factory takes the other fields."""
        return bool(self.field.default_factory_takes_validated_data)

    def start(self, earlier: dict[str, Any]) -> Cell:
        """The value in a new thread. A required channel has none."""
        assert self._default is not None
        return self._default.cell(earlier)
