"""Letting a parent of many continue for batches of its children, since each replay costs as much as it has children.

Nothing says what a node will do after a join, so every delay is bounded. It is short while the node acts on its joins,
and grows while the node only collects them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ilmek.runtime.thread.mail.children import children_among
from ilmek.storage.children.parents import ENDED
from ilmek.storage.journal import kinds
from ilmek.storage.journal.fold import Journal
from ilmek.storage.port import Port
from ilmek.storage.rows import ThreadRow

_MANY = 32
_FOR_MANY_JOINS, _FOR_EACH_CHILD = 5_000_000, 1_000_000  # microseconds
_ID = re.compile(r'"([0-9a-f-]{36})"')
_NO_ACT = frozenset({kinds.JOINING, kinds.JOINED, kinds.HALTED, kinds.RESULT})


class PutOff(NamedTuple):
    until: int
    awaited: str | None  # of the children that end well meanwhile, only this one need make the parent look


async def put_off(
    port: Port, parent: ThreadRow, journal: Journal, ended: Mapping[str, ThreadRow | None], now: int
) -> PutOff | None:
    """`ended` has the rows of the open joins' children that have ended. `None` means that they are given at once."""
    joins = [wait for wait in journal.mail_waits.values() if wait.child]
    done = [row.updated_at for row in ended.values() if row is not None and row.status == "done"]
    if not done or len(done) < len(ended) or any(wait.eager and wait.child in ended for wait in joins):
        return None
    first, to_come = min(done), {wait.child for wait in joins} - ended.keys()
    delay = _FOR_MANY_JOINS if len(joins) >= _MANY else 0
    is_racing = any(wait.eager for wait in joins)
    # Beside any other wait, a long delay could change which of them the node sees first.
    if len(joins) == len(journal.open) and not is_racing and (since := _collecting_since(journal)) is not None:
        size, unjoined = await _family(port, parent, journal)
        if size >= _MANY:
            to_come.update(row.thread_id for row in unjoined if row.status not in ENDED)
            delay = max(delay, min(first - since, size * _FOR_EACH_CHILD))
    if not to_come or first + delay <= now:
        return None
    # Ids are random, so in whatever order the children end, about half of them do before this one.
    return PutOff(first + delay, None if is_racing else min(to_come))


def _collecting_since(journal: Journal) -> int | None:
    """When the first child was given after which the thread has done nothing but join, if there is one."""
    entries = [entry for task in journal.tasks.values() for entry in task.values()]
    acted = max((entry.seq for entry in entries if entry.kind not in _NO_ACT), default=0)
    return min((entry.at for entry in entries if entry.kind == kinds.JOINED and entry.seq > acted), default=None)


async def _family(port: Port, parent: ThreadRow, journal: Journal) -> tuple[int, Sequence[ThreadRow]]:
    """How many children the superstep knows, and those that it spawned and has not waited for. A spawn is a step."""
    waited_for = {wait.child for wait in journal.asked.values() if wait.child}
    steps = (entry for task in journal.tasks.values() for entry in task.values() if entry.kind == kinds.STEP)
    others = {match[1] for entry in steps if (match := _ID.fullmatch(entry.value))} - waited_for
    rows = await children_among(port, parent, others) if len(waited_for) + len(others) >= _MANY else []
    return len(waited_for) + len(rows), rows
