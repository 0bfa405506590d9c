"""What the author of a backend needs beside `ilmek.Checkpointer`: the port's rows, its extensions, and one error."""

from ilmek.storage.children.parents import Parents
from ilmek.storage.details import DetailedRow, DetailedRows
from ilmek.storage.extensions import Attachment, Attachments, Extension, JournalTails
from ilmek.storage.mail.extensions import Delivery, InputRow, Mailboxes, SignalRow, WaitingInputs
from ilmek.storage.people.records import PauseRecords
from ilmek.storage.people.tags import TagQuery, TagRow, Tags
from ilmek.storage.port import TransientStorageError
from ilmek.storage.queue.claims import Ceiling, ClaimRow, Claims, LaneRow, Order, UsageRow
from ilmek.storage.queue.ticks import Ticks
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, PauseRow, ThreadRow, Transition
from ilmek.storage.stopping.batches import RowBatches
from ilmek.storage.streams.port import EventBatch, EventPage, EventRow, StoredEvents
from ilmek.storage.upkeep.backlog import BacklogRow, Backlogs
from ilmek.storage.upkeep.stats import CountRow, Counts

__all__ = [
    "Attachment",
    "Attachments",
    "BacklogRow",
    "Backlogs",
    "Ceiling",
    "CheckpointRow",
    "ClaimRow",
    "Claims",
    "CountRow",
    "Counts",
    "Delivery",
    "DetailedRow",
    "DetailedRows",
    "EntryRow",
    "EventBatch",
    "EventPage",
    "EventRow",
    "Extension",
    "InputRow",
    "JournalTails",
    "LaneRow",
    "Loaded",
    "Mailboxes",
    "Order",
    "Parents",
    "PauseRecords",
    "PauseRow",
    "RowBatches",
    "SignalRow",
    "StoredEvents",
    "TagQuery",
    "TagRow",
    "Tags",
    "ThreadRow",
    "Ticks",
    "TransientStorageError",
    "Transition",
    "UsageRow",
    "WaitingInputs",
]
