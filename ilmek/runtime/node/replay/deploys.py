"""Noticing that a deploy has moved a step or changed a question, before an effect is repeated or an answer misused.

Both begin as a suspicion. A dry pass settles it: the node runs again with the suspect given the old record, and what
that pass asks for shows whether the code still has the old call.
"""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ilmek.runtime.node.replay.arguments import Digests
from ilmek.runtime.node.replay.code import Asker
from ilmek.runtime.node.replay.helpers import helpers_of
from ilmek.runtime.node.replay.keys import Keys, KeyUse
from ilmek.runtime.scope.scopes import TaskScope
from ilmek.storage.journal import kinds
from ilmek.storage.journal.entries import Entry
from ilmek.storage.journal.waits import Wait

_MOST_GUESSES = 20  # a loop may be waiting for a result that no guess gives


class Suspect(NamedTuple):
    """A step or a subgraph call with no record, and the records of the same call that nothing has asked for."""

    key: str
    twins: list[Entry]  # entries with the same function and arguments
    asker: Asker
    is_subgraph: bool


class Changed(NamedTuple):
    """A recorded pause whose payload and asking code have both changed."""

    key: str
    shown: Wait
    payload: Any
    asker: Asker
    followers: list[str]  # the keys recorded after its answer


class Deploys:
    """One attempt's suspect steps and changed questions. Call the `judge` methods on a finished dry pass's."""

    def __init__(self, task: TaskScope, keys: Keys) -> None:
        self._task = task
        self._keys = keys
        self._by_call: dict[str, list[Entry]] | None = None
        self.suspects: dict[str, Suspect] = {}
        self.changed: dict[str, Changed] = {}
        self.payloads: dict[str, Any] = {}
        # Set only in a dry pass.
        self.guesses = 0  # operations with no record that were given `None`
        self.has_returned = False
        self.may_ask_more = True  # it raised, or had branches that may not have come as far as they can

    def may_guess(self) -> bool:
        """Whether a dry pass goes past an operation with no record, giving it `None`, to reach records beyond it."""
        keys = self._keys
        if self.guesses >= _MOST_GUESSES or all(map(keys.is_exempt, keys.unasked())):
            return False
        self.guesses += 1
        return True

    @property
    def _has_ended(self) -> bool:
        """Whether the node returned with no guess. After one, it may return earlier than the real pass would."""
        return self.has_returned and not self.guesses

    def note_recorded(self, use: KeyUse, entry: Entry) -> None:
        if entry.details.get("call", use.step) != use.step and _digests(entry).call != Digests.load(use.step).call:
            self._warn(
                'step "%s" was recorded with another function or other arguments, and gives that record', use.key
            )

    def suspect(self, use: KeyUse, asker: Asker) -> Suspect | None:
        call = Digests.load(use.digests).call
        if not self._task.run.options.strict or call.startswith("~"):
            return None
        if self._by_call is None:
            self._by_call = {}
            for entry in self._keys.entries.values():
                if "call" in entry.details and not self._keys.is_exempt(entry.key):
                    self._by_call.setdefault(_digests(entry).call, []).append(entry)
        if twins := self._by_call.get(call):
            twins[:] = [entry for entry in twins if not self._is_claimed(entry)]
        return Suspect(use.key, twins[:], asker, not use.step) if twins else None

    def _is_claimed(self, entry: Entry) -> bool:
        use = self._keys.asked.get(entry.key)
        return use is not None and Digests.load(use.digests).call == _digests(entry).call

    def needs_dry_pass(self, suspect: Suspect) -> bool:
        """False if this attempt has used each twin's key, and can tell by itself that the step has not moved."""
        return any(twin.key not in self._keys.asked or self._has_moved(suspect, twin) for twin in suspect.twins)

    def without_chance_twins(self, suspect: Suspect, dry: "Deploys") -> Suspect:
        """Under unchanged code, a key whose arguments differ from one pass to the next is a twin only by chance."""

        def is_by_chance(twin: Entry) -> bool:
            here, there = self._keys.asked.get(twin.key), dry._keys.asked.get(twin.key)
            varies = here is not None and there is not None and here.digests != there.digests
            return varies and suspect.asker.is_same_code(_digests(twin).code)

        return suspect._replace(twins=[twin for twin in suspect.twins if not is_by_chance(twin)])

    def judge_step(self, suspect: Suspect) -> str | None:
        """The message for a step that has moved, or `None` if it is a new step."""
        for twin in suspect.twins:
            if not self._is_claimed(twin) and self._has_moved(suspect, twin):
                repair = f'; or move the record with set_step "{suspect.key}" and forget_step "{twin.key}"'
                return (
                    f'would run "{suspect.key}", but the same call is recorded as "{twin.key}", which this code no '
                    "longer uses for it, so its effect would be repeated. Keep the old key, and give a new step a key "
                    f"of its own{'' if suspect.is_subgraph else repair}"
                )
        return None

    def _has_moved(self, suspect: Suspect, twin: Entry) -> bool:
        stored = _digests(twin).code
        is_unchanged = suspect.asker.is_same_code(stored)
        if twin.key in self._keys.asked:  # by another call; under unchanged code, arguments may match by chance
            return not is_unchanged or suspect.asker.is_same_place(stored)
        if is_unchanged:  # but the key may come from outside the code, and a slower branch may still ask for it
            return self._has_ended or not self.may_ask_more
        recorded = (use.entry for use in self._keys.uses if use.key not in self.suspects)
        went_past = any(entry is not None and entry.seq > twin.seq for entry in recorded)
        written = suspect.asker.keys | helpers_of(self._task.node.fn).keys
        return self._has_ended or went_past or twin.key.rpartition("#")[0] not in written

    def changed_question(self, use: KeyUse, payload: Any, asker: Asker) -> Changed | None:
        """`None` if the question is the same, or differs only as unchanged code makes it, such as by the time."""
        journal, path = self._task.run.draft.journal, self._task.path
        shown = journal.asked[path, use.key]
        if shown.payload == payload:
            return None
        if not shown.code or asker.is_same_code(shown.code):
            if use.entry is not None and use.entry.kind == kinds.ANSWER:
                self._warn('pause "%s" has another payload than the one that was shown; its answer stands', use.key)
            return None
        answered = use.entry.seq if use.entry else journal.last
        followers = [
            key
            for key in self._keys.unasked()
            if journal.asked_seq.get((path, key), self._keys.entries[key].seq) > answered
        ]
        changed = self.changed[use.key] = Changed(use.key, shown, payload, asker, followers)
        return changed

    def judge_question(self, changed: Changed) -> str | None:
        """What is wrong, if the pause has taken the number of another question, and is not just reworded."""
        journal, path, keys = self._task.run.draft.journal, self._task.path, self._keys
        shown = {key: journal.asked[path, key].payload for key in keys.entries if (path, key) in journal.asked}
        old_is_asked_elsewhere = any(
            payload == changed.shown.payload and (key not in shown or shown[key] != payload)
            for key, payload in self.payloads.items()
        )
        new_was_asked_elsewhere = any(
            payload == changed.payload and (key not in self.payloads or self.payloads[key] != payload)
            for key, payload in shown.items()
        )
        missed = [key for key in changed.followers if key not in keys.asked and not keys.is_exempt(key)]
        others_changed = any(key in self.changed for key in changed.followers)
        if (
            old_is_asked_elsewhere
            or new_was_asked_elsewhere
            or (others_changed and changed.asker.has_more_questions(changed.shown.code))
            or (missed and (self._task.run.options.strict or not self._has_ended))
        ):
            return (
                f'asks another question as "{changed.key}" than the one that was answered and acted on, so it would '
                "get that answer. Give the new question a key of its own, and keep the old one, with its words, until "
                "such threads finish"
            )
        return None

    def problems(self) -> Iterator[str]:
        """All that a finished dry pass has found."""
        yield from filter(None, map(self.judge_step, self.suspects.values()))
        for changed in self.changed.values():
            if not changed.followers:
                yield f'asks another question as "{changed.key}" than the one that was shown, so it will be asked again'
            else:
                yield self.judge_question(changed) or f'has reworded "{changed.key}", which keeps its answer'

    def _warn(self, message: str, key: str) -> None:
        self._task.run.log(logging.WARNING, message, key, node=self._task.node.name)


def _digests(entry: Entry) -> Digests:
    return Digests.load(entry.details["call"])
