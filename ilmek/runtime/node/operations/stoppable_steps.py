"""Steps that a stop cuts short, such as a streamed reply."""

import asyncio
from typing import Any

from ilmek.runtime.node.operations.operation import CUT_SHORT
from ilmek.runtime.node.operations.steps import Step
from ilmek.storage.journal.paths import finishing_key


class StoppableStep(Step):
    must_finish = False
    _is_cut = False  # the stop has cancelled its function

    def is_cut_short(self) -> bool:
        """Always, unless it was no stoppable step on the pass in which it began."""
        return finishing_key(self.use.key) not in self.attempt.keys.entries

    async def _attempt_once(self) -> Any:
        use, cancelling = self.use, self._runner.cancelling()
        use.tokens, use.is_performing = [], False
        try:
            with self.attempt.run.stop.calling(self._cut):
                return await super()._attempt_once()
        except (Exception, asyncio.CancelledError):
            if not self._is_cut or self._runner.cancelling() > cancelling + 1 or not self.attempt.is_live:
                raise
            return CUT_SHORT
        finally:
            if self._is_cut:
                self._runner.uncancel()

    def _cut(self) -> None:
        if self.use.result is None and self.use.setback is None:
            self._is_cut = True
            self._runner.cancel()

    # A sync function goes on in its thread. The node does not wait for it, and its result is dropped.

    async def give_up_after(self, cancellation: asyncio.CancelledError, job: "asyncio.Task[Any]") -> None:
        if not self._is_cut:
            await super().give_up_after(cancellation, job)

    def _record_late(self, result: object) -> None:
        if not self._is_cut:
            super()._record_late(result)
