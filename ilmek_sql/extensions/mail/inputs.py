"""Waiting inputs. Every change to them but their removal is an attachment of a transition."""

from collections.abc import Sequence

import sqlalchemy as sa

from ilmek.storage.extensions import Attachment
from ilmek.storage.mail.extensions import InputRow, WaitingInputs
from ilmek_sql.client import Client
from ilmek_sql.queries.changes import insertion, update
from ilmek_sql.queries.statements import ONE, Statements, number, text

_KEY = ("uid", "number")


class SQLInputs(WaitingInputs):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._table = client.sql.tables.inputs

    def adding(self, uid: int, row: InputRow) -> Attachment:
        return insertion(self._table, [(uid, *row)])

    def settling(self, uid: int, numbers: Sequence[int], outcome: str, checkpoint: int | None) -> Attachment:
        rows = [(uid, each, None, outcome, checkpoint) for each in numbers]
        return update(self._table, _KEY, ["value", "outcome", "checkpoint"], rows)

    def setting_aside(self, uid: int, number: int, outcome: str, reason: str) -> Attachment:
        return update(self._table, _KEY, ["outcome", "reason"], [(uid, number, outcome, reason)])

    async def read_inputs(self, uid: int, *, first: int, limit: int) -> Sequence[InputRow]:
        rows = await self._client.read({"uid": uid, "first": first, "limit": limit}, _from_number)
        return [self._client.encryption.open(InputRow._make(row), uid) for row in rows]

    async def find_input(self, uid: int, request_id: str) -> int | None:
        rows = await self._client.read({"uid": uid, "request": request_id}, _by_request)
        return rows[0][0] if rows else None

    async def drop_inputs(self, uid: int, *, last: int) -> None:
        await self._client.write({"uid": uid, "last": last}, _removal)


def _from_number(sql: Statements) -> sa.ClauseElement:
    inputs = sql.tables.inputs
    rows = sa.select(*(inputs.c[name] for name in InputRow._fields))
    later = rows.where(inputs.c.uid == number("uid"), inputs.c.number >= number("first"))
    return later.order_by(inputs.c.number).limit(number("limit"))


def _by_request(sql: Statements) -> sa.ClauseElement:
    inputs = sql.tables.inputs
    found = sa.select(inputs.c.number).where(inputs.c.uid == number("uid"), inputs.c.request_id == text("request"))
    return found.order_by(inputs.c.number.desc()).limit(ONE)


def _removal(sql: Statements) -> sa.ClauseElement:
    inputs = sql.tables.inputs
    spent = (inputs.c.number <= number("last"), inputs.c.value.is_(None))
    return inputs.delete().where(inputs.c.uid == number("uid"), *spent)
