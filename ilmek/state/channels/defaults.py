"""The value that a channel has in a new thread."""

import contextlib
import datetime
import math
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from ilmek.state.channels.cells import Cell, cell_of
from ilmek.state.channels.field_shapes import FieldShape
from ilmek.state.classes import EMPTY_FACTORIES, SCALARS, is_immutable, zone_name
from ilmek.state.codec.compare import same
from ilmek.state.codec.limits import check_limits
from ilmek.state.codec.remarks.form import SURROGATE
from ilmek.state.codec.remarks.writing import is_plain
from ilmek.state.pydantic_internals.blueprints import Unchecked
from ilmek.state.readonly.copies import thaw
from ilmek.state.refusal import Invalid, Refusal
from ilmek.state.validator_info import NeedsState

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


class Default:
    """A field's default, or for a field that has none an `empty` list or dict."""

    def __init__(
        self, field: "FieldInfo", shape: FieldShape, config: Any, empty: type | None, is_reduced: bool
    ) -> None:
        self._field = field
        self._shape = shape
        self._empty = empty
        self._is_reduced = is_reduced
        validates = config.get("validate_default") if field.validate_default is None else field.validate_default
        self._fixed = self._fixed_cell(bool(validates) and not field.is_required())

    def cell(self, earlier: dict[str, Any]) -> Cell:
        """`earlier` is the channels declared before this one, which a default factory may take."""
        if (fixed := self._fixed) is not None:
            # Threads share no list or dict, because C code such as heapq can change a frozen one.
            return fixed if type(fixed.value) in SCALARS else cell_of(fixed.text(), thaw(fixed.read()))
        try:
            default = self._value(earlier)
        except Exception as error:
            raise Invalid(f"could not be made: its factory raised {error!r}") from error
        return cell_of(*self._shape.encode(default))

    def _value(self, earlier: dict[str, Any]) -> Any:
        if self._field.is_required() and self._empty is not None:
            return self._empty()
        return self._field.get_default(call_default_factory=True, validated_data=earlier)

    def _fixed_cell(self, validates: bool) -> Cell | None:
        """The default, if it is the same for every thread. One that cannot be stored is left for `cell` to report."""
        if self._field.default_factory not in (None, *EMPTY_FACTORIES):
            return None
        default = self._value({})
        with contextlib.suppress(Refusal, NeedsState):
            check_limits(default)
            if validates or not self._escapes_rules(default):
                return cell_of(*self._shape.encode(default))
            self._shape.unchecked_default = to_json(from_json(self._text(default))), default
            self._shape.unchecked = Unchecked()  # A value with the default's JSON now reads as the default.
            return cell_of(*self._shape.unchecked_default)
        return None

    def _text(self, default: object) -> bytes:
        return b"null" if default is None else self._shape.dump(default)

    def _escapes_rules(self, default: Any) -> bool:
        """Whether this is a simple default that the field's rules refuse or change, as `min_length` does `""`."""
        cls: type = type(default)
        if (cls is str and SURROGATE.search(default)) or (cls is datetime.datetime and zone_name(default)):
            return False  # It needs a remark, which only a full round trip adds.
        is_simple = is_immutable(cls) or (cls in EMPTY_FACTORIES and not default)
        # A reducer would keep the invalid items in a value that is no longer the default.
        if not is_simple and (self._is_reduced or not is_plain(default)):
            return False
        if cls is float and not math.isfinite(default):
            return False
        try:
            loaded = self._shape.load(self._text(default))
        except (Invalid, NeedsState):
            return True
        if not is_simple:
            return False
        if type(loaded) is cls:
            return not same(loaded, default)
        return cls is tuple or (default is None and type(loaded) in SCALARS)
