"""What the author of a backend needs beside `ilmek.Checkpointer`: the rows that cross the port, and one error."""

from ilmek.storage.port import TransientStorageError
from ilmek.storage.rows import CheckpointRow, EntryRow, Loaded, PauseRow, ThreadRow, Transition

__all__ = ["CheckpointRow", "EntryRow", "Loaded", "PauseRow", "ThreadRow", "TransientStorageError", "Transition"]
