"""What the public calls give back, under the name that the first release had."""

from ilmek.storage.shown.results import Result, Snapshot, Thread, later

__all__ = ["Result", "Snapshot", "Thread", "later"]

for _kind in (Result, Snapshot, Thread):
    _kind.__module__ = __name__  # which pickles hold
