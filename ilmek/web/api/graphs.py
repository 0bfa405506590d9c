"""Who is asking, the graphs that they may use, and starting a run."""

import uuid
from typing import Any

from fastapi import Request, Response
from typing_extensions import TypedDict

from ilmek import Graph, ThreadCount
from ilmek.web.access import Access, Caller
from ilmek.web.api.bodies import REPEATABLE, Strict
from ilmek.web.api.paging import Page, page_response
from ilmek.web.api.schemas import input_schema, read_input
from ilmek.web.api.submitting import IfBusy, submit_input
from ilmek.web.api.views import Accepted, accepted
from ilmek.web.encoding import json_response
from ilmek.web.gate import guarded_router
from ilmek.web.paths import Segment
from ilmek.web.problems import Problem

router = guarded_router("graphs")


class Me(TypedDict):
    """`session` says that the cookie of `ilmek serve` signed them in."""

    id: str
    groups: list[str]
    operator: bool
    session: bool


class EdgeView(TypedDict):
    """`target` is null for a router that declares no targets."""

    source: str
    target: str | None
    conditional: bool


class GraphView(TypedDict):
    """Only operators get nodes and edges."""

    name: str
    version: int
    public: bool
    publish: bool
    chat: bool
    input_schema: dict[str, Any]
    nodes: list[str]
    edges: list[EdgeView]


class NewRun(Strict):
    input: dict[str, Any] | None = None
    thread_id: str | None = None
    labels: dict[str, str] | None = None
    if_busy: IfBusy = "refuse"


@router.get("/api/me", response_model=Me)
async def read_me(access: Caller, request: Request) -> Response:
    """The actor that `authenticate` gave."""
    actor, has_session = access.actor, hasattr(request.state, "ilmek_session")
    return json_response(Me(id=actor.id, groups=list(actor.groups), operator=actor.operator, session=has_session))


@router.get("/api/graphs", response_model=Page[GraphView])
async def list_graphs(access: Caller) -> Response:
    """The graphs that this actor may use."""
    return page_response([_view(access, graph) for name, graph in access.site.graphs.items() if access.may_use(name)])


@router.get("/api/stats", response_model=Page[ThreadCount])
async def count_threads(access: Caller) -> Response:
    """For operators: how many threads each graph has in each status."""
    access.require_operator()
    return page_response([dict(count) for count in await access.checkpointer.stats()])


@router.post("/api/graphs/{graph}/runs", status_code=202, response_model=Accepted, openapi_extra=REPEATABLE)
async def start_run(access: Caller, graph: Segment, body: NewRun | None = None) -> Response:
    """Create a thread, or give one new input."""
    served, limits, body = access.graph(graph), access.limits(graph), body or NewRun()
    if limits is not None:
        if body.labels:
            raise Problem("forbidden", "Only an operator may set labels.")
        if not set(limits.input).issuperset(body.input or ()):
            raise Problem("forbidden", f"The input may have only these fields: {', '.join(limits.input) or 'none'}.")
    thread_id = _new_thread_id(access, graph) if body.thread_id is None else body.thread_id
    input, labels = read_input(served, body.input), None if limits else body.labels or {}
    return accepted(await submit_input(access, served, thread_id, input, labels=labels, if_busy=body.if_busy))


def _new_thread_id(access: Access, graph: str) -> str:
    """A request that is repeated must find the thread that it made."""
    digest = access.request_id("thread", graph)
    return str(uuid.uuid4() if digest is None else uuid.UUID(digest[:32], version=4))


def _view(access: Access, graph: Graph[Any]) -> GraphView:
    public, limits = access.site.public.get(graph.name), access.limits(graph.name)
    edges = [EdgeView(source=source, target=target, conditional=is_so) for source, target, is_so in graph.edges]
    return GraphView(
        name=graph.name,
        version=graph.version,
        public=public is not None,
        publish=graph.publish,
        chat=public is not None and public.message is not None,
        input_schema=input_schema(graph, limits.input if limits else None),
        nodes=[] if limits else list(graph.nodes),
        edges=[] if limits else edges,
    )
