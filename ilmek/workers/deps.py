"""Each run's own deps."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from ilmek.errors import ArgumentError
from ilmek.storage.listings import ThreadInfo
from ilmek.storage.queue.holds import Claim

DepsFor = Callable[[ThreadInfo], Any]


def check_deps_for(deps_for: object, deps: object) -> None:
    if deps_for is None:
        return
    if not callable(deps_for):
        raise ArgumentError(f"deps_for must be a function of a ThreadInfo, not a {type(deps_for).__name__}")
    if deps is not None:
        raise ArgumentError("pass deps or deps_for, not both; what the runs share can be part of what deps_for gives")
    if inspect.isasyncgenfunction(deps_for) or inspect.isgeneratorfunction(deps_for):
        raise ArgumentError("deps_for yields; make it an async def, and decorate it with @asynccontextmanager")


@contextlib.asynccontextmanager
async def deps_of(deps_for: DepsFor, info: ThreadInfo, claim: Claim | None) -> AsyncIterator[Any]:
    async with contextlib.AsyncExitStack() as stack:
        # Getting a connection from a busy pool may take longer than a lease.
        with contextlib.nullcontext() if claim is None else claim.kept():
            deps = deps_for(info)
            if inspect.iscoroutine(deps):
                deps = await deps
            if isinstance(deps, contextlib.AbstractAsyncContextManager):
                deps = await stack.enter_async_context(deps)
        yield deps
