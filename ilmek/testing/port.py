"""The tests of the port itself."""

import asyncio
from itertools import product

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.commits import read_state
from ilmek.storage.extensions import JournalTails
from ilmek.storage.rows import CheckpointRow, EntryRow, PauseRow, ThreadRow, Transition
from ilmek.testing.samples import (
    AWKWARD,
    FAR_FUTURE,
    a_checkpoint,
    a_pause,
    a_thread,
    an_entry,
    create,
    next_of,
    open_pauses,
    seqs,
    stored,
)


class PortSuite:
    async def test_an_unknown_thread_is_empty(self, checkpointer: Checkpointer) -> None:
        for loaded in (await checkpointer.read_thread("t1"), await checkpointer.read_state("t1", request_id="r")):
            assert loaded.now > 1_600_000_000_000_000
            assert not any(loaded[1:])
        assert not await checkpointer.read_checkpoints(1, before=None, limit=5)
        assert not await checkpointer.read_entries(1)
        assert await checkpointer.count_checkpoints(1, before=9) == 0
        assert not await checkpointer.write_transition(Transition(a_thread(revision=2)))
        assert not await checkpointer.write_append(1, "held", [an_entry(1)])
        assert not await checkpointer.write_renewal(1, "held")
        assert not await checkpointer.drop_thread(1)

    async def test_every_field_comes_back(self, checkpointer: Checkpointer) -> None:
        for count in (1, 3):
            name, big = (f"{count}{AWKWARD}" + "".join(map(chr, range(0x20000, 0x2FFFF, 251))))[:255], 2**63 - 9
            row = ThreadRow(name, big + count, name, big, "error", 1, None, big, AWKWARD, name, big, "p", "s", 1, big)
            checkpoints = [
                CheckpointRow(n + 1, n or None, 1, big, big, not n, AWKWARD, "NULL", n or None, big)
                for n in range(count)
            ]
            entries = [EntryRow(1, n, name, AWKWARD, "step", "", big) for n in range(count)]
            opened = [PauseRow(f"{count}{n}", name, name, name, big, big if n else None, AWKWARD) for n in range(count)]
            await create(checkpointer, row, checkpoints=checkpoints, entries=entries, opened=opened, request_id=name)
            loaded = await checkpointer.read_state(name, request_id=name)
            assert (loaded.thread, list(loaded.checkpoints), list(loaded.entries)) == (row, checkpoints, entries)
            assert loaded.request_seen is True and loaded.checkpoints[0].is_snapshot is True
            assert await open_pauses(checkpointer, graph=name, node=name) == opened

    async def test_a_taken_id_or_uid_is_not_created_again(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer)
        for rival in (a_thread(), a_thread(2, thread_id="t1"), a_thread(1, thread_id="t2")):
            assert not await checkpointer.write_transition(Transition(rival, [a_checkpoint(1)]))
            assert not await checkpointer.read_checkpoints(rival.uid, before=None, limit=1)
        assert await stored(checkpointer) == row
        await create(checkpointer, a_thread(3, thread_id="T1"))

    async def test_a_transition_out_of_turn_stores_nothing(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer, checkpoints=[a_checkpoint(1)], opened=[a_pause("a")])
        assert await checkpointer.write_transition(Transition(next_of(row)))
        before = await checkpointer.read_state("t1", request_id="r")
        for wrong in (next_of(row), row._replace(revision=4), row._replace(revision=3, uid=2)):
            stale = Transition(
                wrong._replace(status="done"), [a_checkpoint(2)], [an_entry(1)], [a_pause("b")], ["a"], "r"
            )
            assert not await checkpointer.write_transition(stale)
        assert (await checkpointer.read_state("t1", request_id="r"))[1:] == before[1:]
        assert await open_pauses(checkpointer) == [a_pause("a")]

    async def test_one_of_racing_transitions_wins(self, checkpointer: Checkpointer) -> None:
        for revision in (1, 2, 3):
            rivals = [
                Transition(a_thread(revision=revision, stamps=str(n)), entries=[an_entry(n, revision)])
                for n in range(8)
            ]
            won = await asyncio.gather(*map(checkpointer.write_transition, rivals))
            assert won.count(True) == 1
            assert (await stored(checkpointer)).stamps == str(won.index(True))
            assert seqs(await checkpointer.read_entries(1, scope=revision)) == [won.index(True)]

    async def test_the_backend_times_the_lease(self, checkpointer: Checkpointer) -> None:
        lease = round(checkpointer.lease * 1e6)

        async def write(row: ThreadRow) -> ThreadRow:
            start = (await checkpointer.read_thread("t1")).now
            row = await create(checkpointer, row._replace(due_at=5))
            assert row.due_at is not None
            assert start <= row.due_at - lease <= (await checkpointer.read_thread("t1")).now
            return row

        first = await write(a_thread())
        kept = await create(checkpointer, next_of(first, due_at=5))
        assert kept.due_at == first.due_at
        taken = await write(next_of(kept, lease="other"))
        assert (await create(checkpointer, next_of(taken, lease=None, due_at=5))).due_at == 5

    async def test_only_the_holder_renews(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer)
        await asyncio.sleep(0.002)
        assert not await checkpointer.write_renewal(1, "other")
        assert await stored(checkpointer) == row
        assert await checkpointer.write_renewal(1, "held")
        renewed = await stored(checkpointer)
        assert row.due_at and renewed.due_at and renewed.due_at > row.due_at
        assert renewed._replace(due_at=row.due_at) == row

    async def test_only_the_holder_appends(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer, checkpoints=[a_checkpoint(1)])
        assert await checkpointer.write_append(1, "held", [an_entry(1)])
        assert await checkpointer.write_append(1, "held", [], a_checkpoint(2))
        for lease in ("other", None):
            row = await create(checkpointer, next_of(row, lease=lease))
            assert not await checkpointer.write_append(1, "held", [an_entry(2), an_entry(3)], a_checkpoint(3))
            assert not await checkpointer.write_append(1, "held", [an_entry(1)])
        assert seqs(await checkpointer.read_entries(1)) == [1]
        assert seqs((await checkpointer.read_state("t1")).checkpoints) == [1, 2]

    async def test_a_lapsed_lease_is_stalled_and_still_writes(self, checkpointer: Checkpointer) -> None:
        live = await create(checkpointer, a_thread(2))
        checkpointer.lease = 0.001
        lapsed = await create(checkpointer)
        while (await checkpointer.read_thread("t1")).now < (lapsed.due_at or 0):
            await asyncio.sleep(0.001)
        for graph, (status, row) in product((None, "g"), (("running", live), ("stalled", lapsed))):
            assert list((await checkpointer.read_threads(graph=graph, status=status, limit=1, after=None))[1]) == [row]
        assert list((await checkpointer.read_due("g", version=1, limit=9, after=None))[1]) == [lapsed]
        assert await checkpointer.write_append(1, "held", [an_entry(1)])
        assert await checkpointer.write_renewal(1, "held")

    async def test_a_takeover_needs_a_lapsed_lease(self, checkpointer: Checkpointer) -> None:
        held = await create(checkpointer)
        assert not await checkpointer.write_transition(Transition(next_of(held, lease=None), if_lapsed=True))
        assert await stored(checkpointer) == held
        lapsed = await create(checkpointer, a_thread(2, lease=None, due_at=10))
        assert await checkpointer.write_transition(Transition(next_of(lapsed, crashes=1), if_lapsed=True))

    async def test_stored_rows_are_left_alone(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer, checkpoints=[a_checkpoint(1)], entries=[an_entry(1)], request_id="r")
        entry, checkpoint = an_entry(1, value="2"), a_checkpoint(1, state="{}")
        assert await checkpointer.write_append(1, "held", [entry])
        assert await checkpointer.write_append(1, "held", [entry, an_entry(2)], checkpoint)
        await create(checkpointer, next_of(row), checkpoints=[checkpoint], entries=[entry, an_entry(3)], request_id="r")
        loaded = await checkpointer.read_state("t1")
        assert list(loaded.entries) == [an_entry(1), an_entry(2), an_entry(3)]
        assert list(loaded.checkpoints) == [a_checkpoint(1)]

    async def test_no_append_lands_after_a_takeover(self, checkpointer: Checkpointer) -> None:
        async def take_over(row: ThreadRow) -> list[int]:
            assert await checkpointer.write_transition(Transition(next_of(row, lease="other")))
            return seqs(await checkpointer.read_entries(row.uid))

        for uid in range(1, 9):
            row = await create(checkpointer, a_thread(uid))
            early = [asyncio.ensure_future(checkpointer.write_append(uid, "held", [an_entry(n)])) for n in range(uid)]
            seen = asyncio.ensure_future(take_over(row))
            late = [checkpointer.write_append(uid, "held", [an_entry(n)]) for n in range(uid, 12)]
            accepted = [n for n, stored in enumerate(await asyncio.gather(*early, *late)) if stored]
            assert await seen == accepted == seqs(await checkpointer.read_entries(uid))

    async def test_a_refused_write_does_not_fail_its_neighbours(self, checkpointer: Checkpointer) -> None:
        await create(checkpointer)
        writes = [checkpointer.write_append(1, "held" if n % 2 else "other", [an_entry(n)]) for n in range(20)]
        assert await asyncio.gather(*writes) == [False, True] * 10
        assert seqs(await checkpointer.read_entries(1)) == list(range(1, 20, 2))

    async def test_a_reading_is_of_one_instant(self, checkpointer: Checkpointer) -> None:
        async def advance() -> None:
            for n in range(2, 30):
                await checkpointer.write_transition(
                    Transition(a_thread(revision=n), [a_checkpoint(n)], [an_entry(n, n)])
                )

        await create(checkpointer, checkpoints=[a_checkpoint(1)], entries=[an_entry(1)])
        writing = asyncio.ensure_future(advance())
        while not writing.done():
            _, row, checkpoints, entries, _ = await checkpointer.read_state("t1")
            assert row and [row.revision] == seqs(checkpoints[-1:]) == seqs(entries)
            await asyncio.sleep(0)
        await writing

    async def test_cancelled_calls_leave_it_usable(self, checkpointer: Checkpointer) -> None:
        await create(checkpointer)
        for n in range(12):
            pair = [an_entry(1, n), an_entry(2, n)]
            calls = asyncio.gather(checkpointer.read_state("t1"), checkpointer.write_append(1, "held", pair))
            for _ in range(n):
                await asyncio.sleep(0)
            calls.cancel()
            await asyncio.gather(calls, return_exceptions=True)
            assert list(await checkpointer.read_entries(1, scope=n)) in ([], pair)
        assert await checkpointer.write_append(1, "held", [an_entry(1, 99)])

    async def test_a_state_runs_from_the_nearest_snapshot(self, checkpointer: Checkpointer) -> None:
        checkpoints = [a_checkpoint(n, is_snapshot=n in (1, 4), scope=min(n, 5)) for n in range(1, 7)]
        await create(checkpointer, checkpoints=checkpoints, entries=[an_entry(2, 5), an_entry(1, 5), an_entry(7, 3)])
        await create(
            checkpointer, a_thread(2), checkpoints=[a_checkpoint(5, is_snapshot=True)], entries=[an_entry(9, 5)]
        )
        for at, known, chain, entries in [
            (None, None, [4, 5, 6], [1, 2]),
            (None, 6, [6], [1, 2]),
            (None, 5, [4, 5, 6], [1, 2]),
            (3, None, [1, 2, 3], [7]),
            (3, 3, [3], [7]),
            (4, None, [4], []),
            (7, 7, [], []),
        ]:
            loaded = await checkpointer.read_state("t1", at=at, known=known)
            assert loaded.thread and (seqs(loaded.checkpoints), seqs(loaded.entries)) == (chain, entries)
        assert seqs(await checkpointer.read_entries(1)) == [7, 1, 2]
        for before, limit, chain in [(None, 1, [4, 5, 6]), (None, 4, [*range(1, 7)]), (5, 1, [4]), (1, 9, [])]:
            assert seqs(await checkpointer.read_checkpoints(1, before=before, limit=limit)) == chain

    async def test_the_end_of_a_journal(self, checkpointer: Checkpointer) -> None:
        """For a backend with `JournalTails`; one without it gives the whole journal."""
        checkpoints = [a_checkpoint(n, is_snapshot=n == 1, scope=n) for n in (1, 2)]
        entries = [an_entry(9), *(an_entry(n, 2) for n in (3, 1, 2))]
        await create(checkpointer, checkpoints=checkpoints, entries=entries, request_id="r")
        for since, tail in [((2, 2), [2, 3]), ((2, 4), []), ((1, 9), [1, 2, 3])]:
            loaded = await read_state(checkpointer, "t1", known=2, request_id="r", since=since)
            assert loaded.thread and loaded.request_seen and seqs(loaded.checkpoints) == [2]
            assert seqs(loaded.entries) == (tail if checkpointer.extension(JournalTails) else [1, 2, 3])
            assert (await read_state(checkpointer, "t2", since=since)).thread is None

    async def test_requests_are_remembered_per_thread(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer, request_id="a")
        await create(checkpointer, next_of(row), request_id="b")
        await create(checkpointer, a_thread(2), request_id="c")
        seen = [(await checkpointer.read_state("t1", request_id=each)).request_seen for each in ("a", "b", "c", None)]
        assert seen == [True, True, False, False]

    async def test_pauses_open_reopen_and_close(self, checkpointer: Checkpointer) -> None:
        row = await create(checkpointer, opened=[a_pause(token) for token in "abcd"])
        reopened = a_pause("a", document='"again"', deadline=FAR_FUTURE)
        row = await create(checkpointer, next_of(row), opened=[reopened], closed=["b", "c", "f"])
        assert await open_pauses(checkpointer) == [reopened, a_pause("d")]
        await create(checkpointer, next_of(row), closed=["d"])
        assert await open_pauses(checkpointer) == [reopened]

    async def test_pages_of_pauses(self, checkpointer: Checkpointer) -> None:
        rows = [
            PauseRow(f"{n * 37 % 64:02x}", f"t{n % 4}", "gh"[n % 2], "abc"[n % 3], n % 5, None if n % 7 else 1, "{}")
            for n in range(64)
        ]
        for uid in range(4):
            await create(checkpointer, a_thread(uid, graph="gh"[uid % 2]), opened=rows[uid::4])
        rows = sorted((row for row in rows if row.deadline is None), key=lambda row: (row.created_at, row.token))
        for graph, node, thread_id in product((None, "g", "h", "f"), (None, "a", "c"), (None, "t1")):
            left = [
                r
                for r in rows
                if graph in (None, r.graph) and node in (None, r.node) and thread_id in (None, r.thread_id)
            ]
            after = None
            while page := await open_pauses(
                checkpointer, graph=graph, node=node, thread_id=thread_id, limit=4, after=after
            ):
                assert page == left[:4]
                left, after = left[4:], (page[-1].created_at, page[-1].token)
            assert not left

    async def test_pages_of_threads(self, checkpointer: Checkpointer) -> None:
        rows = [
            a_thread(n, thread_id=f"{'aBé_Z𠀀ﬁ'[n % 7]}{n}", graph="gh"[n % 2], lease=None, created_at=n % 5)._replace(
                status=("done", "error", "queued")[n % 3]
            )
            for n in range(42)
        ]
        await asyncio.gather(*(create(checkpointer, row) for row in rows))
        rows.sort(key=lambda row: (row.created_at, row.thread_id))
        for graph, status in product((None, "g", "h", "f"), (None, "done", "queued", "stalled")):
            left, after = [row for row in rows if graph in (None, row.graph) and status in (None, row.status)], None
            while True:
                now, page = await checkpointer.read_threads(graph=graph, status=status, limit=4, after=after)
                assert now > 0 and list(page) == left[:4]
                if not page:
                    break
                left, after = left[4:], (page[-1].created_at, page[-1].thread_id)

    async def test_counts_of_threads(self, checkpointer: Checkpointer) -> None:
        """For a backend with `Counts`; one without it is counted through its pages."""
        assert await checkpointer.stats() == []
        for uid, (graph, status) in enumerate([("h", "error"), ("g", "done"), ("g", "error"), ("g", "error")]):
            await create(checkpointer, a_thread(uid, graph=graph, status=status, lease=None, updated_at=90 - uid))
        await create(checkpointer, a_thread(4))
        checkpointer.lease = 0.001
        lapsed = await create(checkpointer, a_thread(5))
        while (await checkpointer.read_thread("t5")).now < (lapsed.due_at or 0):
            await asyncio.sleep(0.001)
        counts = await checkpointer.stats()
        assert [(c.graph, c.status, c.count, c.waiting_since and c.waiting_since.microsecond) for c in counts] == [
            ("g", "done", 1, None),
            ("g", "error", 2, 87),
            ("g", "running", 1, None),
            ("g", "stalled", 1, 10),
            ("h", "error", 1, 90),
        ]

    async def test_pages_of_due_threads(self, checkpointer: Checkpointer) -> None:
        times = (None, 3, FAR_FUTURE, 1, 2)
        rows = [a_thread(n, graph="gh"[n % 2], version=n % 3 + 1, lease=None, due_at=times[n % 5]) for n in range(60)]
        await asyncio.gather(*(create(checkpointer, row) for row in rows))
        rows = sorted((row for row in rows if row.due_at in (1, 2, 3)), key=lambda row: (row.due_at, row.thread_id))
        for graph, version in product("fgh", (1, 3)):
            left, after = [row for row in rows if row.graph == graph and row.version <= version], None
            while True:
                now, page = await checkpointer.read_due(graph, version=version, limit=4, after=after)
                assert now > 0 and list(page) == left[:4]
                if not page:
                    break
                left, after = left[4:], (page[-1].due_at or 0, page[-1].thread_id)

    async def test_old_checkpoints_and_entries_are_dropped_in_batches(self, checkpointer: Checkpointer) -> None:
        checkpoints, entries = [a_checkpoint(n) for n in range(1, 8)], [an_entry(n, n // 2) for n in range(8)]
        for uid in (1, 2):
            await create(checkpointer, a_thread(uid), checkpoints=checkpoints, entries=entries)
        await checkpointer.write_snapshot(1, 6, "{}", "[1]")
        await checkpointer.write_snapshot(1, 9, "{}", "[1]")
        assert await checkpointer.count_checkpoints(1, before=6) == 5
        assert await checkpointer.drop_checkpoints(1, before=6, limit=3) == 3
        assert seqs(await checkpointer.read_checkpoints(1, before=None, limit=9)) == [1, 2, 6, 7]
        assert [await checkpointer.drop_checkpoints(1, before=6, limit=3) for _ in range(2)] == [2, 0]
        assert [await checkpointer.drop_entries(1, before=3, limit=4) for _ in range(3)] == [4, 2, 0]
        snapshot = a_checkpoint(6, is_snapshot=True, parent=None, state="{}", tasks="[1]")
        assert list((await checkpointer.read_state("t1")).checkpoints) == [snapshot, a_checkpoint(7)]
        assert seqs(await checkpointer.read_entries(1)) == [6, 7]
        assert list((await checkpointer.read_state("t2")).checkpoints) == checkpoints
        assert list(await checkpointer.read_entries(2)) == entries

    async def test_a_dropped_thread_leaves_nothing(self, checkpointer: Checkpointer) -> None:
        for uid, revision in ((2, None), (1, None), (1, 1)):
            parts = {"checkpoints": [a_checkpoint(1)], "entries": [an_entry(1)], "request_id": "r"}
            await create(checkpointer, a_thread(uid), opened=[a_pause(str(uid), thread_id=f"t{uid}")], **parts)
            assert not await checkpointer.drop_thread(uid, revision=2)
            assert all(await checkpointer.read_state(f"t{uid}", request_id="r"))
            if uid == 1:
                assert await checkpointer.drop_thread(1, revision=revision)
        await create(checkpointer)
        assert not any((await checkpointer.read_state("t1", request_id="r"))[2:])
        assert not await checkpointer.read_entries(1)
        assert all(await checkpointer.read_state("t2", request_id="r"))
        assert await open_pauses(checkpointer) == [a_pause("2", thread_id="t2")]

    async def test_writes_that_race_a_drop_leave_nothing(self, checkpointer: Checkpointer) -> None:
        for uid in range(8):
            row = await create(checkpointer, a_thread(uid))
            await asyncio.gather(
                checkpointer.write_transition(Transition(next_of(row), opened=[a_pause("a", thread_id=row.thread_id)])),
                checkpointer.write_append(uid, "held", [an_entry(1)]),
                checkpointer.drop_thread(uid),
                checkpointer.write_append(uid, "held", [an_entry(2)]),
            )
            assert not await checkpointer.read_entries(uid) and not await open_pauses(checkpointer)

    async def test_large_batches_and_values(self, checkpointer: Checkpointer) -> None:
        opened = [a_pause(f"{n:04x}") for n in range(5_000)]
        entries, checkpoint = [an_entry(n) for n in range(10_000)], a_checkpoint(1, state="ğ" * 2_000_000)
        row = await create(checkpointer, opened=opened)
        assert await checkpointer.write_append(1, "held", entries, checkpoint)
        loaded = await checkpointer.read_state("t1")
        assert (list(loaded.checkpoints), list(loaded.entries)) == ([checkpoint], entries)
        await create(checkpointer, next_of(row), closed=[pause.token for pause in opened[1:]])
        assert await open_pauses(checkpointer) == opened[:1]
