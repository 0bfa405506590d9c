"""The options of a run."""

import difflib
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import Any, Literal, TypedDict, get_args

from ilmek.arguments import checked_count, checked_id, checked_seconds
from ilmek.errors import ArgumentError
from ilmek.graphs.compiled import Graph, check_graph
from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.listings import ThreadInfo
from ilmek.storage.people.actors import NO_LABELS, Actor, checked_actor, checked_labels

Discard = Literal["never", "failed", "always"]
_DISCARDS = get_args(Discard)
IfBusy = Literal["refuse", "enqueue", "stop"]
_IF_BUSY = get_args(IfBusy)

# Part of the stored format: a repeated request must find the thread that an earlier release made for it.
_REQUEST_NAMESPACE = uuid.UUID("5b0f6c1e-8a43-4d1b-9c57-2e7d90a4f3b6")


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `run`, `resume`, `resume_keyed` and `recover`. Only `by` and `labels` are stored."""

    thread_id: str | uuid.UUID | None
    checkpointer: Checkpointer | None
    deps: Any
    recursion_limit: int
    strict: bool
    wait: float | timedelta
    discard: Discard
    max_concurrency: int | None
    checkpoint_id: str | None
    request_id: str | uuid.UUID | None
    by: str | Actor | None
    labels: Mapping[str, str] | None
    if_busy: IfBusy
    only_if: Callable[[ThreadInfo], bool] | None


_NAMES = RunOptions.__optional_keys__


@dataclass(slots=True)
class Options:
    """`RunOptions`, checked and with their defaults."""

    thread_id: str
    thread_was_named: bool
    checkpointer: Checkpointer | None
    deps: Any
    recursion_limit: int
    strict: bool
    wait: float
    discard: Discard
    max_concurrency: int | None
    checkpoint_id: str | None
    request_id: str | None
    by: Actor | None
    labels: Mapping[str, str]
    if_busy: IfBusy
    only_if: Callable[[ThreadInfo], bool] | None


def check_checkpointer(checkpointer: object) -> None:
    if not isinstance(checkpointer, Checkpointer):
        raise ArgumentError(
            f"checkpointer must be an InMemoryCheckpointer() or SQLCheckpointer(url), not {type(checkpointer).__name__}"
        )


def read_options(graph: Graph[Any], given: Mapping[str, Any]) -> Options:
    check_graph(graph)
    if not _NAMES.issuperset(given):
        name = next(name for name in given if name not in _NAMES)
        known = sorted(_NAMES)
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f'did you mean "{nearest[0]}"?' if nearest else f"the options are {', '.join(known)}"
        raise ArgumentError(f'unknown option "{name}" ({hint})')
    if (checkpointer := given.get("checkpointer")) is not None:
        check_checkpointer(checkpointer)
    if (discard := given.get("discard", "never")) not in _DISCARDS:
        raise ArgumentError(f'discard must be "never", "failed" or "always", not {discard!r}')
    if (if_busy := given.get("if_busy", "refuse")) not in _IF_BUSY:
        raise ArgumentError(f'if_busy must be "refuse", "enqueue" or "stop", not {if_busy!r}')
    if (only_if := given.get("only_if")) is not None and (not callable(only_if) or iscoroutinefunction(only_if)):
        raise ArgumentError("only_if must be a plain function, not an async one, from a ThreadInfo to a bool")
    if (request_id := given.get("request_id")) is not None:
        request_id = checked_id(request_id, "request id")
    if (thread_id := given.get("thread_id")) is None:
        thread_id = uuid.uuid5(_REQUEST_NAMESPACE, f"{graph.name}\0{request_id}") if request_id else uuid.uuid4()
    if not isinstance(strict := given.get("strict", True), bool):
        raise ArgumentError(f"strict must be True or False, not {strict!r}")
    limit = checked_count(given["recursion_limit"], "recursion_limit") if "recursion_limit" in given else 100
    cap, by, labels = given.get("max_concurrency"), given.get("by"), given.get("labels")
    return Options(
        thread_id=checked_id(thread_id),
        thread_was_named=given.get("thread_id") is not None,
        checkpointer=checkpointer,
        deps=given.get("deps"),
        recursion_limit=limit,
        strict=strict,
        wait=checked_seconds(given["wait"], "wait") if "wait" in given else 0.0,
        discard=discard,
        max_concurrency=None if cap is None else checked_count(cap, "max_concurrency"),
        checkpoint_id=given.get("checkpoint_id"),
        request_id=request_id,
        by=None if by is None else checked_actor(by),
        labels=NO_LABELS if labels is None else checked_labels(labels),
        if_busy=if_busy,
        only_if=only_if,
    )


def checked_thread(graph: Graph[Any], thread_id: object, checkpointer: object) -> str:
    """Check the arguments that name a thread outside a run, and give its id."""
    check_graph(graph)
    check_checkpointer(checkpointer)
    return checked_id(thread_id)
