"""An input that can be read more than once, although it holds iterators."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ilmek.state.classes import SCALARS, field_names, members
from ilmek.state.codec.limits import check_limits
from ilmek.state.markers import Update
from ilmek.state.pydantic_internals.models import as_lazy_iterable, is_lazy_iterable
from ilmek.state.refusal import Refusal


def rereadable(value: object) -> Callable[[], object]:
    """Gives the value anew at each call, with its iterators at their start. None is read ahead."""
    if isinstance(value, Update):
        keywords: Any = rereadable(value.keywords)
        return lambda: Update(value.func, **keywords())
    try:
        if value is None or _is_flat(value) or check_limits(value) is None:
            return lambda: value
    except Refusal:  # its first reader refuses it, and says where
        return lambda: value
    starts: dict[int, Iterator[Callable[[], object]]] = {}  # by id, which `value` keeps taken

    def from_start(iterator: Iterator[Any]) -> Iterator[Any]:
        if id(iterator) not in starts:
            [starts[id(iterator)]] = itertools.tee(map(rereadable, iterator), 1)
        again = (item() for item in copy.copy(starts[id(iterator)]))
        # The kind that Pydantic makes for an `Iterable` field is stored as a list, so it must stay that kind.
        return as_lazy_iterable(again) if is_lazy_iterable(type(iterator)) else again

    return lambda: _with_iterators(value, from_start)


def _is_flat(value: object) -> bool:
    """Whether it is a dict of scalars and of lists of them, as most inputs are. It is quicker to tell."""
    if type(value) is not dict:
        return False
    for part in value.values():
        if type(part) not in SCALARS and not (type(part) is list and SCALARS.issuperset(map(type, part))):
            return False
    return True


def _with_iterators(value: Any, replace: Callable[[Iterator[Any]], Iterator[Any]]) -> Any:
    """A copy with each iterator replaced. Parts that hold none are the same objects."""
    cls: type = type(value)
    if cls in SCALARS:
        return value
    names = field_names(cls)
    if names is not None:
        parts: Mapping[Any, Any] = members(value, names)
    elif isinstance(value, Iterator):
        return replace(value)
    elif isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, list | tuple | deque):
        parts = dict(enumerate(value))
    else:
        return value
    new = {key: _with_iterators(part, replace) for key, part in parts.items()}
    if all(map(operator.is_, parts.values(), new.values())):
        return value
    if names is not None:
        twin = copy.copy(value)
        for name, part in new.items():
            (object.__setattr__ if name in names else setattr)(twin, name, part)
        return twin
    if isinstance(value, Mapping):
        return new
    return list(new.values()) if isinstance(value, list) else getattr(value, "_make", cls)(new.values())
