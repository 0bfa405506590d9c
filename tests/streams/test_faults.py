"""Stored events through a fault at each write, and through the model's random calls."""

import dataclasses
import itertools

import pytest

from ilmek import InMemoryCheckpointer, StorageError, get_thread, recover, resume, run
from ilmek.storage import Attachments, DetailedRows, StoredEvents, TransientStorageError
from ilmek.storage.streams import retention
from ilmek_sql import SQLCheckpointer
from tests.faults import test_model as modelled
from tests.faults.tap import Tap
from tests.streams.support import all_stored, assert_ordered, is_whole, outline, publishing, saying, stored, text_of
from tests.support.clock import lapse
from tests.support.graphs import until


class _TappedAttachments(Attachments):
    def __init__(self, tap):
        self._tap = tap

    async def write_transition(self, *args):
        return await self._forward("write_transition", args)

    async def write_append(self, *args):
        return await self._forward("write_append", args)

    async def _forward(self, name, args):
        if self._tap.dead:
            self._tap.die()
        inner = Tap(self._tap.backend, self._tap.hook)
        inner.backend = self._tap.backend.extension(Attachments)
        return await inner._forward(name, args, {})


class EventTap(Tap):
    def extensions(self):
        return [_TappedAttachments(self), *map(self.backend.extension, (DetailedRows, StoredEvents))]


async def answer(state, ctx):
    async def say(word):
        """It goes on only once a reader could have seen the word, so that each word is a write."""

        async def is_seen():
            events = await all_stored(ctx.deps.backend, ctx.thread_id)
            return ctx.deps.dead or word in text_of(event for event in events if event.run_id == ctx.run_id)

        ctx.emit_token(word)
        await until(is_seen)

    await ctx.step("one", say, "one ")
    await ctx.interrupt("Go on?")
    await ctx.step("two", say, "two ")


CHAT = publishing(answer, saying("three"))


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("fault", ["crash", "lost connection"])
async def test_a_fault_at_any_write_leaves_the_stream_whole(checkpointer, fault, side):
    async def live(point):
        """Gives whether the thread made that many writes."""
        thread_id, writes, seen = f"t{point}", itertools.count(1), []

        async def hook(at, method):
            if at == side and method != "write_renewal" and next(writes) in (point, point + 1):
                if fault == "crash":  # the second crash falls on the takeover
                    tap.die()
                raise TransientStorageError("connection lost")

        while True:
            events = await all_stored(checkpointer, thread_id)
            assert events[: len(seen)] == seen
            seen, thread = events, await get_thread(CHAT, thread_id=thread_id, checkpointer=checkpointer)
            if thread and thread.status == "done":
                break
            on = {"thread_id": thread_id, "checkpointer": (tap := EventTap(checkpointer, hook)), "deps": tap}
            try:
                if thread is None:
                    await run(CHAT, **on).submit()
                else:
                    await (resume(CHAT, True, **on) if thread.pending else recover(CHAT, **on))
            except StorageError:
                assert tap.dead
                await lapse(checkpointer, thread_id)
        assert_ordered(events)
        assert [each for each in outline(events) if each not in ("run_start", "stalled")] == ["interrupted", "done"]
        assert events[-1].cursor == thread.cursor
        assert list(dict.fromkeys(text_of(events).replace("three", "three ").split())) == ["one", "two", "three"]
        assert fault == "crash" or text_of(events) == "one two three"
        return next(writes) > point

    point = 1
    while await live(point):
        point += 1
    assert point > 10


@pytest.mark.parametrize("batches", [1, 2])
async def test_dropping_that_is_cut_short_leaves_no_gap(clock, on, checkpointer, monkeypatch, batches):
    for _ in range(3):
        await run(publishing(saying("old")), {}, **on)
    clock.advance(86_401)
    await run(publishing(saying("new")), {}, **on)
    storage, calls = checkpointer.extension(StoredEvents), itertools.count(1)
    drop = type(storage).drop_events

    async def dying(self, uid, *, through, limit):
        if next(calls) > batches:
            raise StorageError("the process died")
        return await drop(self, uid, through=through, limit=limit)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(retention, "_BATCH", 1)
        patch.setattr(type(storage), "drop_events", dying)
        await checkpointer.prune()
    assert_ordered(await all_stored(checkpointer))
    await checkpointer.prune()
    assert text_of(await stored(checkpointer)) == "new"
    assert len(await storage.read_ends(age=0, uid=None, limit=9)) == 1


class Published(modelled.Real):
    new_tap, graph, seen = EventTap, dataclasses.replace(modelled.GRAPH, publish=True), ()
    cursor = 0

    async def look(self):
        events = await all_stored(self.backend, self.thread_id)
        assert events[: len(self.seen)] == list(self.seen)
        assert all(event.cursor > self.cursor for event in events[len(self.seen) :]), "an event came behind a cursor"
        thread = await get_thread(self.graph, thread_id=self.thread_id, checkpointer=self.backend)
        if thread and thread.status != "stalled":
            assert is_whole(events)
        if thread and thread.status not in ("stalled", "queued"):
            assert thread.cursor == thread.start_cursor >= max((event.cursor for event in events), default=0)
        self.seen, self.cursor = events, thread.cursor if thread else 0
        return await super().look()


def test_published_calls_agree_with_the_model():
    modelled.check([InMemoryCheckpointer()], examples=25, real=Published)


def test_published_calls_agree_with_the_model_in_sql(sqlite_url, postgres_url):
    modelled.check([SQLCheckpointer(sqlite_url), SQLCheckpointer(postgres_url)], examples=4, real=Published)
