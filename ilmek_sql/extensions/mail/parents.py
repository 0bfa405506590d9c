"""A child's last write nudges its parent's row."""

import sqlalchemy as sa

from ilmek.storage.children.parents import NUDGED, Parents
from ilmek.storage.extensions import Attachment
from ilmek_sql.client import Client
from ilmek_sql.extensions.mail.deliveries import due_if_waiting, literal, stamps_after
from ilmek_sql.queries.changes import Change, Shape
from ilmek_sql.queries.statements import ONE, Expression, Statements


class SQLParents(Parents):
    def __init__(self, client: Client) -> None:
        self._client = client

    def nudging(self, uid: int) -> Attachment:
        return Change(Shape("update", self._client.sql.tables.threads, ("uid",), (), _nudged), [(uid,)])


def _nudged(sql: Statements) -> dict[str, Expression]:
    """With CASE and not WHERE, so that the row is locked even if it stays as it is."""
    threads = sql.tables.threads
    is_nudged = sa.func.substr(threads.c.stamps, ONE, sa.literal_column(f"{len(NUDGED)}")) == literal(NUDGED)
    return {
        "revision": sa.case((is_nudged, threads.c.revision), else_=threads.c.revision + ONE),
        "stamps": sa.case((is_nudged, threads.c.stamps), else_=stamps_after(sql, literal(NUDGED))),
        "due_at": due_if_waiting(sql),
    }
