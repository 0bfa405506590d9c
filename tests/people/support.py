"""A tap that also offers the storage that labels and assignees need."""

from ilmek.storage import Attachments, DetailedRows, PauseRecords, Tags
from tests.faults.tap import Tap


class _TappedAttachments(Attachments):
    def __init__(self, tap):
        self._tap = Tap(tap.backend, tap.hook)
        self._owner, self._tap.backend = tap, tap.backend.extension(Attachments)

    async def write_transition(self, *args):
        if self._owner.dead:
            self._owner.die()
        return await self._tap.write_transition(*args)

    async def write_append(self, *args):
        raise AssertionError("tags change only with a transition")


class TagTap(Tap):
    def extensions(self):
        return [_TappedAttachments(self), *map(self.backend.extension, (DetailedRows, Tags, PauseRecords))]
