"""Staging an input that must wait, and beginning its work when its turn has come."""

import logging

from ilmek.errors import IlmekError
from ilmek.logs import log
from ilmek.runtime.call.people import sign
from ilmek.runtime.node.failures.summaries import summary_of
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import entry_tasks
from ilmek.runtime.thread.mail.arrivals import look_for_mail, mail_of
from ilmek.runtime.thread.versions import check_version
from ilmek.state import Writes
from ilmek.storage.damage import reading
from ilmek.storage.details import details_of, with_details
from ilmek.storage.mail import inputs
from ilmek.storage.mail.extensions import InputRow
from ilmek.storage.mail.inputs import StoredInput, waiting_numbers

_LONGEST_REASON = 1_000


async def read_ahead(draft: Draft) -> None:
    """Read what continuing the thread needs besides its own rows, since a request does no I/O."""
    if draft.journal.mail_waits:
        await look_for_mail(draft)
    elif is_between_turns(draft) and draft.store is not None:
        mail_of(draft).next_input = await inputs.read_input(draft.store, draft.row, waiting_numbers(draft.row)[0])


def is_between_turns(draft: Draft) -> bool:
    return not draft.head.tasks and "waiting" in details_of(draft.row) and draft.fork is None


def add_input(draft: Draft, writes: Writes, options: Options) -> int:
    """Gives its number."""
    assert draft.store is not None
    stored = StoredInput(draft.head.graph.version, writes.dump(), options.by.id if options.by else None)
    draft.row, attachments = inputs.adding(draft.store, draft.row, stored, options.request_id, draft.now())
    draft.attachments += attachments
    return waiting_numbers(draft.row)[-1]


def end_turn(draft: Draft) -> None:
    """Call it before new input takes the place of the work before."""
    if "turn" in details_of(draft.row) and draft.store is not None:
        outcome = "cancelled" if draft.head.tasks or draft.fork is not None else "done"
        reached = draft.head.checkpoint.seq if draft.fork is None else draft.fork.seq - 1  # on its own branch
        draft.row, attachments = inputs.ending_turn(draft.store, draft.row, outcome, reached)
        draft.attachments += attachments


def begin_next_input(draft: Draft) -> None:
    """One that no longer folds is set aside, which leaves the run with no task."""
    row, head, given = draft.row, draft.head, mail_of(draft).next_input
    draft.row = with_details(row, waiting=len(waiting_numbers(row)) - 1)
    if given is None or given.value is None:  # it has ended since the row was read, so this write will be refused
        return
    with reading(row.thread_id):
        stored = StoredInput.load(given.value)
    check_version(head.graph, row.thread_id, stored.version)
    end_turn(draft)
    schema = head.graph._schema
    try:
        values, delta = schema.fold(head.values, [schema.load_writes(stored.writes, None)])
    except Exception as error:  # whatever a reducer raises, the inputs behind this one must not be stuck
        _set_aside(draft, given, error)
        return
    draft.begin_superstep(values, delta, entry_tasks(head, values))
    draft.row = with_details(draft.row, turn=given.number)._replace(request_id=given.request_id)
    if stored.by is not None:
        sign(draft, stored.by, "run")


def _set_aside(draft: Draft, given: InputRow, error: Exception) -> None:
    assert draft.store is not None
    row, reason = draft.row, summary_of(error)[:_LONGEST_REASON]
    draft.attachments.append(
        inputs.inputs_of(draft.store).setting_aside(row.uid, given.number, inputs.SET_ASIDE, reason)
    )
    message = "waiting input %d no longer folds (%s), and is set aside; `ilmek show` says why"
    log(logging.WARNING, message, given.number, type(error).__name__, thread_id=row.thread_id)


async def unfit_inputs(draft: Draft) -> list[str]:
    """A sentence for each waiting input that this code cannot read. Whether it folds depends on the state to come."""
    problems: list[str] = []
    if (numbers := waiting_numbers(draft.row)) and draft.store is not None:
        async for given in inputs.every_input(draft.store, draft.row, numbers[0]):
            try:
                if given.value is not None:
                    draft.head.graph._schema.load_writes(StoredInput.load(given.value).writes, None)
            except IlmekError as error:
                problems.append(f"waiting input {given.number} would be set aside: {error}")
    return problems
