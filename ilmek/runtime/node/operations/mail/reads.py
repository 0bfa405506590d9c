"""Reading the database in the middle of an operation."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ilmek.errors import StorageError
from ilmek.runtime.node.attempt import Attempt


@contextmanager
def losing_lease_on_error(attempt: Attempt) -> Iterator[None]:
    """A failed read ends the run as a failed write does. If the node caught it, a replay would take another path."""
    try:
        yield
    except StorageError as error:
        attempt.run.lease.lose(error)
        raise asyncio.CancelledError from error
