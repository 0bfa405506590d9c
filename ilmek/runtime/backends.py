"""What `ilmek_sql` needs of the runtime beyond the public API. It imports nothing else from this package."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

from ilmek.graphs.compiled import Graph
from ilmek.runtime.api import Run
from ilmek.runtime.node.context import Context, attempt_of
from ilmek.runtime.node.operations.backend_steps import BackendStep, CommitStep, Reservation
from ilmek.storage.checkpointer import Checkpointer

__all__ = ["Reservation", "backend_step", "checkpointer_of", "parts_of"]


def checkpointer_of(ctx: Context[Any]) -> Checkpointer | None:
    return attempt_of(ctx).run.options.checkpointer


def parts_of(call: Run[Any]) -> tuple[Graph[Any], dict[str, Any]]:
    """Its graph and its own options, which may be changed until it begins."""
    graph, _, options = call._call
    return graph, cast(dict[str, Any], options)


def backend_step(
    ctx: Context[Any], key: str, fn: Callable[..., Any], args: Sequence[Any], returns: object, commit: CommitStep
) -> Coroutine[Any, Any, Any]:
    """A step that `commit` performs and records. `fn` and `args` only say which call it is, and its type."""
    return BackendStep(attempt_of(ctx), key, fn, args, returns, commit).awaitable()
