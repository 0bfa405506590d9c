"""Lists in pages, with a cursor that clients treat as opaque."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Query, Response
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter
from pydantic_core import to_json
from typing_extensions import TypedDict

from ilmek.web.encoding import json_response
from ilmek.web.problems import Problem

T = TypeVar("T")
Row = TypeVar("Row", bound=BaseModel)

_PLACE = TypeAdapter(tuple[AwareDatetime, Annotated[str, Field(pattern=r"^[^\x00]+$")]])

Limit = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str | None, Query(description="The `next` of the page before.")]


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: str | None


def page_response(items: Sequence[object], last: object = None) -> Response:
    """`last` is the place of the last item, if more follow it."""
    cursor = None if last is None else base64.urlsafe_b64encode(to_json(last)).decode().rstrip("=")
    return json_response(Page(items=list(items), next=cursor))


def place_of(cursor: str, form: TypeAdapter[T]) -> T:
    try:
        return form.validate_json(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise Problem("invalid", "`after` takes the `next` of the page before, unchanged.") from None


async def listing(
    kind: type[Row],
    key: str,
    read: Callable[[Row | None], Awaitable[list[Row]]],
    show: Callable[[list[Row]], Awaitable[list[dict[str, Any]]]],
    after: str | None,
    limit: int,
) -> Response:
    """A page of one of the checkpointer's lists, which are ordered by `created_at` and `key`.

    `read` gives `limit + 1` rows, and `show` leaves out those that are hidden. A cursor never names a hidden one.
    """
    last = None
    if after is not None:
        place: dict[str, Any] = dict(zip(("created_at", key), place_of(after, _PLACE), strict=True))
        last = kind.model_construct(**place)
    shown: list[dict[str, Any]] = []
    while True:
        rows = await read(last)
        shown += await show(rows)
        if len(shown) > limit:
            return page_response(shown[:limit], (shown[limit - 1]["created_at"], shown[limit - 1][key]))
        if len(rows) <= limit:
            return page_response(shown)
        last = rows[-1]


async def _labels(
    label: Annotated[list[str] | None, Query(description="`name=value`; each one must match.")] = None,
) -> dict[str, str] | None:
    labels: dict[str, str] = {}
    for pair in label or ():
        name, equals, value = pair.partition("=")
        if not equals or labels.setdefault(name, value) != value:
            raise Problem("invalid", "`label` takes name=value, as in label=tenant=acme, with one value for a name.")
    return labels or None


Labels = Annotated[dict[str, str] | None, Depends(_labels)]
