"""The tests of `Tags`."""

import random
from collections.abc import Sequence
from itertools import product
from typing import Any

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.extensions import Attachment, Attachments
from ilmek.storage.people.tags import TagQuery, TagRow, Tags
from ilmek.storage.rows import ThreadRow, Transition
from ilmek.testing.samples import AWKWARD, FAR_FUTURE, a_pause, a_thread, next_of, offered

_QUERIES = [([], []), ([["a"]], []), ([["a"], ["b"]], []), ([["a", "c"], ["b"]], ["d"]), ([["a"], ["none"]], [])]


async def _write(backend: Checkpointer, row: ThreadRow, *attachments: Attachment, **parts: Any) -> bool:
    return await offered(backend, Attachments).write_transition(Transition(row, **parts), attachments)


async def _threads_with(backend: Checkpointer, tag: str) -> list[str]:
    _, rows = await offered(backend, Tags).read_threads(TagQuery([[tag]], [], 10, None, False), graph=None, status=None)
    return [row.thread_id for row in rows]


def _matches(own: Sequence[str], wanted: list[list[str]], unwanted: list[str]) -> bool:
    return all(set(own) & set(each) for each in wanted) and not set(own) & set(unwanted)


class TagsSuite:
    async def test_tags_change_only_with_their_write(self, checkpointer: Checkpointer) -> None:
        tags, row = offered(checkpointer, Tags), a_thread(thread_id=AWKWARD)
        a, b, c = (TagRow(1, AWKWARD, tag, row.created_at) for tag in "abc")
        assert await _write(checkpointer, row, tags.tagging([a, b]))
        assert not await _write(checkpointer, row, tags.tagging([c]), tags.untagging(1, AWKWARD, ["a"]))
        assert [await _threads_with(checkpointer, tag) for tag in "abc"] == [[AWKWARD], [AWKWARD], []]
        row = next_of(row)
        assert await _write(checkpointer, row, tags.tagging([b, c]), tags.untagging(1, AWKWARD, ["a"]))
        assert [await _threads_with(checkpointer, tag) for tag in "abc"] == [[], [AWKWARD], [AWKWARD]]
        assert await _write(checkpointer, next_of(row), tags.untagging(1, AWKWARD))
        assert [await _threads_with(checkpointer, tag) for tag in "abc"] == [[], [], []]

    async def test_tags_are_deleted_with_their_thread(self, checkpointer: Checkpointer) -> None:
        tags = offered(checkpointer, Tags)
        for uid in (1, 2):
            assert await _write(checkpointer, a_thread(uid), tags.tagging([TagRow(uid, f"t{uid}", "a", 10)]))
        assert await checkpointer.drop_thread(1)
        assert await checkpointer.write_transition(Transition(a_thread(3, thread_id="t1")))
        assert await _threads_with(checkpointer, "a") == ["t2"]

    async def test_threads_are_paged_by_tags_in_both_directions(self, checkpointer: Checkpointer) -> None:
        tags, chance, stored = offered(checkpointer, Tags), random.Random(1), []
        for uid in range(1, 41):
            status, own = chance.choice(["done", "running", "stalled"]), chance.sample("abcd", chance.randrange(5))
            row = a_thread(uid, graph=chance.choice("gh"), created_at=chance.randrange(9))
            row = row._replace(status=status.replace("stalled", "running"), lease="x" if status == "running" else None)
            assert await _write(
                checkpointer, row, tags.tagging([TagRow(uid, row.thread_id, tag, row.created_at) for tag in own])
            )
            stored.append(((row.created_at, row.thread_id), own, {None, row.graph, status}))
        filters = [(None, None), ("g", None), ("g", "done"), (None, "stalled")]
        for (wanted, unwanted), (graph, state), backwards in product(_QUERIES, filters, (False, True)):
            found: list[tuple[int, str]] = []
            while True:
                query = TagQuery(wanted, unwanted, 3, found[-1] if found else None, backwards)
                _, page = await tags.read_threads(query, graph=graph, status=state)
                found += [(row.created_at, row.thread_id) for row in page]
                if len(page) != 3:
                    break
            expected = [
                key for key, own, facts in stored if _matches(own, wanted, unwanted) and {graph, state} <= facts
            ]
            assert found == sorted(expected, reverse=backwards)

    async def test_open_pauses_are_paged_by_tags_in_both_directions(self, checkpointer: Checkpointer) -> None:
        tags, chance, stored = offered(checkpointer, Tags), random.Random(2), []
        for uid in (1, 2):
            pauses, rows = [], [TagRow(uid, f"{uid}ff", tag, 1) for tag in "ab"]  # of a pause that is not listed
            for number in range(25):
                pause = a_pause(f"{uid}{number:02x}", thread_id=f"t{uid}", created_at=chance.randrange(9))
                pauses.append(pause._replace(node=chance.choice("mn"), deadline=chance.choice([None, FAR_FUTURE, 1])))
                own = chance.sample("abcd", chance.randrange(5))
                rows += [TagRow(uid, pause.token, tag, pause.created_at) for tag in own]
                stored += [(pauses[-1], own)] if pauses[-1].deadline != 1 else []
            assert await _write(checkpointer, a_thread(uid), tags.tagging(rows), opened=pauses)
        filters = [(None, None, None), ("g", "n", None), (None, "m", "t2")]
        for (wanted, unwanted), (graph, node, thread_id), backwards in product(_QUERIES, filters, (False, True)):
            found: list[Any] = []
            while True:
                after = (found[-1].created_at, found[-1].token) if found else None
                query = TagQuery(wanted, unwanted, 3, after, backwards)
                found += (page := await tags.read_pauses(query, graph=graph, node=node, thread_id=thread_id))
                if len(page) != 3:
                    break
            expected = [
                row
                for row, own in stored
                if _matches(own, wanted, unwanted) and node in (None, row.node) and thread_id in (None, row.thread_id)
            ]
            assert found == sorted(expected, key=lambda row: (row.created_at, row.token), reverse=backwards)
