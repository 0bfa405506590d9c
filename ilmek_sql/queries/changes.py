"""Attachments: changes to an extension's rows, which commit with a transition or an append, or not at all.

Each is harmless to repeat. The changes of one write happen as one, in no order, so no two may alter the same row
differently. A row has the values of `key` and then those of `columns`, which are text, integers, booleans or bytes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import sqlalchemy as sa

from ilmek.errors import ArgumentError
from ilmek.storage.extensions import Attachment
from ilmek_sql.queries.statements import Expression, Statements

Rows: TypeAlias = Sequence[Sequence[Any]]


class Shape(NamedTuple):
    """A change without its rows: all that its SQL depends on."""

    verb: Literal["insert", "update", "delete"]
    table: sa.Table
    key: tuple[str, ...]
    columns: tuple[str, ...]
    # What an update sets besides, or in place of, the values that it is given.
    computed: Callable[[Statements, Mapping[str, Expression]], Mapping[str, Expression]] = lambda sql, given: {}


@dataclass(frozen=True, slots=True)
class Change(Attachment):
    shape: Shape
    rows: Rows


def insertion(table: sa.Table, rows: Rows) -> Change:
    """Add whole rows, in the order of the table's columns. One whose key is taken is left out."""
    return Change(Shape("insert", table, (), tuple(table.c.keys())), rows)


def update(table: sa.Table, key: Sequence[str], columns: Sequence[str], rows: Rows) -> Change:
    """Set `columns` in the rows that have these values of `key`, which should begin an index."""
    return Change(Shape("update", table, tuple(key), tuple(columns)), rows)


def deletion(table: sa.Table, key: Sequence[str], rows: Rows) -> Change:
    """Delete the rows that have these values of `key`, which should begin an index."""
    return Change(Shape("delete", table, tuple(key), ()), rows)


Changes: TypeAlias = dict[Shape, list[Sequence[Any]]]


def by_shape(attachments: Sequence[Attachment]) -> Changes:
    """Merged, so that a write's SQL does not depend on how many attachments it has."""
    changes: Changes = {}
    for each in attachments:
        if not isinstance(each, Change):
            raise ArgumentError(f"a {type(each).__name__} is not an attachment made by this checkpointer's extensions")
        if each.rows:
            changes.setdefault(each.shape, []).extend(each.rows)
    return changes
