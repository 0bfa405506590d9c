"""The checkpointer's pages as whole lists."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_PAGE = 500


async def every(read: Callable[..., Awaitable[list[T]]], **filters: Any) -> AsyncIterator[T]:
    after = None
    while True:
        page = await read(**filters, limit=_PAGE, after=after)
        for item in page:
            yield item
        if len(page) < _PAGE:
            return
        after = page[-1]


async def merged(lists: list[AsyncIterator[T]], key: Callable[[T], Any], reverse: bool = False) -> AsyncIterator[T]:
    """Merge sorted lists into one sorted list."""
    heads = {each: head for each in lists if (head := await anext(each, None)) is not None}
    while heads:
        first = (max if reverse else min)(heads, key=lambda each: key(heads[each]))
        yield heads.pop(first)
        if (head := await anext(first, None)) is not None:
            heads[first] = head


async def each_of(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
