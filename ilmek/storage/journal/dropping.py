"""Saying which undos and signals are lost when an unfinished superstep is dropped."""

import logging
from collections.abc import Iterable, Sequence

from ilmek.logs import log
from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address

_NAMED = 20


def name_undos(addresses: Sequence[Address]) -> str:
    return ", ".join(f'"{key}" of task "{task}"' for task, key in addresses)


def warn_of_dropped_work(journal: Journal, thread_id: str, cause: str, within: str = "") -> None:
    """Only for the tasks whose paths begin with `within`."""
    if not journal.tasks:
        return
    if left := [address for address in journal.undos_left() if address[0].startswith(within)]:
        log(logging.WARNING, "%s dropped undos that have not run: %s", cause, name_undos(left), thread_id=thread_id)
    warn_of_spent_signals(journal, thread_id, cause, (task for task in journal.tasks if task.startswith(within)))


def warn_of_spent_signals(journal: Journal, thread_id: str, cause: str, tasks: Iterable[str]) -> None:
    spent = [
        (task, key)
        for task in tasks
        for key, entry in journal.tasks.get(task, {}).items()
        if entry.kind == kinds.SIGNAL or (entry.kind == kinds.DRAINED and entry.value != "[]")
        if (task, key) not in journal.held
    ]
    if spent:
        message = "%s dropped work that had taken signals, which stay spent: %s"
        more = f" and {len(spent) - _NAMED:,} more" if len(spent) > _NAMED else ""
        log(logging.WARNING, message, cause, name_undos(spent[:_NAMED]) + more, thread_id=thread_id)
