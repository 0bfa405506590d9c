"""`step`, `show` on a failure, `recover` for many threads, and `check --replay`."""

import asyncio

import pytest
from rich.text import Text

from ilmek import run
from tests.cli import payments, shop
from tests.support.databases import query

MODULE = "tests.cli.payments"
APP = ("--app", f"{MODULE}:graphs")
DEPS = ("--deps", f"{MODULE}:Bank")


@pytest.fixture(autouse=True)
def working_provider():
    payments.calls.clear()
    payments.broken.clear()


def start(database, graph, thread_id, note=None):
    options = {"thread_id": thread_id, "checkpointer": database.checkpointer, "deps": payments.Bank()}
    return database.wait(run(graph, {"note": note or thread_id}, **options))


def fail(database, thread_id, at):
    payments.broken.add(f"{at} {thread_id}")
    with pytest.raises(ConnectionError):
        start(database, payments.payment, thread_id)


def journal_lines(cli, thread_id):
    lines = cli("show", thread_id).stdout.partition("Journal\n")[2].splitlines()[1:]
    return [" ".join(line.split()[3:]) for line in lines]


def test_show_prints_where_a_thread_failed(cli, database):
    fail(database, "a", "charge")
    printed = cli("show", "a").stdout
    assert "Failure\n  task      pay\n  step      charge#0\n  Traceback" in printed
    assert 'raise ConnectionError(f"{what} is down")' in printed
    failure = cli.json("show", "a")["failure"]
    assert (failure["task"], failure["step"]) == ("pay", "charge#0") and failure == cli.json("export", "a")["failure"]


def test_show_prints_each_kind_of_entry_in_words(cli, database):
    payments.broken |= {"book", "mail"}
    start(database, payments.mixed, "a")
    assert {
        "abandoned slow#0",
        "withdrawn hurry#0",
        "failure book#0 ConnectionError: book is down",
        "undoing (saga)#0 ConnectionError: book is down",
        "retrying mail#0 last attempt: ConnectionError: mail is down",
    } <= set(journal_lines(cli, "a"))
    assert cli.json("show", "a")["failure"] is None


def test_a_step_is_set_from_json_and_the_thread_recovered(cli, database):
    fail(database, "a", "charge")
    printed = cli("step", "set", *APP, *DEPS, "a", "charge#0", "-", "--by", "ops", input='{"amount": "4.10"}').stdout
    assert printed == 'Recorded "charge#0". Thread "a" has status error; `ilmek recover` continues it.\n'
    assert journal_lines(cli, "a") == ['step charge#0 (by ops) {"amount": "4.10"}']
    cli("recover", *APP, *DEPS, "a")
    assert database.answers("a") == ["4.10", "ship a"] and payments.calls == ["charge a", "ship a"]


def test_a_step_is_forgotten_and_runs_again(cli, database):
    start(database, payments.review(), "a")
    result = cli.json(*APP, "step", "forget", "a", "hold#0", "--task", "review", "--by", "ops")
    assert result == {"thread_id": "a", "key": "hold#0", "status": "interrupted"}
    assert journal_lines(cli, "a") == ["forgotten hold#0 (by ops)"]
    cli("answer", *APP, "a", "true")
    assert payments.calls == ["hold", "hold", "ship"]


def test_a_repair_that_is_refused_says_what_to_type(cli, database):
    fail(database, "a", "charge")
    start(database, payments.review(), "b")
    before = [cli.json("export", each) for each in "ab"]
    for advice, args in {
        "does not fit at $: -5 is not of type 'object'": ["set", *DEPS, "a", "charge#0", "-5"],
        "the value is not JSON": ["set", "a", "charge#0", "paid"],
        '"charge#0" in task "pay"': ["forget", "a", "charge"],
        "use `ilmek answer`": ["set", "b", "interrupt#0", "true"],
        'no thread "c"': ["forget", "c", "charge#0"],
    }.items():
        assert advice in cli.error("step", *args, *APP)
    assert [cli.json("export", each) for each in "ab"] == before


def test_a_value_that_could_not_be_checked_is_said_to_be(cli, database, caplog):
    fail(database, "a", "charge")
    cli("step", "set", *APP, "a", "charge#0", "5")
    assert "if the node needs deps" in caplog.text


def outcomes(attempts):
    return [(each["thread_id"], each["outcome"], each["status"]) for each in attempts]


def test_many_are_recovered_past_one_that_fails_and_one_that_was_refunded(cli, database):
    for thread_id in ("a", "still down", "refunded", "z"):
        fail(database, thread_id, "ship")
    start(database, payments.review(), "waiting")
    payments.broken.intersection_update(["ship still down"])
    payments.calls.clear()
    attempts = cli.json("recover", *APP, *DEPS, "--status", "failed", code=1)
    assert outcomes(attempts) == [
        ("a", "recovered", "done"),
        ("still down", "failed", "error"),
        ("refunded", "skipped", "error"),
        ("z", "recovered", "done"),
    ]
    assert payments.calls == ["ship a", "ship still down", "ship z"]
    assert "is down" in attempts[1]["reason"] and '"refund#0" after "ship#0"' in attempts[2]["reason"]
    payments.broken.clear()
    result = cli("recover", *APP, *DEPS, "--status", "failed")
    assert "--force" in result.stdout and result.stderr == "2 threads: 1 recovered, 1 skipped.\n"
    forced = cli.json("recover", *APP, *DEPS, "--status", "failed", "--force")
    assert outcomes(forced) == [("refunded", "recovered", "done")]
    assert cli("recover", *APP, "--status", "failed").stderr == "No threads found.\n"


def test_many_are_submitted_by_graph_with_progress(cli, database):
    for thread_id in ("a", "b", "refunded"):
        fail(database, thread_id, "ship")
    database.fail(shop.shipping, "other", "no carrier")
    payments.calls.clear()
    result = cli.at_terminal("recover", *APP, "--status", "failed", "--graph", "payment", "--submit")
    assert "3/3" in Text.from_ansi(result.stderr).plain and payments.calls == []
    assert [database.status(each) for each in ("a", "b", "refunded", "other")] == ["queued"] * 2 + ["error"] * 2
    assert "no such graph" in cli.json("recover", *APP, "--status", "error", code=1)[-1]["reason"]
    assert cli.json("recover", *APP, "refunded", "--submit")["status"] == "queued"


def test_a_damaged_thread_does_not_stop_the_rest(cli, database, storage_url):
    fail(database, "a", "ship")
    query(storage_url, "UPDATE ilmek_checkpoints SET state = '{oops'")
    fail(database, "b", "ship")
    payments.broken.clear()
    attempts = cli.json("recover", *APP, *DEPS, "--status", "failed", code=1)
    assert outcomes(attempts) == [("a", "failed", "error"), ("b", "recovered", "done")]


@pytest.mark.parametrize("args", [[], ["t", "--status", "failed"], ["t", "--graph", "payment"], ["--force"]])
def test_recover_takes_a_thread_or_a_status(bare_cli, args):
    assert "--status" in bare_cli.error("recover", *APP, *args, code=2)


def all_rows(url):
    return [
        sorted(query(url, f"SELECT * FROM ilmek_{name}")) for name in ("threads", "checkpoints", "journal", "pauses")
    ]


@pytest.mark.parametrize(
    ("deploy", "found", "words"),
    [
        ("graphs", [], ""),
        ("added_step", [], ""),
        ("renamed_step", ["own", "nested"], 'would run "reserve#0", but the same call is recorded as "hold#0"'),
        ("changed_question", ["own", "nested"], 'asks another question as "interrupt#0"'),
        ("renamed_child_node", ["nested"], 'in subgraph call "child#0"'),
    ],
)
def test_a_replay_check_finds_what_loading_does_not(cli, database, storage_url, deploy, found, words):
    start(database, payments.review(), "own", "rare")
    start(database, payments.parent_of(payments.review()), "nested", "rare")
    payments.calls.clear()
    before, app = all_rows(storage_url), ("--app", f"{MODULE}:{deploy}")
    assert cli.json("check", *app) == []
    misfits = cli.json("check", *app, "--replay", code=1 if found else 0)
    assert [each["thread_id"] for each in misfits] == found
    assert all(each["reason"].count(words) == 1 for each in misfits)
    assert payments.calls == [] and all_rows(storage_url) == before


def test_a_replay_check_asks_for_deps_and_passes_failed_queued_and_sleeping_threads(cli, database):
    start(database, payments.dependent, "waiting")
    fail(database, "refunded", "ship")
    payments.broken |= {"book", "mail"}
    start(database, payments.mixed, "sleeping")
    database.queue(payments.payment, "queued")
    payments.calls.clear()
    misfits = cli.json("check", *APP, "--replay", code=1)
    assert [each["thread_id"] for each in misfits if "pass --deps" in each["reason"]] == ["waiting", "refunded"]
    assert "Checked 4 unfinished threads" in cli("check", *APP, *DEPS, "--replay").stdout
    assert "4/4" in Text.from_ansi(cli.at_terminal("check", *APP, *DEPS, "--replay").stderr).plain
    assert payments.calls == []


@pytest.mark.long
def test_a_replay_check_finds_the_one_renamed_step_among_a_thousand_waiting_threads(cli, database):
    async def fill(first):
        for number in range(first, 1_000, 10):
            note = "rare" if number == 617 else ""
            await run(old[number % 2], {"note": note}, thread_id=f"t{number}", checkpointer=database.checkpointer)

    async def fill_all():
        await asyncio.gather(*map(fill, range(10)))

    old = payments.review(), payments.parent_of(payments.review())
    database.wait(fill_all())
    payments.calls.clear()
    result = cli("check", "--app", f"{MODULE}:renamed_step", "--replay", code=1)
    [_, line] = result.stdout.splitlines()
    assert line.startswith("t617 ") and '"reserve#0"' in line and '"hold#0"' in line
    assert result.stderr.splitlines() == [
        *(f"Replayed {done:,}/1,000" for done in range(100, 1_001, 100)),
        "Error: this code cannot load and replay 1 of 1,000 unfinished threads",
    ]
    assert payments.calls == []
