"""Who may answer, who did, and what stays of it."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, field_validator
from typing_extensions import TypeAliasType

from ilmek import (
    Actor,
    ArgumentError,
    InvalidAnswerError,
    ResumeError,
    Signed,
    StorageError,
    forget_step,
    get_thread,
    history,
    recover,
    resume,
    resume_keyed,
    run,
    update_state,
)
from ilmek.storage import EntryRow
from ilmek.storage.journal.fold import _TOO_LATE
from ilmek.storage.journal.waits import Wait
from ilmek.testing.samples import a_checkpoint, a_thread, create
from tests.people.payments import FOUR_EYES, ONE, TWO
from tests.support.databases import query
from tests.support.graphs import one_node, side_by_side
from tests.support.released_backend import ReleasedBackend, Tables

also_on_the_released_port = pytest.mark.parametrize("backend", ["memory", "sqlite", "postgres", "released"])
in_memory = pytest.mark.parametrize("backend", ["memory"])


def asking(**options):
    async def ask(state, ctx):
        answer = await ctx.interrupt("ok?", **options)
        return {"log": [f"{answer.value} by {answer.by}" if isinstance(answer, Signed) else str(answer)]}

    return ask


async def reason(call):
    with pytest.raises(ResumeError) as refusal:
        await call
    assert refusal.value.reason in str(refusal.value)
    return refusal.value.reason


async def named(checkpointer):
    return [(entry.kind, entry.by) for entry in await checkpointer.journal("t")]


@also_on_the_released_port
async def test_only_an_assignee_who_is_not_excluded_may_answer(on, checkpointer):
    child = one_node(asking(assignees=["finance", "owner"], exclude=["approver-1", "interns"], answer_type=bool))

    async def call(state, ctx):
        return {"log": (await ctx.call("child", child)).log}

    g = one_node(call)
    [pause] = (await run(g, **on)).pending
    assert (pause.assignees, pause.exclude) == (["finance", "owner"], ["approver-1", "interns"])
    assert set(await checkpointer.pending()) == {pause}
    strangers = [None, "Owner", ONE, Actor("x", ["sales"], operator=True), Actor("owner", ["interns"])]
    for by in strangers:  # forbidden comes before invalid, so a stranger learns nothing of the schema
        assert await reason(resume(g, "no bool", by=by, **on)) == "forbidden"
        assert await reason(resume(g, True, by=by, **on).submit()) == "forbidden"
    assert await named(checkpointer) == [("call", None)]
    assert (await resume(g, True, by=TWO, **on)).state.log == ["True"]
    assert ("answer", "approver-2") in await named(checkpointer)


@in_memory
@pytest.mark.parametrize("options", [{"exclude": ["x"]}, {"assignees": "owner"}, {"answer_type": Signed}])
async def test_each_of_the_three_needs_a_name(on, options):
    g = one_node(asking(**options))
    await run(g, **on)
    assert await reason(resume(g, 1, **on)) == "forbidden"
    assert (await resume(g, 1, by="owner", **on)).status == "done"


@in_memory
async def test_one_forbidden_answer_stores_none_of_the_call(on, checkpointer):
    g = side_by_side(a=asking(), b=asking(assignees=["owner"]))
    pauses = (await run(g, **on)).pending
    assert (pauses[0].assignees, pauses[0].exclude) == (None, [])
    assert await reason(resume_keyed(g, {pause.token: 1 for pause in pauses}, by="x", **on)) == "forbidden"
    assert await checkpointer.pending() == pauses


async def test_a_fork_keeps_the_rules_and_the_inbox(on, checkpointer):
    await run(FOUR_EYES, by="clerk", labels={"tenant": "acme"}, **on)
    second = await resume(FOUR_EYES, True, by=ONE, **on)
    await resume(FOUR_EYES, True, by=TWO, **on)
    fork = {"checkpoint_id": second.checkpoint_id, **on}
    for by in (None, ONE, Actor("clerk", ["finance"]), "stranger"):
        assert await reason(resume(FOUR_EYES, True, by=by, **fork)) == "forbidden"
    third = Actor("approver-3", ["finance"])
    assert (await resume(FOUR_EYES, True, by=third, **fork)).state.log == ["approver-1", "approver-3"]
    first = next(each for each in reversed(await history(FOUR_EYES, **on)) if each.pending)
    result = await resume(FOUR_EYES, True, by=TWO, checkpoint_id=first.checkpoint_id, **on)
    assert await checkpointer.pending(actor=ONE, labels={"tenant": "acme"}) == result.pending != []
    assert await checkpointer.pending(actor=TWO) == []


class Verdict(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def is_even(cls, amount):
        assert amount % 2 == 0
        return amount


class Approved(BaseModel):
    verdict: Signed[Verdict] | None = None


async def test_a_signed_answer_is_typed_replays_alike_and_fits_in_the_state(on, checkpointer, make_checkpointer):
    seen = []

    async def ask(state, ctx):
        seen.append(await ctx.interrupt(answer_type=Signed[Verdict], assignees=["finance"]))
        await ctx.interrupt(key="later")
        return {"verdict": seen[-1]}

    g = one_node(ask, Approved)
    [pause] = (await run(g, **on)).pending
    assert pause.answer_schema == Verdict.model_json_schema()
    for wrong in ({"value": {"amount": 2}, "by": "owner"}, {"amount": 1}):
        with pytest.raises(InvalidAnswerError):
            await resume(g, wrong, by=ONE, **on)
    [reopened] = await checkpointer.pending(actor=TWO)
    assert (reopened.token, reopened.assignees) == (pause.token, ["finance"])
    assert await reason(resume(g, {"amount": 2}, **on)) == "forbidden"
    await resume(g, {"amount": 2}, by=TWO, **on)
    await resume(g, None, **on)
    signed = Signed(Verdict(amount=2), "approver-2", (await checkpointer.journal("t"))[0].at)
    assert seen == [signed, signed]
    assert (await get_thread(g, thread_id="t", checkpointer=make_checkpointer())).state.verdict == signed


@in_memory
async def test_a_signed_no_is_false(on):
    async def ask(state, ctx):
        return {"log": ["paid" if await ctx.interrupt(answer_type=Signed[bool]) else "declined"]}

    await run(g := one_node(ask), **on)
    assert (await resume(g, False, by=ONE, **on)).state.log == ["declined"]


@in_memory
async def test_a_deploy_that_adds_signed_asks_again_for_a_name(on):
    old, new = one_node(asking(answer_type=bool)), one_node(asking(answer_type=Signed[bool]))
    await run(old, **on)
    await resume(old, True, **on).submit()
    [pause] = (await recover(new, **on)).pending
    assert "who" in pause.rejected
    assert await reason(resume(new, True, **on)) == "forbidden"
    assert (await resume(new, True, by=ONE, **on)).state.log == ["True by approver-1"]


@in_memory
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assignees": []}, "assignees is empty"),
        ({"assignees": 7}, "assignees must be a list of str"),
        ({"assignees": [7]}, "a name in assignees must be a str"),
        ({"exclude": [None]}, "pass by= to the call that creates"),
        ({"exclude": None}, "would keep nobody out"),
        ({"answer_type": Signed[bool] | None}, "whole answer_type"),
        ({"answer_type": Signed[list[Signed[int]]]}, "whole answer_type"),
    ],
)
async def test_rules_that_cannot_work_are_refused(on, options, message):
    with pytest.raises(ArgumentError, match=message):
        await run(one_node(asking(**options)), **on)


async def test_an_inbox_has_each_pause_once_and_no_other(checkpointer):
    rules = {
        "anyone": {},
        "by id": {"assignees": ["approver-1"]},
        "by group": {"assignees": ["legal", "finance"]},
        "both": {"assignees": ["approver-1", "finance"]},
        "excluded": {"assignees": ["finance"], "exclude": ["approver-1"]},
        "anyone else": {"exclude": ["approver-2"]},
    }
    for thread_id, options in rules.items():
        await run(one_node(asking(**options)), thread_id=thread_id, checkpointer=checkpointer)

    async def inbox(actor, **options):
        return [pause.thread_id for pause in await checkpointer.pending(actor=actor, **options)]

    assert await inbox(ONE) == ["by id", "by group", "both"]
    assert await inbox("approver-1") == ["by id", "both"]
    assert await inbox(TWO, newest_first=True, limit=2) == ["excluded", "both"]
    assert await inbox(Actor("x", [*map(str, range(1_000)), "legal"])) == ["by group"]
    assert await inbox("stranger") == []


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_a_race_that_is_left_takes_its_pauses_out_of_the_index(on, checkpointer, storage_url):
    async def either(state, ctx):
        asked = {who: ctx.interrupt(key=who, assignees=[who], answer_type=Signed[int]) for who in ("a", "b")}
        return {"log": [(await ctx.first(asked))[1].by]}

    await run(g := one_node(either), **on)
    [pause] = await checkpointer.pending(actor="b")
    assert (await resume_keyed(g, {pause.token: 1}, by="b", **on)).state.log == ["b"]
    assert query(storage_url, "SELECT * FROM ilmek_tags") == []


async def test_the_journal_names_whoever_made_each_call_once(on, checkpointer):
    failures = [RuntimeError()]

    async def work(state, ctx):
        await ctx.step("work", lambda: 1)
        if failures:
            raise failures.pop()
        await ctx.interrupt()

    g = one_node(work)
    with pytest.raises(RuntimeError):
        await run(g, by="clerk", request_id="r", **on)
    await update_state(g, {"n": 1}, by=Actor("editor"), **on)
    await forget_step(g, "work#0", by=Actor("mender", operator=True), **on)
    paused = await recover(g, by="operator", **on)
    await recover(g, by="idle", **on)
    await run(g, by="repeater", request_id="r", **on)
    await resume(g, 1, by=ONE, **on)
    await resume(g, 2, by=TWO, checkpoint_id=paused.checkpoint_id, **on)
    await run(g, by="again", **on).submit()
    assert await named(checkpointer) == [
        ("run", "clerk"),
        ("update_state", "editor"),
        ("forgotten", "mender"),
        ("recover", "operator"),
        ("step", None),
        ("answer", "approver-1"),
        ("answer", "approver-2"),
        ("run", "again"),
    ]


async def test_a_pause_is_found_by_its_token_until_it_is_pruned(on, checkpointer, clock):
    async def ask(state, ctx):
        await ctx.interrupt("first", assignees=["finance"])
        await ctx.interrupt("second", timeout=60)

    g = one_node(ask)
    [first] = (await run(g, **on)).pending
    assert await checkpointer.find_pause(first.token) == first
    [second] = (await resume(g, 1, by=ONE, **on)).pending
    clock.advance(61)
    assert [await checkpointer.find_pause(each.token) for each in (first, second)] == [first, second]
    await checkpointer.cancel("t")
    assert await checkpointer.find_pause(second.token) == second
    forged = ["0" * 24 + first.token[24:], first.token[:24] + "f" * 24, first.token[:32], first.id, "", "\0", "a" * 999]
    assert [await checkpointer.find_pause(token) for token in forged] == [None] * len(forged)
    [third] = (await run(g, **on)).pending
    await checkpointer.prune()
    assert [await checkpointer.find_pause(each.token) for each in (first, third)] == [None, third]
    await checkpointer.delete_thread("t")
    assert await checkpointer.find_pause(third.token) is None


async def test_prune_can_keep_who_answered_what(on, checkpointer):
    async def ask(state, ctx):
        for _ in range(600):  # more than one batch
            await ctx.step("work", int)
        await ctx.interrupt("ok?", answer_type=Verdict)

    [pause] = (await run(g := one_node(ask), by="clerk", **on)).pending
    with pytest.raises(InvalidAnswerError):
        await resume(g, {"amount": 1}, by=TWO, **on)
    await resume(g, {"amount": 2}, by=ONE, **on)
    answers = [entry for entry in await checkpointer.journal("t") if entry.kind == "answer"]
    assert [(each.by, each.payload, each.value) for each in answers] == [("approver-1", "ok?", {"amount": 2})]
    for _ in range(2):
        await checkpointer.prune(keep_answers=True)
        assert await checkpointer.journal("t") == answers
    assert (await checkpointer.find_pause(pause.token)).payload == "ok?"
    assert await reason(resume_keyed(g, {pause.token: {"amount": 4}}, **on)) == "answered"
    await checkpointer.prune()
    assert await checkpointer.journal("t") == []


@in_memory
@pytest.mark.parametrize("closing", sorted(_TOO_LATE))
async def test_keeping_answers_does_not_make_a_late_one_count(checkpointer, closing):
    pause = Wait("a:k#0", "a", "k#0", [0], 1, None, "ab").dump()
    rows = [("pause", pause), (closing, "null"), ("answer", "true")]
    entries = [EntryRow(1, seq, "a", "k#0", kind, value, 1) for seq, (kind, value) in enumerate(rows, 1)]
    checkpoints = [a_checkpoint(1), a_checkpoint(2, is_snapshot=True, parent=None)]
    await create(checkpointer, a_thread(thread_id="t"), checkpoints=checkpoints, entries=entries)
    assert await checkpointer.prune(keep_answers=True) == 1
    assert await named(checkpointer) == [(closing, None)]


async def test_a_backend_with_only_the_port_refuses_by_name():
    store = ReleasedBackend(Tables())
    for call in (store.find_pause("ab"), store.prune(keep_answers=True)):
        with pytest.raises(StorageError, match=r"ilmek\.storage\.PauseRecords"):
            await call


class Ballot(BaseModel):
    votes: list[Signed[bool]]


@dataclass(frozen=True)
class Countersigned(Signed[bool]):
    note: str = ""


@pytest.mark.parametrize("backend", ["memory"])
@pytest.mark.parametrize("answer_type", [Ballot, Signed[Ballot], Countersigned, TypeAliasType("Vote", Signed[bool])])
async def test_an_answer_can_never_say_who_gave_it(on, answer_type):
    with pytest.raises(ArgumentError, match="Signed must be the whole answer_type"):
        await run(one_node(asking(answer_type=answer_type)), **on)
