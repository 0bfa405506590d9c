"""Reading many threads' rows at once."""

from abc import abstractmethod
from collections.abc import Sequence

from ilmek.storage.extensions import Extension
from ilmek.storage.rows import ThreadRow


class RowBatches(Extension):
    """Lets a process look for stops of all its runs with one read. Without it, each has a read of its own."""

    description = "reads of many threads' rows"

    @abstractmethod
    async def read_rows(self, thread_ids: Sequence[str]) -> Sequence[ThreadRow]:
        """The rows of those that exist, in any order. There is at least one id, and none is repeated."""
