"""Which of a thread's inputs wait, and what became of the others. The row's details say the first."""

from collections.abc import AsyncIterator
from typing import Final, NamedTuple

from pydantic_core import from_json, to_json

from ilmek.errors import LimitError
from ilmek.storage.commits import required, retrying
from ilmek.storage.details import details_of, with_details
from ilmek.storage.extensions import Attachment
from ilmek.storage.mail.extensions import InputRow, WaitingInputs
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow

# An input's outcome is one of these, or the status in which its work ended: "done" or "cancelled".
DROPPED: Final = "dropped"
SET_ASIDE: Final = "set aside"

_PAGE = 100
_MOST_PUT_OFF = 100  # they are kept on the thread's row

Change = tuple[ThreadRow, list[Attachment]]
"""A row, and what must commit with it."""


class StoredInput(NamedTuple):
    """The `value` of an `InputRow`."""

    version: int  # of the graph that validated it
    writes: str
    by: str | None

    def dump(self) -> str:
        return to_json(tuple(self)).decode()

    @classmethod
    def load(cls, text: str) -> "StoredInput":
        return cls(*from_json(text)[: len(cls._fields)])


def inputs_of(port: Port) -> WaitingInputs:
    return required(port, WaitingInputs, 'if_busy="enqueue" or "stop"')


def waiting_numbers(row: ThreadRow) -> range:
    end = details_of(row).get("inputs", 0) + 1
    return range(end - details_of(row).get("waiting", 0), end)


def is_unsettled(row: ThreadRow, number: int) -> bool:
    return number in waiting_numbers(row) or number == details_of(row).get("turn")


def adding(port: Port, row: ThreadRow, stored: StoredInput, request_id: str | None, now: int) -> Change:
    numbers = waiting_numbers(row)
    addition = inputs_of(port).adding(row.uid, InputRow(numbers.stop, request_id, stored.dump(), now))
    return with_details(row, inputs=numbers.stop, waiting=len(numbers) + 1), [addition]


def putting_off(row: ThreadRow, until: int) -> ThreadRow:
    """Hold the latest input back from workers."""
    numbers = waiting_numbers(row)
    put_off = [each for each in details_of(row).get("put_off", ()) if each[0] in numbers]
    if len(put_off) >= _MOST_PUT_OFF:
        raise LimitError(
            f'thread "{row.thread_id}" already has {_MOST_PUT_OFF} inputs that wait with a delay, which is the limit; '
            "give later work a thread of its own"
        )
    return with_details(row, put_off=[*put_off, [numbers[-1], until]])


def next_input_at(row: ThreadRow) -> int | None:
    """When workers may begin the first waiting input, if it was put off."""
    return next((at for number, at in details_of(row).get("put_off", ()) if number == waiting_numbers(row).start), None)


def ending_turn(port: Port, row: ThreadRow, outcome: str, checkpoint: int | None) -> Change:
    """The unfinished work is over. If it was an input's that had waited, its caller may want to know how it ended."""
    if (turn := details_of(row).get("turn")) is None:
        return row, []
    return with_details(row, turn=0), [inputs_of(port).settling(row.uid, [turn], outcome, checkpoint)]


def dropping_inputs(port: Port, row: ThreadRow, checkpoint: int) -> Change:
    """For `cancel`."""
    row, attachments = ending_turn(port, row, "cancelled", checkpoint)
    if numbers := waiting_numbers(row):
        return with_details(row, waiting=0, put_off=[]), [
            *attachments,
            inputs_of(port).settling(row.uid, numbers, DROPPED, None),
        ]
    return row, attachments


async def read_input(port: Port, row: ThreadRow, number: int) -> InputRow | None:
    rows = await retrying(port, inputs_of(port).read_inputs, row.uid, first=number, limit=1)
    return rows[0] if rows and rows[0].number == number else None


async def every_input(port: Port, row: ThreadRow, first: int) -> AsyncIterator[InputRow]:
    while page := await retrying(port, inputs_of(port).read_inputs, row.uid, first=first, limit=_PAGE):
        for each in page:
            yield each
        first = page[-1].number + 1


async def prune_inputs(port: Port, row: ThreadRow) -> None:
    """Only of a finished thread: while one is busy, a caller may be about to ask how its input ended."""
    if (last := details_of(row).get("inputs")) and row.status in ("done", "cancelled"):
        await retrying(port, inputs_of(port).drop_inputs, row.uid, last=last)
