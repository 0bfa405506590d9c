"""The requests of `if_busy`: storing an input behind the work under way, and taking it up later."""

from dataclasses import dataclass
from typing import Any

from ilmek.errors import ArgumentError
from ilmek.graphs.compiled import Graph
from ilmek.runtime.call.inputs import add_input, end_turn, is_between_turns
from ilmek.runtime.call.requests import Recover, Request, Start, Verdict, check_undos, is_free
from ilmek.runtime.call.stops import stage_stop
from ilmek.runtime.scope.options import Options
from ilmek.runtime.thread.draft import Draft
from ilmek.storage.journal.dropping import warn_of_dropped_work
from ilmek.storage.mail.inputs import waiting_numbers
from ilmek.storage.status import Work
from ilmek.storage.stopping.marks import is_stopped


@dataclass(slots=True)
class Enqueue(Start):
    number: int | None = None  # set if the input has to wait
    work: Work | None = None  # for `Verdict.STORE`

    def create(self, graph: Graph[Any], options: Options, now: int) -> Draft:
        self.number = None
        return Start.create(self, graph, options, now)

    def decide(self, draft: Draft, options: Options) -> Verdict:
        self.number = self.work = None
        if (may_begin := is_free(draft, options)) and not waiting_numbers(draft.row):
            return Start.decide(self, draft, options)
        head, dropped = draft.head, draft.journal
        self.number = add_input(draft, head.graph._schema.read_input(self._fresh_input()), options)
        if may_begin and head.tasks:  # `discard` drops the work, and the inputs before this one still go first
            check_undos(draft, options)
            end_turn(draft)
            draft.begin_superstep(head.values, None, ())
            warn_of_dropped_work(dropped, draft.row.thread_id, f'discard="{options.discard}"')
            return Verdict.RUN
        if options.if_busy == "stop":
            self.work = stage_stop(draft)
        return Verdict.STORE


@dataclass(slots=True)
class NextInput(Recover):
    """Begins the first waiting input, if nothing is before it and it has this `number`, or any if that is `None`."""

    number: int | None = None

    def decide(self, draft: Draft, options: Options) -> Verdict:
        if (
            draft.status == "queued"
            and is_between_turns(draft)
            and self.number in (None, waiting_numbers(draft.row)[0])
        ):
            return Recover.decide(self, draft, options)
        return Verdict.NOTHING


class WindDown(Recover):
    """Continues only work that was stopped and that no run holds."""

    def decide(self, draft: Draft, options: Options) -> Verdict:
        if draft.status in ("queued", "stalled") and is_stopped(draft.row) and draft.head.tasks:
            return super().decide(draft, options)
        return Verdict.NOTHING


def with_if_busy(request: Request, options: Options) -> Request:
    """Like `discard`, the option means nothing to the other calls."""
    if options.checkpointer is None or not isinstance(request, Start):
        return request
    if options.checkpoint_id is not None:
        raise ArgumentError("if_busy puts input behind the thread's latest work, so it cannot go with checkpoint_id")
    return Enqueue(request.input)
