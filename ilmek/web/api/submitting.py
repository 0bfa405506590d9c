"""Storing an actor's input or answers, for the API and the chat protocols alike."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import ilmek
from ilmek import Graph, JournalEntry, Pending, Result, ThreadInfo
from ilmek.web.access import Access, no_thread
from ilmek.web.api.schemas import input_misfits
from ilmek.web.numbers import with_numbers_for
from ilmek.web.problems import Misfit, Problem, invalid

IfBusy = Literal["refuse", "enqueue", "stop"]


class Asked(NamedTuple):
    pause: Pending
    thread: ThreadInfo


async def submit_input(
    access: Access,
    graph: Graph[Any],
    thread_id: str,
    input: object,
    *,
    labels: Mapping[str, str] | None = None,
    if_busy: IfBusy = "refuse",
) -> Result[Any]:
    def is_theirs(found: ThreadInfo) -> bool:
        if not access.may_read(found):
            raise no_thread()
        return True

    # Also asked now, since the library refuses a thread of another graph before it asks, and that would tell of it.
    is_new = (info := await access.checkpointer.describe(thread_id)) is None or not is_theirs(info)
    public = access.site.public.get(graph.name)
    if is_new and labels is None and public is not None and public.labels is not None:
        labels = public.labels(access.actor)
    try:
        return await ilmek.run(
            graph,
            input,
            by=access.actor,
            labels=labels,
            if_busy=if_busy,
            only_if=is_theirs,
            request_id=access.request_id("run"),
            **access.on(thread_id),
        ).submit()
    except ilmek.ThreadStateError as error:
        raise Problem("busy", str(error) if access.actor.operator else None) from error
    except ilmek.InvalidUpdateError as error:
        limits = access.limits(graph.name)
        if misfits := input_misfits(graph.state_model, input or {}, limits.input if limits else None, is_new):
            raise invalid(misfits) from error
        raise


async def find_asked(access: Access, token: str) -> Asked:
    """A pause, open or closed, for an operator or for someone whom it names, even if it also excludes them."""
    pause = await access.checkpointer.find_pause(token)
    info = None if pause is None else await access.checkpointer.describe(pause.thread_id)
    if pause is None or info is None:
        raise no_pause()
    if not (access.actor.operator or (access.is_named_by(pause) and info.graph in access.site.graphs)):
        raise no_pause()
    return Asked(pause, info)


def no_pause() -> Problem:
    return Problem("unknown", "There is no such question, or it is not yours.")


def answers_id(access: Access, given: Mapping[Pending, object]) -> str | None:
    return access.request_id("answer", *sorted(pause.token for pause in given))


async def submit_answers(access: Access, info: ThreadInfo, given: Mapping[Pending, object]) -> Result[Any]:
    """Each pause has been through `find_asked`. The library holds everyone to `assignees` and `exclude`."""
    answers = {pause.token: with_numbers_for(pause.answer_schema, answer) for pause, answer in given.items()}
    request_id, on = answers_id(access, given), access.on(info.thread_id)
    try:
        return await ilmek.resume_keyed(
            access.graph_of(info), answers, by=access.actor, request_id=request_id, **on
        ).submit()
    except ilmek.InvalidAnswerError as error:
        if error.misfits:
            raise invalid([Misfit(path=list(path), message=message) for path, message in error.misfits]) from error
        raise
    except ilmek.ResumeError as error:
        if error.reason == "forbidden":
            raise Problem("forbidden", "Someone else must answer this question.") from error
        if error.reason != "answered":
            raise Problem(error.reason) from error
        entry = await closing_entry(access, info.thread_id, *answers)
        by = entry.by if entry else None
        is_repeat = by == access.actor.id
        detail = "You have already answered this question." if is_repeat else "Someone else answered it first."
        shown = by if is_repeat or access.actor.operator else None
        raise Problem("answered", detail, yours=is_repeat, answered_by=shown) from error


async def closing_entry(access: Access, thread_id: str, *tokens: str) -> JournalEntry | None:
    return next((entry for entry in await access.checkpointer.journal(thread_id) if entry.token in tokens), None)
