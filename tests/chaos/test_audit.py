"""Each of the audit's checks can fail."""

from types import SimpleNamespace

import pytest

from tests.chaos import repairs
from tests.chaos.audit import Audit, audit
from tests.chaos.extras import EXTRAS, FORWARD
from tests.chaos.limits import PERIOD, audit_limits
from tests.chaos.workload import PAUSES, STEPS


def accepted(name, value="v", at=1):
    return {"kind": "accepted", "name": name, "value": value, "sent_at": at - 0.5, "at": at, "forked": False}


def effect(name, at=1, key=None, asked_at=None):
    return {"kind": "effect", "name": name, "key": key or name, "asked_at": asked_at or at, "at": at}


def recorded(name, value="v", at=2):
    return {"kind": "recorded", "name": name, "value": value, "at": at}


def violations(*more_notes, log=("book=v",), status="done", bookings=None):
    """The first line of `log` says which extra the thread has."""
    extra = log[0].partition("=")[0]
    thread_id = f"t-{list(EXTRAS).index(extra)}"
    notes = [*map(accepted, ("input", *PAUSES)), *map(effect, STEPS), *map(recorded, STEPS), *more_notes]
    lines = [f"{name}=v" for name in ("input", *PAUSES, *STEPS)]
    thread = SimpleNamespace(status=status, error=None, state=SimpleNamespace(log=[*lines, *log]))
    rows = [(thread_id, value) for value in (["v"] * (extra == "book") if bookings is None else bookings)]
    found = audit([note | {"thread": thread_id} for note in notes], {thread_id: thread}, rows)
    return [name for name, cases in found.violations.items() if cases]


def test_a_repeat_of_a_step_in_flight_with_its_first_key_is_allowed():
    assert violations(effect("ship", at=3, asked_at=1.5)) == []


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (accepted("input", "other"), "accepted inputs lost"),
        (accepted("sign", "other"), "accepted answers lost"),
        (effect("ship", at=3), "recorded steps repeated"),
        (recorded("ship", "other"), "recorded results replaced"),
        (recorded("saga", "stands"), "recorded results replaced"),
        (effect("ship", key="other"), "repeats with another key"),
        (effect("other", key="ship"), "keys shared between steps"),
    ],
)
def test_a_note_that_breaks_a_promise_is_found(extra, expected):
    assert violations(extra) == [expected]


def test_a_doubled_update_and_an_unfinished_thread_are_found():
    assert violations(log=["book=v", "input=v"]) == ["updates missing or doubled"]
    assert violations(status="stalled") == ["threads stuck"]


@pytest.mark.parametrize("bookings", [[], ["v", "v"], ["v", "other"], ["other"]])
def test_a_transaction_that_did_not_happen_just_once_is_found(bookings):
    assert violations(bookings=bookings) == ["transactions lost or doubled"]


HELD = [effect("hold seat"), effect("hold room")]
UNDONE = [*HELD, effect("free room", at=3), effect("free seat", at=4)]
STANDING = [*map(effect, FORWARD), *map(recorded, FORWARD)]


@pytest.mark.parametrize(
    ("ending", "notes", "expected"),
    [
        ("stands", STANDING, []),
        ("undone", UNDONE, []),
        ("stands", [*STANDING, effect("free room", at=3)], ["sagas half undone"]),
        ("stands", STANDING[:-1], ["sagas half undone"]),
        ("undone", UNDONE[:-1], ["sagas half undone"]),
        ("undone", [*HELD, effect("free seat", at=3), effect("free room", at=4)], ["sagas half undone"]),
        ("undone", [*UNDONE, effect("issue", at=3.5)], ["steps forward after an undo"]),
    ],
)
def test_a_saga_must_stand_or_be_undone(ending, notes, expected):
    assert violations(*notes, log=[f"saga={ending}"]) == expected


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (accepted("cem", at=3), []),
        (accepted("cem", at=1), ["accepted answers lost"]),
        (accepted("bo", "other", at=3), ["accepted answers lost"]),
        (recorded("quorum", "ada cem"), ["recorded results replaced"]),
    ],
)
def test_a_quorum_is_the_first_two_answers(last, expected):
    assert violations(accepted("ada"), accepted("bo", at=2), last, log=["quorum=ada bo", "ada=v", "bo=v"]) == expected


@pytest.mark.parametrize(("passes", "is_right"), [("111", True), ("1122", True), ("11", False), ("11222", False)])
def test_attempts_are_counted_across_crashes(passes, is_right):
    calls = [effect("flaky", asked_at=int(each)) for each in passes]
    assert violations(*calls, log=["retry=gave up"]) == ([] if is_right else ["retries miscounted"])


def repair(name, value, at, ending="repaired"):
    began = {"kind": "repairing", "name": name, "value": value, "at": at}
    return [began, *([{"kind": ending, "value": value, "at": at + 0.5}] if ending else [])]


def quoted(value, at):
    return [effect("quote", at) | {"value": value}, recorded("quote", value, at + 0.5)]


FAILED = [effect("deposit"), recorded("deposit"), *quoted("stale", 3), *quoted("good", 6), effect("settle", 7)]
FORGOTTEN, SET = repair("quote", "-", 4), repair("settle", "set", 8)


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ([*FORGOTTEN, *SET], []),
        ([*repair("quote", "-", 2, None), *SET, *repair("settle", "unheard", 9, None)], []),
        (SET, ["a step that nobody forgot ran again"]),
        ([*repair("quote", "-", 4, "refused"), *SET], ["a step that nobody forgot ran again"]),
        ([*FORGOTTEN, *SET, *repair("quote", "again", 7)], ["a forgotten result stands"]),
        ([*FORGOTTEN, *SET, effect("settle", 9)], ["a step ran after it was set"]),
        ([*FORGOTTEN, *SET, *repair("settle", "later", 9)], ["a value that was set is lost"]),
        ([*FORGOTTEN, *repair("settle", "set", 8, "refused")], ["a value that was set is lost"]),
        ([*FORGOTTEN, *SET, effect("deposit", 5)], ["deposit was repeated"]),
        ([*FORGOTTEN, *SET, effect("settle", 7, key="other")], ["settle has another key"]),
    ],
)
def test_a_repair_must_hold_and_change_nothing_else(notes, expected):
    thread = SimpleNamespace(status="done", state=SimpleNamespace(log=["quote=good", "settle=set"]))
    assert repairs.faults_of("t", thread, [*FAILED, *notes], "giver of set") == expected
    assert "a repair has another's name" in repairs.faults_of("t", thread, [*FAILED, *notes], None)
    thread.status = "error"
    assert repairs.faults_of("t", thread, [*FAILED, *notes], "giver of set") == ["error"]


def held(began, ended, tenant="a"):
    return {"kind": "held", "thread": "t", "tenant": tenant, "began": began, "ended": ended}


def claimed(*times, took=0.01):
    return [{"kind": "claimed", "thread": "t", "began": at * PERIOD, "ended": (at + took) * PERIOD} for at in times]


@pytest.mark.parametrize(
    ("notes", "status", "expected"),
    [
        ([held(0, 9), held(1, 2), held(3, 4), held(3, 4, "b")], "done", []),
        ([held(0, 9), held(1, 4), held(3, 5)], "done", ["runs past a concurrency limit"]),
        (claimed(0, 0.1, 0.2, 1, 1.1), "done", []),
        (claimed(0, 0.1, 0.2) + claimed(0.3, took=5), "done", []),
        (claimed(0, 0.6, 0.7, 1.2, 1.3), "done", ["starts past a rate limit"]),
        ([*claimed(0), *[{"kind": "started", "thread": "t"}] * 2], "done", ["starts with no claim"]),
        ([], "queued", ["threads stuck behind a limit"]),
    ],
)
def test_workers_must_keep_to_their_limits(notes, status, expected):
    audit_limits(found := Audit({}, {}), notes, {"t": status})
    assert [name for name, cases in found.violations.items() if cases] == expected
