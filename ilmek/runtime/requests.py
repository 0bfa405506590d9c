"""What each call may do to a thread in each status. A request checks, and stages its writes; it stores nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ilmek.errors import IlmekError, ResumeError, ThreadBusyError, ThreadStateError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.answers import checked_answer
from ilmek.runtime.ledger import Ledger, entry_tasks
from ilmek.runtime.options import Options
from ilmek.runtime.timeline import Timeline
from ilmek.storage import journal as kinds
from ilmek.storage.journal import Slot, Wait

FAILED = ("error", "aborted", "stalled")
_IDS_LISTED = 20


class Verdict(Enum):
    NOTHING = auto()  # give the thread's current result
    STORE = auto()  # commit what is staged, and run nothing
    RUN = auto()  # commit what is staged, with the claim
    GIVE_UP = auto()  # the thread keeps killing its workers


@dataclass(slots=True)
class Start:
    input: object

    def create(self, graph: Graph[Any], options: Options, now: int) -> Ledger:
        if options.checkpoint_id is not None:
            raise ThreadStateError(f"cannot continue from a checkpoint: {_no_thread(options)}")
        timeline = Timeline.begin(graph, self.input)
        ledger = Ledger.create(options.checkpointer, options.thread_id, now, timeline)
        ledger.begin_superstep(timeline.values, None, entry_tasks(timeline, timeline.values))
        return ledger

    def decide(self, ledger: Ledger, options: Options) -> Verdict:
        if ledger.status == "running":
            raise busy(options.thread_id)
        if ledger.status not in ("done", "cancelled") and options.discard != "always":
            paused = bool(ledger.journal.pauses(ledger.now()))
            if paused or ledger.status not in FAILED or options.discard != "failed":
                raise _unfinished(ledger, paused)
        timeline = ledger.timeline
        schema = timeline.graph._schema
        values, delta = schema.fold(timeline.values, [schema.read_input(self.input)])
        ledger.begin_superstep(values, delta, entry_tasks(timeline, values))
        return Verdict.RUN


@dataclass(slots=True)
class Answer:
    answers: Any
    keyed: bool
    tokens: set[str] = field(default_factory=set)  # of the pauses that this call answered

    def create(self, graph: Graph[Any], options: Options, now: int) -> Ledger:
        raise ResumeError(f"nothing to resume: {_no_thread(options)}")

    def decide(self, ledger: Ledger, options: Options) -> Verdict:
        ledger.timeline.check_tasks(options.thread_id)
        # A fork asks anew, so the old deadlines do not count.
        pauses = ledger.journal.pauses(ledger.now() if ledger.fork_seq is None else None)
        if not pauses:
            raise _no_pause(ledger)
        given = self._match(pauses, ledger) if self.keyed else self._only(pauses, options.thread_id)
        # If the write loses a race, the retry must answer these askings and not the ones that follow them.
        self.answers, self.keyed = {pauses[slot].token: answer for slot, answer in given.items()}, True
        texts = {slot: checked_answer(pauses[slot], answer) for slot, answer in given.items()}
        if ledger.row.lease is None or ledger.fork_seq is not None:  # else checkpoints are the holder's to write
            ledger.adopt()
        self.tokens = {ledger.journal.open[slot].token for slot in texts}
        for slot, text in texts.items():
            ledger.record(*slot, kinds.ANSWER, text)
        if len(texts) < len(pauses) or ledger.status == "running":
            return Verdict.STORE
        ledger.fire_timers()
        return Verdict.RUN

    def names_only(self, pauses: dict[Slot, Wait]) -> bool:
        """Whether these pauses are all that the call could mean."""
        names = {name for wait in pauses.values() for name in (wait.id, wait.token)}
        return bool(pauses) and not (self.keyed and isinstance(self.answers, Mapping) and self.answers.keys() - names)

    def _only(self, pauses: dict[Slot, Wait], thread_id: str) -> dict[Slot, object]:
        if len(pauses) > 1:
            raise ResumeError(
                f'thread "{thread_id}" has {len(pauses)} open pauses, so a bare answer is ambiguous; '
                f"use resume_keyed. {_open_ids(pauses)}"
            )
        return dict.fromkeys(pauses, self.answers)

    def _match(self, pauses: dict[Slot, Wait], ledger: Ledger) -> dict[Slot, object]:
        if not isinstance(self.answers, Mapping) or not self.answers:
            raise ResumeError(f"resume_keyed needs a map from ids or tokens to answers. {_open_ids(pauses)}")
        slots = {name: slot for slot, wait in pauses.items() for name in (wait.id, wait.token)}
        given = {}
        for name, answer in self.answers.items():
            if (slot := slots.get(name)) is None:
                raise ResumeError(
                    f'"{str(name)[:300]}" names no open pause of thread "{ledger.row.thread_id}": '
                    f"{_why_not_open(name, ledger)}. No answer was stored. {_open_ids(pauses)}"
                )
            if slot in given:
                raise ResumeError(f'pause "{pauses[slot].id}" is answered by both its id and its token; give one')
            given[slot] = answer
        return given


@dataclass(slots=True)
class Recover:
    max_crashes: int | None = None
    """Set by a worker, which takes only what is due: a thread that has failed since it was listed stays failed."""

    def create(self, graph: Graph[Any], options: Options, now: int) -> Ledger:
        raise ThreadStateError(f"nothing to recover: {_no_thread(options)}")

    def decide(self, ledger: Ledger, options: Options) -> Verdict:
        status = ledger.status
        if status in ("done", "cancelled"):
            return Verdict.NOTHING
        if self.max_crashes is not None:
            if status in ("running", "error", "aborted"):
                return Verdict.NOTHING
            if status == "stalled" and ledger.row.crashes >= self.max_crashes and ledger.row.lease is None:
                return Verdict.GIVE_UP
        if status == "running":
            raise busy(options.thread_id)
        ledger.timeline.check_tasks(options.thread_id)
        if status in ("interrupted", "sleeping"):
            now = ledger.now()
            waits = [wait for wait in ledger.journal.open.values() if ledger.fork_seq is None or not wait.token]
            if not any(wait.is_due(now) for wait in waits):
                return Verdict.NOTHING
        ledger.adopt()
        ledger.fire_timers()
        return Verdict.RUN


Request = Start | Answer | Recover


def busy(thread_id: str) -> IlmekError:
    return ThreadBusyError(f'another run holds thread "{thread_id}"; try again later, or pass wait=<seconds> to a run')


def _no_thread(options: Options) -> str:
    if options.checkpointer is None:
        return "no checkpointer was given; pass checkpointer= and thread_id= as on the first run"
    if not options.thread_was_named:
        return "no thread was named; pass thread_id=, which the first run's result has"
    return f'there is no thread "{options.thread_id}"; check thread_id= and the database'


def _unfinished(ledger: Ledger, paused: bool) -> IlmekError:
    if paused:
        fix = 'answer it with resume, or pass discard="always" to drop its pauses'
    elif ledger.status in FAILED:
        fix = 'call recover to finish its superstep, or pass discard="failed" to drop it'
    else:
        fix = 'let recover or a worker finish it, or pass discard="always" to drop its work'
    if ledger.fork_seq is not None:
        what = f'checkpoint "{ledger.checkpoint_id}" is unfinished'
    else:
        what = f'thread "{ledger.row.thread_id}" has status "{ledger.status}"'
    return ThreadStateError(f"{what} and takes no new input; {fix}")


def _no_pause(ledger: Ledger) -> IlmekError:
    if ledger.journal.pauses():
        fix = "the deadline for an answer has passed; call recover to continue it"
    elif ledger.status in ("done", "cancelled"):
        fix = "call run to give it new input"
    elif ledger.status == "running":
        fix = "another run holds it, perhaps with an earlier answer"
    else:
        fix = "call recover to continue it"
    return ResumeError(f'thread "{ledger.row.thread_id}" has status "{ledger.status}" and no open pause; {fix}')


def _why_not_open(name: object, ledger: Ledger) -> str:
    waits = ledger.journal.pauses().values()
    if any(name in (wait.id, wait.token) for wait in waits):
        return "its deadline has passed"
    if any(name in (wait.key, wait.key.rpartition("#")[0]) for wait in waits):
        return "it is a key, which is unique only within its task; use the pause's token or id"
    return "it is unknown or already answered"


def _open_ids(pauses: dict[Slot, Wait]) -> str:
    ids = [f'"{wait.id}"' for wait in pauses.values()]
    more = f" and {len(ids) - _IDS_LISTED:,} more" if len(ids) > _IDS_LISTED else ""
    return f"Open: {', '.join(ids[:_IDS_LISTED])}{more}"
