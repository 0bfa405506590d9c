"""An application of your own, with ilmek's API, console and worker mounted in it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from ilmek.web import Public, create_app
from ilmek_sql import SQLCheckpointer

from .payments import create_engine, create_tables
from .people import SignIn
from .workflow import Deps, refund

# Whoever is signed in may make a claim, and sees these fields of their own refunds.
REFUNDS = Public(refund, input=["claim"], output=["title", "claim", "outcome", "deadline", "progress", "receipt"])


def create_service(database_url: str, deps: Deps, sign_in: SignIn) -> FastAPI:
    engine = create_engine(database_url)
    checkpointer = SQLCheckpointer(engine)
    web = create_app([REFUNDS], checkpointer, authenticate=sign_in.authenticate, deps=deps)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            await create_tables(engine)
            # The mounted app's lifespan runs the worker, which lets payouts under way finish before it ends.
            async with checkpointer, web.router.lifespan_context(web):
                yield
        finally:
            await engine.dispose()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_api_route("/", lambda: RedirectResponse("refunds/"))
    app.add_api_route("/sign-in/{code}", sign_in.follow_link)
    app.mount("/refunds", web)
    return app
