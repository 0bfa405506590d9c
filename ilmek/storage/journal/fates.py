"""What became of a pause, read from the entries of its superstep. It is how a late answer is told why."""

import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from ilmek.errors import ResumeReason
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.waits import Wait
from ilmek.storage.rows import EntryRow

_SCOPE_DIGITS = 8
_RANDOM_DIGITS = 32


class Fate(NamedTuple):
    reason: ResumeReason | None  # `None` while nothing has closed it
    was_heard: bool = False  # a live run gave the answer to its node


def new_tokens(count: int, scope: int) -> list[str]:
    """Sorted, because the inbox orders the pauses of one instant by token, and should show them in task order.

    Each ends with its superstep's scope, so that a spent one is found without reading the whole journal.
    """
    return sorted(f"{secrets.token_hex(_RANDOM_DIGITS // 2)}{scope:0{_SCOPE_DIGITS}x}" for _ in range(count))


def scope_of(name: object) -> int | None:
    """The scope that a token ends with. `None` for a pause's id, and for a token of the first release."""
    is_token = isinstance(name, str) and re.fullmatch(f"[0-9a-f]{{{_RANDOM_DIGITS + _SCOPE_DIGITS}}}", name)
    return int(str(name)[_RANDOM_DIGITS:], 16) if is_token else None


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
    return fate
