"""The HTTP side. Endpoints only commit and read; the worker runs the graph, so no client can abort a payout."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote
from uuid import UUID, uuid5

from fastapi import APIRouter, Body, Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.sse import EventSourceResponse
from fastapi.staticfiles import StaticFiles

from ilmek import Checkpointer, Pending, ResumeError, Worker, get_thread, resume_keyed, run
from ilmek_sql import SQLCheckpointer

from .payments import Payments, create_engine, metadata
from .workflow import Claim, Decision, Refund, refund


async def current_user(user: Annotated[str, Cookie()] = "") -> str:
    """Sign-in is the host's job: this believes a cookie. Replace it with your own check of who may approve."""
    if not (name := unquote(user).strip().lower()):
        raise HTTPException(401, "Say who you are first.")
    return name


async def current_checkpointer(request: Request) -> Checkpointer:
    checkpointer: Checkpointer = request.state.checkpointer
    return checkpointer


User = Annotated[str, Depends(current_user)]
Threads = Annotated[Checkpointer, Depends(current_checkpointer)]


async def known_refund(refund_id: UUID, threads: Threads) -> UUID:
    info = await threads.describe(refund_id)
    if info is None or info.graph != refund.name:
        raise HTTPException(404, "There is no such refund.")
    return refund_id


RefundId = Annotated[UUID, Depends(known_refund)]
api = APIRouter(prefix="/api", dependencies=[Depends(current_user)])


@api.post("/refunds", status_code=202)
async def request_refund(
    claim: Claim, idempotency_key: Annotated[UUID, Header()], threads: Threads, request: Request
) -> dict[str, str]:
    """The same Idempotency-Key gives the same refund, however often it is sent."""
    state = Refund(claim=claim, deadline=datetime.now(UTC) + request.state.time_allowed)
    result = await run(refund, state, checkpointer=threads, request_id=idempotency_key).submit()
    return {"refund_id": result.thread_id}


@api.get("/inbox")
async def inbox(threads: Threads) -> list[Pending]:
    """The hundred questions that have waited longest."""
    return await threads.pending(graph=refund.name, limit=100)


@api.post("/refunds/{refund_id}/answers/{token}", status_code=202)
async def answer(
    refund_id: RefundId, token: str, approve: Annotated[bool, Body(embed=True)], user: User, threads: Threads
) -> dict[str, str]:
    """A token names one asking, so a second click cannot answer the next approver's question."""
    for pause in await threads.pending(thread_id=refund_id):
        if pause.token == token and approve and user in pause.payload["approvers"]:
            raise HTTPException(409, "You have approved this refund already; it needs someone else.")
    decision = Decision(approver=user, approve=approve)
    # The same person giving the same answer again is a repeat, which succeeds and stores nothing.
    request_id = uuid5(refund_id, f"{token} {decision.model_dump_json()}")
    try:
        await resume_keyed(
            refund, {token: decision}, thread_id=refund_id, checkpointer=threads, request_id=request_id
        ).submit()
    except ResumeError:
        raise HTTPException(409, "This question has been answered, or its deadline has passed.") from None
    return {"refund_id": str(refund_id)}


@api.get("/refunds/{refund_id}/events", response_class=EventSourceResponse)
async def events(refund_id: RefundId, threads: Threads) -> AsyncIterator[dict[str, Any]]:
    """Progress until the refund waits or ends. It is read from the database, so any process can serve it."""
    sent = None
    while thread := await get_thread(refund, thread_id=refund_id, checkpointer=threads):
        busy = thread.status in ("queued", "running", "stalled")
        event = {
            "order_id": thread.state.claim.order_id,
            "status": thread.status,
            "progress": thread.state.progress,
            "busy": busy,
        }
        if event != sent:
            yield (sent := event)
        if not busy:
            return
        await asyncio.sleep(0.2)


def create_app(database_url: str, payments: Payments, time_allowed: timedelta) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        engine = create_engine(database_url)
        try:
            async with SQLCheckpointer(engine) as checkpointer:
                async with engine.begin() as connection:
                    await connection.run_sync(metadata.create_all)  # in production, your own migrations
                worker = asyncio.create_task(Worker(refund, checkpointer, payments).serve())
                try:
                    yield {"checkpointer": checkpointer, "time_allowed": time_allowed}
                finally:
                    worker.cancel()  # it lets payouts under way finish, and queues the rest for the next start
                    with suppress(asyncio.CancelledError):
                        await worker
        finally:
            await engine.dispose()

    app = FastAPI(title="Refunds", lifespan=lifespan)
    app.include_router(api)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app
