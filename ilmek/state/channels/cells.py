"""One channel's value together with its JSON."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from pydantic_core import to_json

from ilmek.state.classes import SCALARS
from ilmek.state.codec.compare import same
from ilmek.state.edits.diff import Parts, join_json, split_json
from ilmek.state.readonly.copies import Copiers, copiers_for, copy_with
from ilmek.state.readonly.frozen import FrozenDict, FrozenList, freeze
from ilmek.state.readonly.lending import is_lent, last_change

# JSON, as text or in parts, after the rope of the array that it continues. So appending copies no JSON.
Rope = tuple["Rope | None", bytes | Parts]


@dataclass(slots=True)
class Cell:
    """A decoded, frozen value and the very JSON that is stored for it. Cells are shared, and their content is fixed."""

    value: Any
    rope: Rope
    size: int
    copied: bool = False  # Whether it has parts that are copied for each reader.
    lent_at: int | None = None  # If it has lent messages, `last_change()` when none of them had been changed.
    in_order: bool = True  # Whether item n of a list is sure to be item n of its JSON.
    copiers: Copiers | None = None  # Worked out at the first copy, and handed on as the cell grows.

    def read(self, private: bool = False) -> Any:
        """The value for one reader. With `private`, it shares no lent message either."""
        if self.lent_at is not None:
            self.refresh()
        value = self.value
        if not self.copied and not (private and self.lent_at is not None):
            return value
        is_container = type(value) in (FrozenList, FrozenDict)
        items = value if is_container else [value]
        if self.copiers is None:
            self.copiers = copiers_for(items)
        twin = copy_with(self.copiers, items)
        return type(value)(twin) if is_container else twin[0]

    def refresh(self) -> None:
        """Put back the original of any lent message that a reader has changed."""
        if self.lent_at is not None and self.lent_at != (now := last_change()):
            self.value, self.lent_at = freeze(self.value, []), now

    def text(self) -> bytes:
        earlier, chunk = self.rope
        if earlier is None:
            return _joined(chunk)
        return join_json([inside for chunk in _chunks(self.rope, None) or () if (inside := _joined(chunk)[1:-1])])

    def parts(self) -> Parts | None:
        """The JSON of each item, if the value is stored as an array or an object."""
        earlier, chunk = self.rope
        parts = _split(chunk)
        if earlier is not None:
            arrays: Any = map(_split, _chunks(earlier, None) or ())
            parts = [*itertools.chain.from_iterable(arrays), *cast("list[bytes]", parts)]
        if parts is not None:
            self.rope = None, parts
        return parts

    def added_to(self, base: "Cell") -> bytes | None:
        """The array of what was appended to `base` to make this list; `None` if it was made in another way."""
        earlier, last = self.rope
        if earlier is base.rope:
            return _joined(last)
        chunks = _chunks(self.rope, base.rope) if earlier is not None else None
        return None if chunks is None else join_json([_joined(chunk)[1:-1] for chunk in chunks])

    def grown(self, additions: Sequence["Cell"]) -> "Cell":
        """This list or dict with the others added, at the cost of a shallow copy. None of them is empty."""
        value = type(self.value)(self.value)
        copiers = None if self.copiers is None else self.copiers.copy()
        rope, size = self.rope, self.size - (not value)
        parts: Any = None if type(value) is FrozenList else self.parts()
        parts = dict(parts) if isinstance(parts, dict) else {}
        for each in additions:
            size += each.size - 1
            if type(value) is FrozenList:
                if copiers is not None:
                    copiers |= copiers_for(each.value, len(value))
                list.extend(value, each.value)
                rope = rope, each.text()
            else:
                if copiers is not None:
                    for key in each.value:
                        copiers.pop(key, None)
                    copiers |= copiers_for(each.value)
                dict.update(value, each.value)
                new: Any = each.parts()
                size -= sum(len(to_json(key)) + len(parts[key]) + 2 for key in new if key in parts)
                parts |= new
                rope = None, parts
        return _made_of(value, rope, size, [self, *additions], self.in_order, copiers)


def cell_of(text: bytes, decoded: Any, in_order: bool = True) -> Cell:
    """The cell of a value that has made the round trip."""
    if type(decoded) in SCALARS:
        return Cell(decoded, (None, text), len(text))
    if type(decoded) is list and SCALARS.issuperset(map(type, decoded)):
        return Cell(FrozenList(decoded), (None, text), len(text), False, None, in_order)
    unfrozen: list[object] = []
    now, value = last_change(), freeze(decoded, unfrozen)
    if not unfrozen:
        return Cell(value, (None, text), len(text), in_order=in_order)
    lent = [*map(is_lent, unfrozen)]
    return Cell(value, (None, text), len(text), not all(lent), now if any(lent) else None, in_order)


def arranged(old: Cell, new: Cell, order: Sequence[int]) -> Cell:
    """A list of items of two lists, which keep their identity and their JSON. `order` counts on from `old` to `new`."""
    items, texts = [*old.value, *new.value], [*(old.parts() or ()), *(new.parts() or ())]
    parts: Any = [texts[index] for index in order]
    size = sum(map(len, parts)) + max(len(parts), 1) + 1
    return _made_of(FrozenList([items[index] for index in order]), (None, parts), size, [old, new], True, None)


def _made_of(value: Any, rope: Rope, size: int, cells: list[Cell], in_order: bool, copiers: Copiers | None) -> Cell:
    made = Cell(value, rope, size, False, None, in_order, copiers)
    for cell in cells:
        made.copied |= cell.copied
        if cell.lent_at is not None and (made.lent_at is None or cell.lent_at < made.lent_at):
            made.lent_at = cell.lent_at
    return made


def _chunks(rope: Rope | None, stop: Rope | None) -> list[bytes | Parts] | None:
    """What the rope holds after `stop`, oldest first; `None` if it does not continue that one."""
    chunks = []
    while rope is not stop:
        if rope is None:
            return None
        rope, chunk = rope
        chunks.append(chunk)
    return chunks[::-1]


def _joined(chunk: bytes | Parts) -> bytes:
    return chunk if isinstance(chunk, bytes) else join_json(chunk)


def _split(chunk: bytes | Parts) -> Parts | None:
    return split_json(chunk) if isinstance(chunk, bytes) else chunk


def addition(old: Any, new: Any) -> Any:
    """What `new` adds to the frozen list `old`, or sets in the frozen dict; `None` if it differs in another way."""
    if type(old) is FrozenList and type(new) in (list, FrozenList):
        return new[len(old) :] if _starts_with(new, old) else None
    if type(old) is FrozenDict and type(new) in (dict, FrozenDict) and _starts_with(new, old):
        touched = itertools.compress(new.items(), map(operator.is_not, old.values(), new.values()))
        changed = {key: item for key, item in touched if not same(old[key], item)}
        return changed | dict(itertools.islice(new.items(), len(old), None))
    return None


def _starts_with(new: Any, old: Any) -> bool:
    touched = itertools.compress(zip(old, new, strict=False), map(operator.is_not, old, new))
    return len(new) >= len(old) and all(itertools.starmap(same, touched))
