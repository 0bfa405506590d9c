"""A child's last write nudges its parent's row."""

from collections.abc import Mapping

import sqlalchemy as sa

from ilmek.storage.children.parents import NUDGED, Parents
from ilmek.storage.extensions import Attachment
from ilmek_sql.client import Client
from ilmek_sql.extensions.mail.deliveries import due_if_waiting, literal, stamps_after
from ilmek_sql.queries.changes import Change, Shape
from ilmek_sql.queries.statements import ONE, Expression, Statements

_AWAITED = '%"awaited":['  # a label cannot look like this, since its value is a string


class SQLParents(Parents):
    def __init__(self, client: Client) -> None:
        self._client = client

    def nudging(self, uid: int, done: str | None = None) -> Attachment:
        # A change's values go by the names of columns. This one is only read, as a pattern for the row's details.
        shape = Shape("update", self._client.sql.tables.threads, ("uid",), ("details",), _nudged)
        return Change(shape, [(uid, "%" if done is None else f'{_AWAITED}"{done}"]%')])


def _nudged(sql: Statements, given: Mapping[str, Expression]) -> dict[str, Expression]:
    """With CASE and not WHERE, so that the row is locked even if it stays as it is."""
    threads = sql.tables.threads
    is_nudged = sa.func.substr(threads.c.stamps, ONE, sa.literal_column(f"{len(NUDGED)}")) == literal(NUDGED)
    details = threads.c.details
    awaits_another = sa.and_(details.like(literal(f"{_AWAITED}%")), details.not_like(given["details"]))
    return {
        "details": details,
        "revision": sa.case((is_nudged, threads.c.revision), else_=threads.c.revision + ONE),
        "stamps": sa.case((is_nudged, threads.c.stamps), else_=stamps_after(sql, literal(NUDGED))),
        "due_at": sa.case((awaits_another, threads.c.due_at), else_=due_if_waiting(sql)),
    }
