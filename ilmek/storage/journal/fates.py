"""What became of a pause, read from the entries of its superstep. It is how a late answer is told why."""

import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from ilmek.errors import ResumeReason
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.fold import Journal
from ilmek.storage.journal.paths import Address, call_path, with_callers
from ilmek.storage.journal.waits import Wait
from ilmek.storage.rows import EntryRow

_TOKEN = re.compile("(?:[0-9a-f]{24}(?P<uid>[0-7][0-9a-f]{15})|[0-9a-f]{32})(?P<scope>[0-9a-f]{8})")


class Fate(NamedTuple):
    reason: ResumeReason | None  # `None` while nothing has closed it
    was_heard: bool = False  # a live run gave the answer to its node
    is_cut_off: bool = False  # its subgraph has been given up


def new_tokens(count: int, uid: int, scope: int) -> list[str]:
    """Sorted, because the inbox orders the pauses of one instant by token, and should show them in task order.

    Each ends with its thread's uid and its superstep's scope, so that a spent one is found with no index of its own.
    """
    return sorted(f"{secrets.token_hex(12)}{uid:016x}{scope:08x}" for _ in range(count))


def scope_of(name: object) -> int | None:
    """The scope that a token ends with. `None` for a pause's id, and for a token of the first release."""
    match = _TOKEN.fullmatch(name) if isinstance(name, str) else None
    return int(match["scope"], 16) if match else None


def uid_of(token: str) -> int | None:
    """`None` for a token that older code made."""
    match = _TOKEN.fullmatch(token)
    return int(match["uid"], 16) if match and match["uid"] else None


def fate_of(rows: Iterable[EntryRow], name: object) -> Fate | None:
    """The fate of the latest pause with this token or id, or of any if `name` is `None`. `None` if there was none."""
    place, fate = None, None
    for row in rows:
        kind, is_same = row.kind.removesuffix("+"), place == (row.scope, row.task, row.key)
        if kind == kinds.PAUSE:
            wait = Wait.load(Entry.load(row).value)
            if name in (None, wait.token, wait.id):
                place, fate = (row.scope, row.task, row.key), Fate(None)
            elif is_same:  # another question has its key now
                place, fate = None, Fate("withdrawn")
        elif is_same and fate is not None:
            if kind in (kinds.WITHDRAWN, kinds.FORGOTTEN, kinds.STOPPED):
                place, fate = None, Fate("withdrawn")
            elif kind == kinds.HEARD:
                fate = fate._replace(was_heard=True)
            elif fate.reason is None and kind in (kinds.ANSWER, kinds.TIMEOUT):
                fate = Fate("answered" if kind == kinds.ANSWER else "expired")
        elif kind == kinds.ABANDONED and place and fate and place[0] == row.scope and _is_in(place[1], row):
            fate = fate._replace(is_cut_off=True)
    return fate


def has_lost(journal: Journal, address: Address) -> bool:
    """Whether an answer that was stored before this run has lost a race, by itself or with its subgraph."""
    task, entry = address[0], journal.get(*address)
    outer = (each for caller in with_callers(task)[:-1] for each in journal.tasks.get(caller, {}).values())
    is_cut_off = any(each.details.get("unentered") and _is_in(task, each) for each in outer)
    return is_cut_off or (entry is not None and entry.kind == kinds.WITHDRAWN)


def _is_in(task: str, call: Entry | EntryRow) -> bool:
    return task.startswith(call_path(call.task, call.key) + "/")
