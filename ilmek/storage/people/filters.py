"""Reading a page of threads or pauses: by the port alone if it can serve the filters, else by tags."""

from collections.abc import Sequence
from typing import NamedTuple

from ilmek.arguments import checked_count
from ilmek.errors import ArgumentError
from ilmek.storage.commits import required, retrying
from ilmek.storage.people.actors import checked_actor, checked_labels, names_of
from ilmek.storage.people.tags import TagQuery, Tags, pause_tags, thread_tags
from ilmek.storage.port import Port
from ilmek.storage.rows import PauseRow, ThreadRow


class Page(NamedTuple):
    limit: int
    after: tuple[int, str] | None
    newest_first: bool

    def query(self, wanted: Sequence[Sequence[str]], unwanted: Sequence[str] = ()) -> TagQuery:
        if not isinstance(self.newest_first, bool):
            raise ArgumentError(f"newest_first must be True or False, not {self.newest_first!r}")
        return TagQuery(wanted, unwanted, checked_count(self.limit, "limit"), self.after, self.newest_first)


async def read_threads(
    port: Port, page: Page, graph: str | None, status: str | None, started_by: object, labels: object
) -> tuple[int, Sequence[ThreadRow]]:
    starter = checked_actor(started_by, "started_by")
    query = page.query([[tag] for tag in thread_tags(checked_labels(labels), starter.id if starter else None)])
    if not query.wanted and not query.newest_first:
        return await retrying(port, port.read_threads, graph=graph, status=status, limit=page.limit, after=page.after)
    tags = required(port, Tags, "listing threads with started_by=, labels= or newest_first=")
    return await retrying(port, tags.read_threads, query, graph=graph, status=status)


async def read_pauses(
    port: Port, page: Page, graph: str | None, node: str | None, thread_id: str | None, actor: object, labels: object
) -> Sequence[PauseRow]:
    names = sorted(names_of(checked)) if (checked := checked_actor(actor, "actor")) else []
    wanted = [pause_tags({}, assignees=names)] if names else []
    query = page.query(wanted + [[tag] for tag in pause_tags(checked_labels(labels))], pause_tags({}, exclude=names))
    if not query.wanted and not query.newest_first:
        return await retrying(
            port, port.read_pauses, graph=graph, node=node, thread_id=thread_id, limit=page.limit, after=page.after
        )
    tags = required(port, Tags, "listing pauses with actor=, labels= or newest_first=")
    return await retrying(port, tags.read_pauses, query, graph=graph, node=node, thread_id=thread_id)
