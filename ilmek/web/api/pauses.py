"""The inbox, and answering."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import Query, Response

from ilmek import Pending
from ilmek.web.access import Access, Caller
from ilmek.web.api.bodies import REPEATABLE, Strict
from ilmek.web.api.paging import After, Labels, Limit, Page, listing, page_response
from ilmek.web.api.submitting import closing_entry, find_asked, no_pause, submit_answers
from ilmek.web.api.views import Accepted, Pause, accepted, pause_view
from ilmek.web.encoding import json_response
from ilmek.web.gate import guarded_router
from ilmek.web.paths import Segment

router = guarded_router("pauses")

_STATES = {"answer": "answered", "timeout": "expired"}  # by the kind of the journal's entry
_ALL = 2**31 - 1


class PauseOutcome(Pause):
    """Only operators and whoever gave an answer are told of it."""

    state: Literal["open", "answered", "expired", "withdrawn"]
    answer: Any
    answered_by: str | None
    answered_at: datetime | None
    thread_status: str


class Answer(Strict):
    answer: Any


@router.get("/api/pending", response_model=Page[Pause])
async def list_pauses(
    access: Caller,
    labels: Labels,
    graph: str | None = None,
    node: str | None = None,
    thread_id: str | None = None,
    actor: Annotated[str | None, Query(description="Those that name this id or group.")] = None,
    mine: Annotated[bool, Query(description="Those that name the caller or the caller's groups.")] = False,
    newest_first: bool = False,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """All open pauses for an operator. For anyone else, those that are assigned to them."""
    is_operator = access.actor.operator
    if not is_operator and actor not in (None, access.actor.id, *access.actor.groups):
        return page_response([])
    whose = access.actor if mine or not is_operator else actor
    filters: dict[str, Any] = {"graph": graph, "node": node, "thread_id": thread_id, "actor": whose, "labels": labels}

    async def read(last: Pending | None) -> list[Pending]:
        return await access.checkpointer.pending(**filters, newest_first=newest_first, limit=limit + 1, after=last)

    async def show(pauses: list[Pending]) -> list[dict[str, Any]]:
        graphs = {each: graph or await _graph_of(access, each) for each in {pause.thread_id for pause in pauses}}
        return [
            pause_view(access, pause, name)
            for pause in pauses
            if (name := graphs[pause.thread_id]) and (is_operator or name in access.site.graphs)
        ]

    return await listing(Pending, "token", read, show, after, limit)


@router.get("/api/pending/{token}", response_model=PauseOutcome)
async def read_pause(access: Caller, token: Segment) -> Response:
    """One pause, open or closed, with what became of it."""
    pause, info = await find_asked(access, token)
    if not access.may_see(pause):
        raise no_pause()
    # The inbox is read first: an answer that is stored between the two reads must not look like a withdrawal.
    inbox = await access.checkpointer.pending(thread_id=info.thread_id, limit=_ALL)
    is_open = any(each.token == token for each in inbox)
    entry = None if is_open else await closing_entry(access, info.thread_id, token)
    if entry is not None:
        state = _STATES.get(entry.kind, "withdrawn")
    elif is_open:
        state = "open"
    else:
        is_late = pause.deadline is not None and pause.deadline <= datetime.now(UTC)
        state = "expired" if is_late and info.status not in ("done", "cancelled") else "withdrawn"
    answer = entry if state == "answered" else None
    shown = answer if answer and (access.actor.operator or answer.by == access.actor.id) else None
    view = pause_view(access, pause, info.graph)
    return json_response(
        view
        | {
            "can_answer": is_open and view["can_answer"],
            "state": state,
            "answer": shown.value if shown else None,
            "answered_by": shown.by if shown else None,
            "answered_at": answer.at if answer else None,
            "thread_status": info.status,
        }
    )


@router.post("/api/pending/{token}", status_code=202, response_model=Accepted, openapi_extra=REPEATABLE)
async def answer_pause(access: Caller, token: Segment, body: Answer) -> Response:
    """Answer a pause."""
    pause, info = await find_asked(access, token)
    return accepted(await submit_answers(access, info, {pause: body.answer}))


async def _graph_of(access: Access, thread_id: str) -> str | None:
    info = await access.checkpointer.describe(thread_id)
    return info.graph if info else None
