"""What each actor is shown of threads, pauses and events."""

from datetime import datetime
from typing import Any

from fastapi import Response
from typing_extensions import TypedDict

from ilmek import Pending, Result, Thread, ThreadInfo
from ilmek.events import Event
from ilmek.web.access import Access
from ilmek.web.encoding import json_response


class Accepted(TypedDict):
    """The work is stored. Its events come after `cursor`. `status` is null for a signal to a thread yet to come."""

    thread_id: str
    status: str | None
    cursor: int


class Pause(TypedDict):
    """A question to a person."""

    token: str
    id: str
    key: str
    node: str
    thread_id: str
    graph: str
    payload: Any
    answer_schema: dict[str, Any] | None
    created_at: datetime
    deadline: datetime | None
    rejected: str | None
    assignees: list[str] | None
    exclude: list[str]
    can_answer: bool


class ThreadSummary(TypedDict):
    """A thread without its state. Only operators get `error` and `labels`."""

    thread_id: str
    graph: str
    version: int
    status: str
    error: str | None
    crashes: int
    created_at: datetime
    updated_at: datetime
    due_at: datetime | None
    priority: int
    started_by: str | None
    labels: dict[str, str]


def accepted(outcome: Result[Any] | Thread[Any]) -> Response:
    return json_response(Accepted(thread_id=outcome.thread_id, status=outcome.status, cursor=outcome.cursor), 202)


def pause_view(access: Access, pause: Pending, graph: str) -> dict[str, Any]:
    can_answer = access.may_answer(pause) and graph in access.site.graphs
    return {**dict(access.shown(pause)), "graph": graph, "can_answer": can_answer}


def pause_views(access: Access, pauses: list[Pending], graph: str) -> list[dict[str, Any]]:
    return [pause_view(access, pause, graph) for pause in pauses if access.may_see(pause)]


def summary_view(access: Access, info: ThreadInfo) -> dict[str, Any]:
    if access.actor.operator:
        return dict(info)
    # By name, so that a field that the library adds later is not shown by accident.
    return {name: getattr(info, name) for name in ThreadSummary.__annotations__} | {"error": None, "labels": {}}


def event_view(access: Access, event: Event, graph: str) -> dict[str, Any] | None:
    view, limits = dict(event), access.limits(graph)
    if event.type == "interrupt":
        view["pending"] = pause_views(access, event.pending, graph)
        return view if view["pending"] else None
    if limits is not None:
        if event.type != "run_end" and event.type not in limits.events:
            return None
        if "error" in view:
            view["error"] = None
    return view
