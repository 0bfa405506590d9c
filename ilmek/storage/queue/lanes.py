"""Lanes: the threads of a graph that have one priority, and the same values of the labels that it is limited by.

A claim looks at the first thread of each lane, so its cost does not depend on how many stand behind. A thread's lane is
only a guess by its last writer, whose code may have had other limits. A worker moves those that it finds misplaced.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

from ilmek.storage.details import details_of, with_details
from ilmek.storage.rows import ThreadRow
from ilmek.storage.status import FINISHED

HIGHEST_PRIORITY = 2**31 - 1

# These three sort ahead of every other lane, and the rest by falling priority.
PLAIN = ""  # priority 0 and no label that counts; also whatever code without lanes has written
ASIDE = "!aside"  # a worker could not run them, so they are tried before they are claimed again
LATER = "!later"  # not due when written; in lanes of their own, a claim would have to step over each


def priority_of(row: ThreadRow) -> int:
    return details_of(row).get("priority", 0)


def lane_of(row: ThreadRow, per: Sequence[str]) -> str:
    """Where the thread belongs once it is due, in a graph whose limits name these labels."""
    priority = priority_of(row)
    if not per:
        return f"{HIGHEST_PRIORITY - priority:08x}" if priority else PLAIN
    labels = details_of(row).get("labels", {})
    return f"{HIGHEST_PRIORITY - priority:08x}{digest(*((name, labels.get(name)) for name in per))}"


def in_lane(row: ThreadRow, per: Sequence[str]) -> ThreadRow:
    """The row as it should be written."""
    if row.status in FINISHED:
        return with_details(row, lane=PLAIN, priority=0)
    lane = lane_of(row, per)
    is_later = lane != PLAIN and row.status != "running" and row.due_at is not None and row.due_at > row.updated_at
    return with_details(row, lane=LATER if is_later else lane)


def written_lane(row: ThreadRow) -> str:
    """The lane that a transition puts the thread in."""
    return details_of(row).get("lane", PLAIN)


@lru_cache(maxsize=4096)
def digest(*parts: object) -> str:
    """Short enough for an index, whatever a user's text is. The parts are text, numbers and tuples of them."""
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
