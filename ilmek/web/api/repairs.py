"""Acting on a thread: signals, stopping, and an operator's repairs."""

from contextlib import suppress
from typing import Any

from fastapi import Request, Response

import ilmek
from ilmek.web.access import Access, Caller
from ilmek.web.api.bodies import REPEATABLE, Strict
from ilmek.web.api.schemas import read_input
from ilmek.web.api.views import Accepted, accepted
from ilmek.web.encoding import json_response
from ilmek.web.gate import guarded_router
from ilmek.web.numbers import with_numbers_for
from ilmek.web.paths import Segment, ThreadId
from ilmek.web.problems import Problem

router = guarded_router("threads")

_ACCEPTS: dict[str, Any] = {"status_code": 202, "response_model": Accepted}


class Signal(Strict):
    value: Any


class Fork(Strict):
    """A finished checkpoint takes `input`, a paused one `answers` by the pauses' ids, and any other neither."""

    checkpoint_id: str
    input: dict[str, Any] | None = None
    answers: dict[str, Any] | None = None


class Step(Strict):
    key: str
    task: str | None = None


class StepResult(Step):
    value: Any


@router.post("/api/threads/{id}/signals/{name}", **_ACCEPTS, openapi_extra=REPEATABLE)
async def send_signal(access: Caller, thread_id: ThreadId, name: Segment, body: Signal) -> Response:
    """For operators: put a value in a thread's mailbox, even before the thread exists."""
    if not access.actor.operator:
        await access.operated_thread(thread_id)
    cursor = await _cursor(access, thread_id)
    request_id, value = access.request_id("signal", name), with_numbers_for(None, body.value)
    await access.checkpointer.deliver(thread_id, name, value, request_id=request_id, by=access.actor)
    return await _standing(access, thread_id, cursor)


@router.post("/api/threads/{id}/stop", **_ACCEPTS)
async def stop_thread(access: Caller, thread_id: ThreadId) -> Response:
    """Ask a thread to wind down."""
    await access.thread(thread_id)
    cursor = await _cursor(access, thread_id)
    await access.checkpointer.stop(thread_id, by=access.actor)
    return await _standing(access, thread_id, cursor)


@router.post("/api/threads/{id}/cancel", **_ACCEPTS)
async def cancel_thread(access: Caller, thread_id: ThreadId) -> Response:
    """For operators: cut a thread off."""
    await access.operated_thread(thread_id)
    cursor = await _cursor(access, thread_id)
    await access.checkpointer.cancel(thread_id, by=access.actor)
    return await _standing(access, thread_id, cursor)


@router.post("/api/threads/{id}/recover", **_ACCEPTS)
async def recover_thread(access: Caller, thread_id: ThreadId) -> Response:
    """For operators: queue a thread that has failed."""
    graph = await _idle_graph(access, thread_id)
    return accepted(await ilmek.recover(graph, by=access.actor, **access.on(thread_id)).submit())


@router.post("/api/threads/{id}/fork", **_ACCEPTS, openapi_extra=REPEATABLE)
async def fork_thread(access: Caller, thread_id: ThreadId, body: Fork) -> Response:
    """For operators: continue from an earlier checkpoint, on a new branch."""
    graph = await _idle_graph(access, thread_id)
    options = ilmek.RunOptions(
        checkpoint_id=body.checkpoint_id, by=access.actor, thread_id=thread_id, checkpointer=access.checkpointer
    )
    repeatable = options | ilmek.RunOptions(request_id=access.request_id("fork", body.checkpoint_id))
    if body.answers is not None and body.input is not None:
        raise Problem("invalid", "A fork takes `input` or `answers`, and not both.")
    if body.answers is not None:
        return accepted(await ilmek.resume_keyed(graph, with_numbers_for(None, body.answers), **repeatable).submit())
    if body.input is not None:
        return accepted(await ilmek.run(graph, read_input(graph, body.input), **repeatable).submit())
    result = await ilmek.recover(graph, **options).submit()
    if result.status != "queued":
        needed = "`answers` to its questions" if result.pending else "`input`"
        raise Problem("state", f"Nothing is ready to run at that checkpoint, so a fork from it needs {needed}.")
    return accepted(result)


@router.post("/api/threads/{id}/steps/set", **_ACCEPTS)
async def set_step(access: Caller, thread_id: ThreadId, body: StepResult, request: Request) -> Response:
    """For operators: record a step's result by hand. It runs nothing."""
    graph, deps, on = await _idle_graph(access, thread_id), request.app.state.deps, access.on(thread_id)
    value = with_numbers_for(None, body.value)
    return accepted(await ilmek.set_step(graph, body.key, value, task=body.task, by=access.actor, deps=deps, **on))


@router.post("/api/threads/{id}/steps/forget", **_ACCEPTS)
async def forget_step(access: Caller, thread_id: ThreadId, body: Step) -> Response:
    """For operators: make a step run again when the thread next continues."""
    graph = await _idle_graph(access, thread_id)
    return accepted(await ilmek.forget_step(graph, body.key, task=body.task, by=access.actor, **access.on(thread_id)))


async def _idle_graph(access: Access, thread_id: str) -> ilmek.Graph[Any]:
    info = await access.operated_thread(thread_id)
    if info.status == "running":  # `recover` would wait to see whether the lease lapses
        raise Problem("busy", "A run holds this thread. Wait for it to end, or stop it.")
    return access.graph_of(info)


async def _cursor(access: Access, thread_id: str) -> int:
    """Read before the change, so that the events which it causes come after."""
    info = await access.checkpointer.describe(thread_id)
    graph = access.site.graphs.get(info.graph) if info else None
    if graph is not None and graph.publish:
        with suppress(ilmek.IncompatibleThreadError):  # such a thread can still be cancelled
            if thread := await ilmek.get_thread(graph, **access.on(thread_id)):
                return thread.cursor
    return 0


async def _standing(access: Access, thread_id: str, cursor: int) -> Response:
    info = await access.checkpointer.describe(thread_id)
    return json_response(Accepted(thread_id=thread_id, status=info.status if info else None, cursor=cursor), 202)
