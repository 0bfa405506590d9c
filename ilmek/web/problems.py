"""Errors as RFC 9457 documents."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, NotRequired

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

import ilmek
from ilmek.web.encoding import json_response

logger = logging.getLogger("ilmek.web")

MEDIA_TYPE = "application/problem+json"
MOST_MISFITS = 20
NOT_ACCEPTED = "this value is not accepted"  # in place of what a validator raised, which is for operators

# For each reason, its status and what to say when there is nothing more particular, or the reader may not know it.
_REASONS = {
    "unauthenticated": (401, "Sign in first."),
    "token": (401, "Send the token that `ilmek serve` printed, as a bearer token."),
    "forbidden": (403, "You may not do this."),
    "unknown": (404, "There is no such thing, or it is not yours."),
    "busy": (409, "The thread has not finished its earlier work."),
    "state": (409, "The thread's status does not allow this."),
    "incompatible": (409, "This server's code cannot open the thread."),
    "answered": (409, "This question was already answered."),
    "expired": (409, "This question's deadline has passed."),
    "withdrawn": (409, "This question was withdrawn."),
    "ambiguous": (409, "Several questions are open; name one."),
    "cursor": (410, "The events after this cursor are not kept. Read the thread again, and go on from its cursor."),
    "too_large": (413, "The body is over the limit of 1 MiB."),
    "media_type": (415, "Send the body as JSON, with Content-Type: application/json."),
    "malformed": (422, "The body is not JSON."),
    "invalid": (422, "A value in the request is not valid."),
    "limit": (422, "A name is empty, too long or holds a NUL, a value is too large or too deep, or a queue is full."),
    "internal": (500, "The server failed. Its log has the cause."),
    "unavailable": (503, "The database cannot be reached. Try again later, with the same Idempotency-Key."),
}
_BY_STATUS = {401: "unauthenticated", 403: "forbidden", 404: "unknown", 405: "method"}
_BY_CLASS: dict[type[Exception], str] = {
    ilmek.ThreadBusyError: "busy",
    ilmek.ThreadStateError: "state",
    ilmek.IncompatibleThreadError: "incompatible",
    ilmek.LimitError: "limit",
    ilmek.ArgumentError: "invalid",
    ilmek.InvalidUpdateError: "invalid",
    ilmek.SerializationError: "invalid",
    ilmek.StorageError: "unavailable",
}


class Misfit(TypedDict):
    """A place in the input, the answer or the request, and what is wrong there."""

    path: list[str | int]
    message: str


class ProblemDocument(TypedDict):
    """`reason` is for programs, and `detail` for people."""

    type: str
    title: str
    status: int
    detail: str
    reason: str
    errors: NotRequired[list[Misfit]]
    yours: NotRequired[bool]
    answered_by: NotRequired[str | None]


class Problem(Exception):
    """All of it is shown to whoever asked."""

    def __init__(self, reason: str, detail: str | None = None, **members: Any) -> None:
        self.reason = reason
        self.status, usual = _REASONS[reason]
        self.detail = detail or usual
        self.members = members

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}.get(self.status)
        return _document(self.status, self.reason, self.detail, headers, **self.members)


def invalid(misfits: Sequence[Misfit]) -> Problem:
    misfits = misfits[:MOST_MISFITS]
    places = [".".join(str(step)[:100] for step in each["path"]) for each in misfits]
    lines = [f"{place}: {each['message']}".removeprefix(": ") for place, each in zip(places, misfits, strict=True)]
    return Problem("invalid", "; ".join(lines), errors=misfits)


def problem_of(error: Exception, *, for_operator: bool) -> Problem:
    """An error's own text may name hidden fields, other people's pauses or the database, so only operators get it."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, RequestValidationError):
        found = error.errors()[:MOST_MISFITS]
        return invalid([Misfit(path=list(each["loc"][1:]), message=each["msg"]) for each in found])
    if isinstance(error, ilmek.ResumeError):
        reason: str = error.reason
    else:
        reason = next((name for kind, name in _BY_CLASS.items() if isinstance(error, kind)), "internal")
    if reason == "internal":
        logger.error("a request failed", exc_info=error)
        return Problem(reason)
    if reason == "unavailable":
        logger.warning("a request could not use the database: %s", error)
    return Problem(reason, str(error) if for_operator else None)


async def answer_http_error(request: Request, error: Exception) -> Response:
    """For an unknown path or method, and for what `authenticate` raises."""
    assert isinstance(error, HTTPException)
    return _document(error.status_code, _BY_STATUS.get(error.status_code, "refused"), str(error.detail), error.headers)


def _document(status: int, reason: str, detail: str, headers: Mapping[str, str] | None, **members: Any) -> Response:
    document = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return json_response({**document, "reason": reason, **members}, status, headers, MEDIA_TYPE)
