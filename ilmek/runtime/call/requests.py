"""What each call may do to a thread in each status. A request checks, and stages its writes; it stores nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ilmek.errors import IlmekError, ResumeError, ThreadBusyError, ThreadStateError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.call.answers import answer_details, checked_answer
from ilmek.runtime.call.inputs import begin_next_input, end_turn, is_between_turns
from ilmek.runtime.call.refusals import NotOpen, no_such_pause
from ilmek.runtime.scope.load import WorkerSlot
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.runtime.thread.head import Head, entry_tasks
from ilmek.runtime.thread.mail.arrivals import arrivals, end_waits_at_claim
from ilmek.runtime.thread.opening import adopt
from ilmek.runtime.thread.views import head_id
from ilmek.state import rereadable
from ilmek.storage.journal import kinds
from ilmek.storage.journal.dropping import name_undos, warn_of_dropped_work
from ilmek.storage.journal.paths import Address
from ilmek.storage.journal.waits import Wait
from ilmek.storage.status import FAILED, FINISHED

_IDS_LISTED = 20


class Verdict(Enum):
    NOTHING = auto()  # give the thread's current result
    STORE = auto()  # commit what is staged, and run nothing
    RUN = auto()  # commit what is staged, with the claim
    GIVE_UP = auto()  # fail a thread that keeps crashing its workers


@dataclass(slots=True)
class Start:
    input: object
    _reread: Callable[[], object] | None = None

    def _fresh_input(self) -> object:
        """A call starts over if another wrote first, and must then find the input's iterators unused."""
        self._reread = self._reread or rereadable(self.input)
        return self._reread()

    def create(self, graph: Graph[Any], options: Options, now: int) -> Draft:
        if options.checkpoint_id is not None:
            raise ThreadStateError(f"cannot continue from a checkpoint: {_no_thread(options)}")
        head = Head.begin(graph, self._fresh_input())
        draft = Draft.create(options.checkpointer, options.thread_id, now, head)
        draft.begin_superstep(head.values, None, entry_tasks(head, head.values))
        return draft

    def decide(self, draft: Draft, options: Options) -> Verdict:
        if draft.status == "running":
            raise busy(options.thread_id)
        if not is_free(draft, options):
            raise _unfinished(draft, bool(draft.journal.pauses(draft.now())))
        check_undos(draft, options)
        head, dropped = draft.head, draft.journal
        schema = head.graph._schema
        values, delta = schema.fold(head.values, [schema.read_input(self._fresh_input())])
        end_turn(draft)
        draft.begin_superstep(values, delta, entry_tasks(head, values))
        warn_of_dropped_work(dropped, draft.row.thread_id, f'discard="{options.discard}"')
        return Verdict.RUN


def is_free(draft: Draft, options: Options) -> bool:
    """Whether the thread has no unfinished work, or only such as `discard` drops."""
    if draft.status in FINISHED or (options.discard == "always" and draft.status != "running"):
        return True
    return options.discard == "failed" and draft.status in FAILED and not draft.journal.pauses(draft.now())


def check_undos(draft: Draft, options: Options) -> None:
    if options.discard == "failed" and (left := draft.journal.undos_left()):
        raise ThreadStateError(
            f'thread "{draft.row.thread_id}" has undos left to run ({name_undos(left)}); call recover to run them, '
            'or pass discard="always" to drop them'
        )


@dataclass(slots=True)
class Answer:
    answers: Any
    keyed: bool
    answered: dict[str, Address] = field(default_factory=dict)  # the pauses that this call answered, by token
    is_eager: bool = False

    def create(self, graph: Graph[Any], options: Options, now: int) -> Draft:
        raise ResumeError(f"nothing to resume: {_no_thread(options)}")

    def decide(self, draft: Draft, options: Options) -> Verdict:
        draft.head.check_tasks(options.thread_id)
        # A fork asks anew, so the old deadlines do not count.
        pauses = draft.journal.pauses(draft.now() if draft.fork is None else None)
        if not pauses:
            raise NotOpen(self._any_name(), _no_pause(draft))
        given = self._match(pauses, draft) if self.keyed else self._only(pauses, options.thread_id)
        # If another call writes first, the retry must answer these very pauses, not later ones with the same ids.
        self.answers, self.keyed = {pauses[address].token: answer for address, answer in given.items()}, True
        texts = {address: checked_answer(pauses[address], answer, options.by) for address, answer in given.items()}
        if (
            draft.row.lease is None or draft.fork is not None
        ):  # while a run holds the thread, only it writes checkpoints
            adopt(draft)
        self.answered = {draft.journal.open[address].token: address for address in texts}
        self.is_eager = any(pauses[address].eager for address in texts)
        for address, text in texts.items():
            draft.record(*address, kinds.ANSWER, text, answer_details(pauses[address], options.by, options.request_id))
        if (len(texts) < len(pauses) and not self.is_eager) or draft.status == "running":
            return Verdict.STORE
        end_waits_at_claim(draft, [draft.journal.tasks[task][key] for task, key in texts])
        return Verdict.RUN

    def _any_name(self) -> object:
        return next(iter(self.answers), None) if self.keyed and isinstance(self.answers, Mapping) else None

    def names_only(self, pauses: dict[Address, Wait]) -> bool:
        """Whether there are such pauses, and the call names no other."""
        names = {name for wait in pauses.values() for name in (wait.id, wait.token)}
        return bool(pauses) and not (self.keyed and isinstance(self.answers, Mapping) and self.answers.keys() - names)

    def _only(self, pauses: dict[Address, Wait], thread_id: str) -> dict[Address, object]:
        if len(pauses) > 1:
            raise ResumeError(
                f'thread "{thread_id}" has {len(pauses)} open pauses, so a bare answer is ambiguous; '
                f"use resume_keyed. {_open_ids(pauses)}",
                reason="ambiguous",
            )
        return dict.fromkeys(pauses, self.answers)

    def _match(self, pauses: dict[Address, Wait], draft: Draft) -> dict[Address, object]:
        if not isinstance(self.answers, Mapping) or not self.answers:
            raise ResumeError(
                f"resume_keyed needs a map from ids or tokens to answers. {_open_ids(pauses)}", reason="invalid"
            )
        addresses = draft.journal.tokens
        if not all(addresses.get(name) in pauses for name in self.answers):
            addresses = {name: address for address, wait in pauses.items() for name in (wait.id, wait.token)}
        given = {}
        for name, answer in self.answers.items():
            if (address := addresses.get(name)) is None:
                if any(name in (wait.key, wait.key.rpartition("#")[0]) for wait in pauses.values()):
                    why = "it is a key, which is unique only within its task; use the pause's token or id"
                    raise ResumeError(
                        f"{no_such_pause(name, draft.row.thread_id)}: {why}. No answer was stored. {_open_ids(pauses)}"
                    )
                raise NotOpen(name, _open_ids(pauses))
            if address in given:
                raise ResumeError(
                    f'pause "{pauses[address].id}" is answered by both its id and its token; give one',
                    reason="ambiguous",
                )
            given[address] = answer
        return given


@dataclass(slots=True)
class Recover:
    max_crashes: int | None = None
    """Set only by a worker, which takes only what is due: a thread that has failed since it was listed stays failed."""
    worker_slot: WorkerSlot | None = None

    def create(self, graph: Graph[Any], options: Options, now: int) -> Draft:
        raise ThreadStateError(f"nothing to recover: {_no_thread(options)}")

    def decide(self, draft: Draft, options: Options) -> Verdict:
        status = draft.status
        if status in FINISHED:
            return Verdict.NOTHING
        if self.max_crashes is not None:
            if status in ("running", "error", "aborted"):
                return Verdict.NOTHING
            if status == "queued" and draft.row.status == "queued" and (draft.row.due_at or 0) > draft.now():
                return Verdict.NOTHING  # submitted with a delay
            if status == "stalled" and draft.row.crashes >= self.max_crashes and draft.row.lease is None:
                return Verdict.GIVE_UP
        if status == "running":
            raise busy(options.thread_id)
        draft.head.check_tasks(options.thread_id)
        if status in ("interrupted", "sleeping") and not _is_due(draft):
            return Verdict.NOTHING
        if is_between_turns(draft):
            begin_next_input(draft)
        else:
            adopt(draft)
            end_waits_at_claim(draft)
        return Verdict.RUN


Request = Start | Answer | Recover


def _is_due(draft: Draft) -> bool:
    """For a waiting thread. Mail may have made it due for nothing, and only a run's release watches for more."""
    now, waits = draft.now(), draft.journal.open.values()
    if draft.fork is not None:
        return bool(draft.journal.mail_waits) or any(wait.is_due(now) for wait in waits if not wait.token)
    is_marked = draft.row.due_at is not None and draft.row.due_at <= now
    return is_marked or any(wait.is_due(now) for wait in waits) or bool(arrivals(draft))


def busy(thread_id: str) -> IlmekError:
    return ThreadBusyError(
        f'another run holds thread "{thread_id}"; try again later, or pass wait=<seconds> or if_busy="enqueue" to a run'
    )


def _no_thread(options: Options) -> str:
    if options.checkpointer is None:
        return "no checkpointer was given; pass checkpointer= and thread_id= as on the first run"
    if not options.thread_was_named:
        return "no thread was named; pass thread_id=, which the first run's result has"
    return f'there is no thread "{options.thread_id}"; check thread_id= and the database'


def _unfinished(draft: Draft, paused: bool) -> IlmekError:
    if is_between_turns(draft):
        fix = 'earlier inputs wait for recover or a worker; pass if_busy="enqueue" to put this one behind them'
    elif paused:
        fix = 'answer it with resume, or pass discard="always" to drop its pauses'
    elif draft.status in FAILED:
        fix = 'call recover to finish its superstep, or pass discard="failed" to drop it'
    else:
        fix = 'let recover or a worker finish it, or pass discard="always" to drop its work'
    if draft.fork is not None:
        what = f'checkpoint "{head_id(draft)}" is unfinished'
    else:
        what = f'thread "{draft.row.thread_id}" has status "{draft.status}"'
    return ThreadStateError(f"{what} and takes no new input; {fix}")


def _no_pause(draft: Draft) -> str:
    if draft.journal.pauses():
        fix = "the deadline for an answer has passed; call recover to continue it"
    elif draft.status in FINISHED:
        fix = "call run to give it new input"
    elif draft.status == "running":
        fix = "another run holds it, perhaps with an earlier answer"
    else:
        fix = "call recover to continue it"
    return f'Thread "{draft.row.thread_id}" has status "{draft.status}" and no open pause; {fix}'


def _open_ids(pauses: dict[Address, Wait]) -> str:
    ids = [f'"{wait.id}"' for wait in pauses.values()]
    more = f" and {len(ids) - _IDS_LISTED:,} more" if len(ids) > _IDS_LISTED else ""
    return f"Open: {', '.join(ids[:_IDS_LISTED])}{more}"
