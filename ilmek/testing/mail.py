"""The tests of `Mailboxes`, `WaitingInputs` and `Parents`."""

import asyncio
import secrets
from collections.abc import Sequence

from ilmek.storage.checkpointer import Checkpointer
from ilmek.storage.children.parents import NUDGED, Parents
from ilmek.storage.details import details_of, with_details
from ilmek.storage.extensions import Attachment, Attachments
from ilmek.storage.mail.extensions import Delivery, InputRow, Mailboxes, SignalRow, WaitingInputs
from ilmek.storage.rows import Transition
from ilmek.testing.samples import AWKWARD, FAR_FUTURE, a_thread, an_entry, create, next_of, offered, stored


async def _send(
    mail: Mailboxes, value: str, name: str = "n", *, to: str = "t1", request_id: str | None = None, limit: int = 100
) -> Delivery:
    return await mail.write_signal(to, secrets.token_hex(16), name, value, request_id=request_id, limit=limit)


async def _waiting(mail: Mailboxes, thread_id: str = "t1") -> Sequence[SignalRow]:
    return await mail.read_signals(thread_id, {"n": 0}, 1000)


def _values(rows: Sequence[SignalRow]) -> list[str]:
    return [row.value for row in rows]


async def _attach(backend: Checkpointer, *attachments: Attachment, lease: str = "held") -> bool:
    return await offered(backend, Attachments).write_append(1, lease, [an_entry(1)], None, attachments)


class MailboxesSuite:
    async def test_signals_are_read_by_name_and_in_order(self, checkpointer: Checkpointer) -> None:
        mail, before = offered(checkpointer, Mailboxes), (await checkpointer.read_thread("t1")).now
        for name, value in [("n", "1"), (AWKWARD, AWKWARD), ("n", "2"), ("other", "3"), ("n", "4")]:
            assert await _send(mail, value, name) == ("stored", None)
        await mail.write_signal("t2", secrets.token_hex(16), "n", "5", request_id=None, limit=9, sender=AWKWARD)
        assert [row.sender for row in await _waiting(mail, "t2")] == [AWKWARD]
        rows = await mail.read_signals("t1", {"n": 0, AWKWARD: 0, "none": 0}, 2)
        assert [(row.name, row.value) for row in rows] == [("n", "1"), (AWKWARD, AWKWARD), ("n", "2")]
        assert before <= rows[0].at < rows[1].at < rows[2].at
        for after in ({"n": rows[0].at}, {"n": rows[0].at, AWKWARD: rows[1].at}):
            assert _values(await mail.read_signals("t1", after, 5)) == ["2", "4"]
        assert await mail.read_mailbox("t1", set_aside=False, limit=3) == (5, rows)
        assert [await mail.read_newest(each) for each in ("t2", "t3")] == [(await _waiting(mail, "t2"))[0].at, None]
        assert await mail.read_newest("t1") == (await mail.read_mailbox("t1", set_aside=False, limit=9))[1][-1].at
        assert (await mail.read_mailboxes(after="", limit=1))[1] == ["t1"]
        assert (await mail.read_mailboxes(after="t1", limit=5))[1] == ["t2"]

    async def test_a_signal_leaves_only_with_an_accepted_write(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        await create(checkpointer)
        for value in "123":
            await _send(mail, value)
        first, second, third = await _waiting(mail)
        changes = mail.taking([first.key]), mail.setting_aside(second.key, AWKWARD)
        assert not await _attach(checkpointer, *changes, lease="lost")
        assert len(await _waiting(mail)) == 3
        for _ in range(2):
            assert await _attach(checkpointer, *changes)
            assert await _waiting(mail) == [third]
            assert await mail.read_mailbox("t1", set_aside=True, limit=5) == (1, [second._replace(reason=AWKWARD)])

    async def test_keys_and_request_ids_outlast_a_take(self, checkpointer: Checkpointer) -> None:
        mail, key = offered(checkpointer, Mailboxes), secrets.token_hex(16)
        await create(checkpointer)
        outcomes = await asyncio.gather(*(_send(mail, "1", request_id="r") for _ in range(8)))
        assert sorted(each.outcome for each in outcomes) == ["repeated"] * 7 + ["stored"]
        assert (await _send(mail, "1", to="t2", request_id="r")).outcome == "stored"
        for left in (2, 0):
            assert (await mail.write_signal("t1", key, "n", "2", request_id=None, limit=9)).outcome == "stored"
            rows = await _waiting(mail)
            assert len(rows) == left
            await _attach(checkpointer, mail.taking([row.key for row in rows]))
            await mail.drop_taken("t1", until=0)
        await _send(mail, "3")
        await mail.drop_taken("t1", until=FAR_FUTURE)
        assert (await _send(mail, "1", request_id="r")).outcome == "repeated"
        await mail.write_signal("t1", key, "n", "2", request_id=None, limit=9)
        assert _values(await _waiting(mail)) == ["3", "2"]

    async def test_a_mailbox_holds_its_limit_exactly(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        await create(checkpointer)
        await _send(mail, "0", request_id="r")
        for room in (4, 2):
            outcomes = await asyncio.gather(*(_send(mail, "1", limit=5) for _ in range(8)))
            assert sorted(each.outcome for each in outcomes) == ["full"] * (8 - room) + ["stored"] * room
            assert (await _send(mail, "0", request_id="r", limit=5)).outcome == "repeated"
            first, second, *_ = await _waiting(mail)
            await _attach(checkpointer, mail.taking([first.key]), mail.setting_aside(second.key, "why"))

    async def test_a_watched_name_rings_its_thread_once(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        row = await create(checkpointer, a_thread(stamps="s" * 192))
        assert await mail.write_watch("t1", "held", ["old"])
        assert await mail.write_watch("t1", "held", ["n", AWKWARD])
        assert not await mail.write_watch("t1", "lost", ["old"])
        assert not await mail.write_watch("t2", "held", ["old"])
        assert await _send(mail, "1", "old") == ("stored", None)
        assert await stored(checkpointer) == row
        key = secrets.token_hex(16)
        assert await mail.write_signal("t1", key, AWKWARD, "2", request_id=None, limit=9) == ("stored", "g")
        assert await _send(mail, "3") == ("stored", None)
        assert await stored(checkpointer) == next_of(row, stamps=key[:12] + "s" * 180)

    async def test_a_ring_makes_only_a_waiting_thread_due(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        cases = [("sleeping", None), ("interrupted", FAR_FUTURE), ("sleeping", 5), ("error", None), ("done", None)]
        for uid, (status, due_at) in enumerate(cases, 1):
            row = await create(checkpointer, a_thread(uid))
            await mail.write_watch(row.thread_id, "held", ["n"])
            await create(checkpointer, next_of(row, status=status, lease=None, due_at=due_at))
            await _send(mail, "1", to=row.thread_id)
        _, due = await checkpointer.read_due("g", version=1, limit=9, after=None)
        assert [row.uid for row in due] == [3, 1, 2] and due[0].due_at == 5

    async def test_a_signal_and_a_halt_never_miss_each_other(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)

        async def has_noticed(uid: int) -> bool:
            row = await create(checkpointer, a_thread(uid))
            assert await mail.write_watch(row.thread_id, "held", ["n"])
            asleep = Transition(next_of(row, status="sleeping", lease=None, due_at=None))
            return bool(await _waiting(mail, row.thread_id)) or not await checkpointer.write_transition(asleep)

        async def send(uid: int) -> None:
            for _ in range(uid % 6):
                await checkpointer.read_thread("t0")
            await _send(mail, "1", to=f"t{uid}")

        for uid in range(1, 25):
            noticed, _ = await asyncio.gather(has_noticed(uid), send(uid))
            assert noticed or (await stored(checkpointer, f"t{uid}")).due_at is not None

    async def test_a_removal_by_revision_leaves_the_signals_that_wait(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        await create(checkpointer)
        for value in "123":
            await _send(mail, value, request_id=value)
        first, second, third = await _waiting(mail)
        await _attach(checkpointer, mail.taking([third.key]), mail.setting_aside(second.key, "why"))
        assert await mail.write_watch("t1", "held", ["n"])
        assert await checkpointer.drop_thread(1, revision=1)
        assert (await _waiting(mail), await mail.read_newest("t1")) == ([first], first.at)
        assert await mail.read_mailbox("t1", set_aside=True, limit=1) == (0, [])
        assert [(await _send(mail, "4", request_id=each)).outcome for each in "123"] == ["repeated", "stored", "stored"]

    async def test_mail_goes_with_its_thread_or_unclaimed(self, checkpointer: Checkpointer) -> None:
        mail = offered(checkpointer, Mailboxes)
        await create(checkpointer)
        for thread_id in ("t1", "t2"):
            await _send(mail, "1", to=thread_id, request_id="r")
            await _send(mail, "2", to=thread_id)
            await mail.drop_unclaimed(thread_id, until=(await _waiting(mail, thread_id))[0].at)
        assert not await checkpointer.drop_thread(1, revision=7)
        assert [_values(await _waiting(mail, each)) for each in ("t1", "t2")] == [["1", "2"], ["2"]]
        assert await checkpointer.drop_thread(1)
        await mail.drop_unclaimed("t2", until=FAR_FUTURE)
        assert (await mail.read_mailboxes(after="", limit=5))[1] == []
        for thread_id in ("t1", "t2"):
            await _send(mail, "3", to=thread_id, request_id="r")
            assert _values(await _waiting(mail, thread_id)) == ["3"]


class WaitingInputsSuite:
    async def test_inputs_change_only_with_an_accepted_write(self, checkpointer: Checkpointer) -> None:
        inputs, writes = offered(checkpointer, WaitingInputs), offered(checkpointer, Attachments)
        row = await create(checkpointer)
        rows = [InputRow(number, f"{AWKWARD}{number}", AWKWARD, 10) for number in (1, 2, 3, 4)]
        additions = [inputs.adding(1, each) for each in rows]
        assert not await writes.write_transition(Transition(row), additions)
        assert await inputs.read_inputs(1, first=1, limit=9) == []
        assert await writes.write_transition(Transition(next_of(row)), additions)
        assert await inputs.read_inputs(1, first=2, limit=2) == rows[1:3]
        assert [await inputs.find_input(uid, f"{AWKWARD}3") for uid in (1, 2)] == [3, None]
        await _attach(checkpointer, inputs.settling(1, [1, 3], "done", 7), inputs.setting_aside(1, 2, "aside", "why"))
        done = [each._replace(value=None, outcome="done", checkpoint=7) for each in rows]
        expected = [done[0], rows[1]._replace(outcome="aside", reason="why"), done[2], rows[3]]
        assert await inputs.read_inputs(1, first=1, limit=9) == expected
        await inputs.drop_inputs(1, last=2)
        assert await inputs.read_inputs(1, first=1, limit=9) == expected[1:]
        await checkpointer.drop_thread(1)
        assert await inputs.read_inputs(1, first=1, limit=9) == []


class ParentsSuite:
    async def test_children_move_their_parents_revision_once(self, checkpointer: Checkpointer) -> None:
        parents, writes = offered(checkpointer, Parents), offered(checkpointer, Attachments)
        parent = await create(checkpointer, a_thread(stamps="s" * 192))
        children = [await create(checkpointer, a_thread(uid)) for uid in range(2, 8)]
        assert not await writes.write_transition(Transition(children[0]), [parents.nudging(1)])
        assert await writes.write_transition(Transition(next_of(children.pop())), [parents.nudging(99)])
        assert await stored(checkpointer) == parent
        ends = [writes.write_transition(Transition(next_of(child)), [parents.nudging(1)]) for child in children]
        assert all(await asyncio.gather(*ends))
        assert await stored(checkpointer) == next_of(parent, stamps=NUDGED + "s" * 180)

    async def test_a_child_makes_only_a_waiting_parent_due(self, checkpointer: Checkpointer) -> None:
        parents = offered(checkpointer, Parents)
        await create(checkpointer)
        cases = [("sleeping", None), ("interrupted", FAR_FUTURE), ("sleeping", 5), ("error", None), ("done", None)]
        for uid, (status, due_at) in enumerate(cases, 2):
            await create(checkpointer, a_thread(uid, status=status, lease=None, due_at=due_at))
            await _attach(checkpointer, parents.nudging(uid))
        _, due = await checkpointer.read_due("g", version=1, limit=9, after=None)
        assert [row.uid for row in due] == [4, 2, 3] and due[0].due_at == 5

    async def test_the_awaited_child_or_a_failed_one_makes_its_parent_due(self, checkpointer: Checkpointer) -> None:
        parents = offered(checkpointer, Parents)
        await create(checkpointer)
        cases = [(["a"], "a"), (["a"], None), ([], "b")]
        for uid, (awaited, done) in enumerate(cases, 2):
            row = a_thread(uid, status="sleeping", lease=None, due_at=None)
            await create(checkpointer, with_details(row, awaited=awaited, labels={"awaited": '["c"]'}))
            await _attach(checkpointer, parents.nudging(uid, done))
        _, due = await checkpointer.read_due("g", version=1, limit=9, after=None)
        assert [(row.uid, details_of(row).get("awaited")) for row in due] == [(2, ["a"]), (3, ["a"]), (4, None)]
