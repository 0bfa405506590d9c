"""How far each schedule has come. It is kept apart from the threads, so that deleting one repeats no tick."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from ilmek.storage.extensions import Extension
from ilmek.storage.rows import CheckpointRow, ThreadRow


class Ticks(Extension):
    """A time for each schedule: that of its last tick, or when it was first seen."""

    description = "the ticks of schedules"

    @abstractmethod
    async def read_ticks(self, schedules: Sequence[str]) -> tuple[int, Mapping[str, int]]:
        """The time, and those of these schedules that exist."""

    @abstractmethod
    async def write_schedule(self, schedule: str) -> None:
        """Make it with the present time, unless it exists."""

    @abstractmethod
    async def write_tick(self, schedule: str, tick: int, thread: ThreadRow, checkpoint: CheckpointRow) -> None:
        """If the schedule's time is before `tick`, move it there and create this thread, unless its id is taken."""
