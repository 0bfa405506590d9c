"""Which failures and give-ups are kept for the next replay, and which are forgotten and so tried again.

One that the node has moved on from is kept. It is committed before the next effect begins, since that effect may
be its fallback. One that ends the node, or that no other operation follows, is forgotten.
"""

import logging
from collections.abc import Collection

from ilmek.errors import TerminalError
from ilmek.runtime.node.failures.records import dump_failure
from ilmek.runtime.node.failures.summaries import carried_by
from ilmek.runtime.node.replay.keys import Keys, KeyUse, Setback
from ilmek.runtime.node.replay.pace import Pace
from ilmek.runtime.scope.scopes import Halt, TaskScope
from ilmek.runtime.thread.waits import close_waits_under
from ilmek.storage.journal import kinds
from ilmek.storage.journal.dropping import warn_of_dropped_work
from ilmek.storage.journal.entries import Details, Entry
from ilmek.storage.journal.paths import backoff_key, call_path, put_off_key, wakeup_key


class Setbacks:
    __slots__ = ("_draft", "_handler_steps", "_keys", "_task", "_unrecorded", "added", "pace", "stored")
    pace: Pace  # set before any setback that the clock causes

    def __init__(self, task: TaskScope, keys: Keys) -> None:
        self._task = task
        self._draft = task.run.draft
        self._keys = keys
        self._unrecorded: dict[int, KeyUse] = {}
        self._handler_steps: dict[str, str] | None = None
        self.added = self.stored = 0  # how many there have been, and how many of those need no commit any more

    def add(self, use: KeyUse, setback: Setback) -> None:
        use.setback = setback
        self._unrecorded[use.index] = use
        self.added += 1

    async def commit(self) -> None:
        """Commit those that the node has moved on from, with all else that is staged."""
        added = self.added
        self.record()
        await self._task.run.writer.flush()
        self.stored = added

    def warn_of_handler(self, key: str) -> None:
        """Warn if `key` failed before, was forgotten, and the handler of that failure completed a step."""
        task = self._task
        if self._handler_steps is None:
            self._handler_steps = {}
            for later, entry in self._keys.entries.items():
                failed = self._draft.journal.exempt.get((task.path, later), {}).get("after")
                if failed and entry.kind in kinds.COMPLETED_KINDS:
                    self._handler_steps.setdefault(failed, later)
        if done := self._handler_steps.pop(key, None):
            message = (
                'trying "%s" again, although the handler of its failure completed "%s"; '
                "if that undid earlier steps, use ctx.saga, which never goes forward after an undo"
            )
            task.run.log(logging.WARNING, message, key, done, node=task.node.name)

    def record(self) -> None:
        """Stage those that the node has moved on from."""
        if not self._unrecorded:
            return
        for use in self._unrecorded.values():
            if use.setback is not None:
                self._record(use, use.setback)
        self._unrecorded.clear()

    def drop_latest_give_ups(self) -> None:
        """Do not record the give-ups that came after the node last made an operation."""
        for use in list(self._unrecorded.values()):
            setback = use.setback
            if setback and setback.kind != kinds.FAILURE and setback.followed_from >= len(self._keys.uses):
                del self._unrecorded[use.index]

    def record_late_result(self, use: KeyUse, kind: str, text: str) -> None:
        """A sync function has finished after its step was cancelled."""
        entry = self._keys.entries.get(use.key)
        if entry is not None and entry.kind == kinds.ABANDONED:
            self._draft.record(entry.task, use.key, entry.kind, text, {**entry.details, "result": kind})
        else:
            self._draft.record(self._task.path, use.key, kind, text, {"call": use.step})

    def _record(self, use: KeyUse, setback: Setback) -> None:
        draft, path, value = self._draft, self._task.path, "null"
        key = put_off_key(use.key) if setback.kind == kinds.WOKE else use.key
        details = setback.details.copy()
        if details.get("timed") or "times" in details:
            details["times"] = self.pace.times_for(key)
        if setback.kind == kinds.WOKE:
            draft.record(path, key, kinds.WOKE, details=details)
            return
        details["rank"] = setback.rank
        if use.digests:
            details["call"] = use.digests
        if use.subgraph and use.halt is None and use.entry is not None and use.entry.kind == kinds.CALL:
            details["unentered"] = True
        previous = self._keys.entries.get(use.key)
        if setback.kind == kinds.FAILURE:
            value = dump_failure(setback.error)
        elif use.result is not None:
            details["result"], value = use.result
        elif previous is not None and previous.kind in kinds.RESULT_KINDS:  # given up before its turn on replay
            details["result"], value = previous.kind, previous.value
        elif previous is not None and "result" in previous.details:
            details["result"], value = previous.details["result"], previous.value
        draft.record(path, use.key, setback.kind, value, details)
        if setback.kind in kinds.GIVEN_UP_KINDS and not self._keys.keeps_its_place(use.key):  # it has a new one
            draft.record(path, use.key, kinds.EXEMPT, details={**draft.journal.exempt[path, use.key], "in_order": True})
        if previous is not None and previous.kind == kinds.RETRYING:
            self._forget_backoffs(previous)
        elif previous is not None and previous.kind == kinds.CALL:
            close_waits_under(draft, call := call_path(path, use.key))
            warn_of_dropped_work(draft.journal, draft.row.thread_id, f'giving up call "{use.key}"', call + "/")

    def conclude(self, error: BaseException | None, unasked: list[str]) -> None:
        """Keep or forget each setback, now that the node has returned or raised `error`."""
        uses = [use for use in self._keys.uses if use.setback is not None]
        if not uses:
            return
        escaped = carried_by(error) if error else {}
        if self._keys.violation:  # leave the journal as it is, so that fixed code can replay it
            forgotten = list(self._unrecorded.values())
        elif any(isinstance(each, TerminalError) for each in escaped.values()):
            # Only failed subgraph calls are forgotten: the subgraph keeps the failure, where it can be repaired.
            forgotten = [use for use in uses if _is_call(use) and id(use.raised) in escaped]
        else:
            forgotten = self._forgotten(escaped, error is None, bool(unasked))
        for use in forgotten:
            self._unrecorded.pop(use.index, None)
        self.record()
        if forgotten:
            forgotten.sort(key=lambda use: use.index)
            parted = min(use.setback.rank for use in forgotten if use.setback)
            self._exempt_later(forgotten, escaped, unasked, parted)
            for use in forgotten:
                self._forget(use)
            self._forget_wakeups(forgotten, parted)

    def _forgotten(self, escaped: dict[int, BaseException], has_returned: bool, has_unasked: bool) -> list[KeyUse]:
        uses, entries = self._keys.uses, self._keys.entries
        final_before = max((entry.seq for entry in entries.values() if entry.kind == kinds.UNDOING), default=0)
        went_on = [use for use in uses if (use.setback is None or _has_result(use)) and not use.is_dormant]
        last = went_on[-1].index if went_on else -1
        # A step begun while handling the error that escaped does not count as moving on from a give-up.
        last_outside_handlers = next((use.index for use in reversed(went_on) if not _handles(use, escaped)), -1)
        forgotten: list[tuple[KeyUse, Setback]] = []
        kept: list[tuple[KeyUse, Setback]] = []
        for use in uses:
            if (setback := use.setback) is None or setback.rank < final_before:
                continue
            if isinstance(setback.error, TerminalError):
                continue
            is_recorded = use.index not in self._unrecorded
            was_replayed = is_recorded if _has_result(use) else use.entry is not None and use.entry.kind == setback.kind
            if setback.is_deliberate:
                is_followed = is_recorded or was_replayed or has_returned
            else:
                is_followed = (
                    last if setback.kind == kinds.FAILURE else last_outside_handlers
                ) >= setback.followed_from
            # Entries that this attempt did not reach may be the ones that followed a replayed setback.
            may_be_followed = has_unasked and was_replayed
            is_kept = id(setback.error) not in escaped and (is_followed or may_be_followed)
            (kept if is_kept else forgotten).append((use, setback))
        return _with_consequences(forgotten, kept, escaped)

    def _exempt_later(
        self, forgotten: list[KeyUse], escaped: dict[int, BaseException], unasked: list[str], parted: int
    ) -> None:
        """Exempt from strict mode all after the first forgotten operation, since the next pass may differ there.

        `parted` is the rank of the first forgotten outcome. Up to that, the next pass sees the same.
        """
        keys, path, gone = self._keys, self._task.path, {use.key for use in forgotten if not _has_result(use)}
        causes = [(use, use.setback) for use in forgotten if use.setback and id(use.setback.error) in escaped]
        for use in keys.uses[forgotten[0].index :]:
            if use.key in keys.entries and use.key not in gone:
                details = _handler_details(use, causes)
                if use.setback is not None and use.setback.kind != kinds.FAILURE and use.setback.rank < parted:
                    details["in_order"] = True
                if details or keys.keeps_its_place(use.key):
                    self._draft.record(path, use.key, kinds.EXEMPT, details=details)
        for key in unasked if any(use.entry for use in forgotten) else ():
            if not keys.is_exempt(key):
                self._draft.record(path, key, kinds.EXEMPT)

    def _forget(self, use: KeyUse) -> None:
        draft, path, entry = self._draft, self._task.path, self._keys.entries.get(use.key)
        if _has_result(use):
            if put_off_key(use.key) in self._keys.entries:
                draft.record(path, put_off_key(use.key), kinds.FORGOTTEN)
            return
        if _is_call(use) and use.setback is not None and use.setback.kind == kinds.FAILURE:
            self._task.left_waiting = self._task.left_waiting or Halt()
            self._task.left_waiting.absorb(use.halt or Halt())
        if entry is None:
            return
        if result := entry.details.get("result"):  # the effect has happened, so it must not happen again
            draft.record(path, use.key, result, entry.value, {"call": use.step})
        elif entry.kind in (kinds.FAILURE, kinds.RETRYING, *kinds.GIVEN_UP_KINDS):
            draft.record(path, use.key, kinds.FORGOTTEN)
            self._forget_backoffs(entry)
            return
        # A subgraph keeps its place, and a pause its token, for the pass that asks for it again.
        draft.record(path, use.key, kinds.EXEMPT)

    def _forget_wakeups(self, forgotten: list[KeyUse], parted: int) -> None:
        """Those after `parted`, and those that led straight to a forgotten give-up.

        Such a one would hold back the result of the step that is tried again, until the node gave it up once more.
        """
        entries, uses = list(self._keys.entries.values()), self._keys.uses
        if not (wakeups := [entry for entry in entries if entry.kind == kinds.WOKE]):
            return
        given_up = (use.index for use in forgotten if use.setback and use.setback.kind != kinds.FAILURE)
        during = {wakeup_key(use.key) for use in uses[min(given_up, default=len(uses)) + 1 :]}
        ranks = [entry.rank[0] for entry in entries if entry.kind != kinds.WOKE]
        for call in (call_path(entry.task, entry.key) for entry in entries if entry.kind == kinds.CALL):
            ranks += (checkpoint.seq for checkpoint in self._draft.journal.tasks.get(call, {}).values())
        last_kept = max((rank for rank in ranks if rank < parted), default=0)
        for entry in wakeups:
            if entry.rank[0] > (last_kept if entry.key in during else parted):
                self._draft.record(entry.task, entry.key, kinds.FORGOTTEN)

    def _forget_backoffs(self, retrying: Entry) -> None:
        for attempts in range(1, retrying.details.get("attempts", 0) + 1):
            if (key := backoff_key(retrying.key, attempts)) in self._keys.entries:
                self._draft.record(retrying.task, key, kinds.FORGOTTEN)


def _with_consequences(
    forgotten: list[tuple[KeyUse, Setback]], kept: list[tuple[KeyUse, Setback]], escaped: Collection[int]
) -> list[KeyUse]:
    """A give-up that is kept must happen again on replay, so it cannot outlast a setback that may have led to it."""
    prompted = [
        (use, setback)
        for use, setback in forgotten + kept
        if setback.kind != kinds.FAILURE and not setback.details.get("timed")
    ]

    def caused_by(causes: list[Setback]) -> set[KeyUse]:
        return {use for use, give_up in prompted if any(_precedes(cause, use, give_up) for cause in causes)}

    # Leaving a race is moving on from what the node caught in it, unless the race itself will be run again.
    doomed = caused_by([setback for _, setback in forgotten if id(setback.error) in escaped])
    standing = {use for use, setback in kept if setback.is_deliberate} - doomed
    losers = [(use, setback) for use, setback in prompted if use in standing]
    gone = {
        use: cause
        for use, cause in forgotten
        if id(cause.error) in escaped or not any(_precedes(cause, *loser) for loser in losers)
    }
    return list(gone.keys() | caused_by(list(gone.values())))


def _precedes(cause: Setback, use: KeyUse, give_up: Setback) -> bool:
    """Whether the operation was in flight when `cause` came, and was given up after it."""
    return use.index < cause.followed_from and give_up.rank > cause.rank


def _has_result(use: KeyUse) -> bool:
    """Whether its setback is only a timeout that fired while its result waited for its turn."""
    return use.setback is not None and use.setback.kind == kinds.WOKE


def _is_call(use: KeyUse) -> bool:
    """Whether it is a subgraph call, given that it is not a wait. Only steps have digests in `use.step`."""
    return not use.step and use.halt is not None


def _handles(use: KeyUse, errors: Collection[int]) -> bool:
    return use.handling is not None and any(each in errors for each in carried_by(use.handling))


def _handler_details(use: KeyUse, causes: list[tuple[KeyUse, Setback]]) -> Details:
    """Which escaped setback this operation followed, if any, and whether it was made in that one's handler."""
    earlier = [(failed, setback) for failed, setback in causes if use.index >= setback.followed_from]
    handled = carried_by(use.handling) if use.handling and earlier else {}
    for failed, setback in earlier:
        if id(setback.error) in handled:
            return {"after": failed.key, "handles": True}
    return next((Details(after=failed.key) for failed, _ in earlier if failed.creator is use.creator), Details())
