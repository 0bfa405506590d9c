"""The tests that any `Checkpointer` must pass."""

from ilmek.testing.backlogs import BacklogsSuite
from ilmek.testing.batches import BatchesSuite
from ilmek.testing.details import DetailsSuite
from ilmek.testing.events import EventsSuite
from ilmek.testing.mail import MailboxesSuite, ParentsSuite, WaitingInputsSuite
from ilmek.testing.pause_records import PauseRecordsSuite
from ilmek.testing.port import PortSuite
from ilmek.testing.queue import QueueSuite
from ilmek.testing.tags import TagsSuite

__all__ = ["CheckpointerSuite"]


class CheckpointerSuite(
    PortSuite,
    DetailsSuite,
    EventsSuite,
    TagsSuite,
    BacklogsSuite,
    PauseRecordsSuite,
    BatchesSuite,
    MailboxesSuite,
    WaitingInputsSuite,
    QueueSuite,
    ParentsSuite,
):
    """Inherit from this in a pytest class, with a `checkpointer` fixture that gives an empty backend.

    The tests are coroutines, so they need pytest-asyncio in auto mode or the like. The lease must be 10 s or more.
    Those of an extension that the backend does not offer are skipped.
    """
