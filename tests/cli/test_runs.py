import json
import shlex

import pytest

from tests.cli import shop
from tests.cli.conftest import APP, SHOP


def test_answer_continues_the_thread(cli, database):
    database.start(shop.approval, "t")
    assert cli("answer", *APP, "t", "true").stdout == 'Thread "t" is done.\n'
    assert database.answers("t") == [True]
    assert "no open pause" in cli.error("answer", *APP, "t", "true")


def test_any_json_value_is_an_answer(cli, database):
    for text in ["null", "false", "-5", "-1.5e3", '"yes"', '"çay ☕"', "{}", '{"ask:interrupt#0": [1]}', " 7 "]:
        database.start(shop.question, text)
        cli("answer", *APP, text, text)
        assert database.answers(text) == [json.loads(text)]


def test_an_answer_can_come_from_standard_input(cli, database):
    database.start(shop.question, "t")
    cli("answer", *APP, "t", "-", input='{"long": "text"}\n')
    assert database.answers("t") == [{"long": "text"}]


@pytest.mark.parametrize("text", ["yes", "it's fine", 'say "no"', "NaN", "007", ""])
def test_an_answer_that_is_not_json_is_shown_quoted_in_a_way_that_works(cli, database, text):
    database.start(shop.question, "t")
    message = cli.error("answer", *APP, "t", text)
    assert "not JSON" in message
    [quoted] = shlex.split(message.partition("the shell's own: ")[2])
    cli("answer", *APP, "t", quoted)
    assert database.answers("t") == [text]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("True", "write true"),
        ("None", "write null"),
        ("{ok: true}", """'{"note": "yes"}'"""),
        ("x" * 1_000, """'"yes"'"""),
        ("[" * 100_000, "not JSON"),
        ("\udcff", "not JSON"),
    ],
    ids=range(6),
)
def test_other_near_misses_get_their_own_advice(bare_cli, text, advice):
    assert advice in bare_cli.error("answer", *APP, "t", text)


def test_an_answer_of_the_wrong_type_leaves_the_pause_open(cli, database):
    database.start(shop.approval, "t")
    assert "is not of type 'boolean'" in cli.error("answer", *APP, "t", '"yes"')
    assert database.status("t") == "interrupted"


def test_several_pauses_are_answered_by_id_or_token(cli, database):
    legal, finance = database.start(shop.pair, "t").pending
    assert "pass --id" in cli.error("answer", *APP, "t", "1")
    assert legal.id in cli.error("answer", *APP, "t", "1", "--id", "legal")
    first = cli("answer", *APP, "t", "2", "--id", finance.token).stdout
    assert first.startswith('Thread "t" is interrupted.')
    assert legal.token in first
    last = cli.json("answer", *APP, "t", "1", "--id", legal.id)
    assert (last["thread_id"], last["status"], last["pending"]) == ("t", "done", [])
    assert database.answers("t") == [1, 2]


def test_a_submitted_answer_runs_nothing_until_recover(cli, database):
    database.start(shop.approval, "t")
    assert cli.json("answer", *APP, "t", "false", "--submit")["status"] == "queued"
    assert database.answers("t") == []
    assert cli.json("recover", *APP, "t")["status"] == "done"
    assert database.answers("t") == [False]


def test_a_failing_node_is_one_line_with_its_place_and_a_traceback_on_request(cli, database):
    database.queue(shop.shipping, "t", "no carrier")
    plain = cli("recover", *APP, "t", code=1).stderr
    assert "Traceback" not in plain
    assert plain.splitlines()[-1].startswith(f'Error: thread "t" failed with ValueError: no carrier ({shop.__file__}, ')
    assert "raise ValueError(state.note)" in cli("recover", *APP, "t", "-v", code=1).stderr
    assert database.status("t") == "error"


def test_forgotten_deps_are_named(cli, database):
    database.queue(shop.shipping, "t")
    assert "pass --deps" in cli("recover", *APP, "t", code=1).stderr


@pytest.mark.parametrize("name", ["clients", "Clients", "connect", "opened"])
def test_deps_are_an_object_or_what_makes_one(cli, database, name):
    shop.lifecycle.clear()
    database.fail(shop.shipping, "t", "no carrier")
    # The node prints, and the JSON still parses.
    assert cli.json("recover", *APP, "--deps", f"{SHOP}:{name}", "t")["status"] == "done"
    assert database.answers("t") == ["post"]
    assert shop.lifecycle == (["opened", "closed"] if name == "opened" else [])


@pytest.mark.parametrize(("name", "cause"), [("unreachable", "no route"), ("undecorated", "@asynccontextmanager")])
def test_deps_that_cannot_be_made_store_no_answer(cli, database, name, cause):
    database.start(shop.approval, "t")
    assert cause in cli.error("answer", *APP, "--deps", f"{SHOP}:{name}", "t", "true")
    assert database.status("t") == "interrupted"


def test_the_graph_is_found_by_its_own_name(cli, database):
    database.start(shop.approval, "t")
    assert 'has no graph "approval"; it has "pair"' in cli.error("recover", "--app", f"{SHOP}:pair", "t")
    assert 'cannot load thread "t"' in cli.error("answer", "--app", f"{SHOP}:renamed_node", "t", "true")
    assert 'there is no thread "typo"' in cli.error("recover", *APP, "typo")
    assert cli.json("answer", "--app", f"{SHOP}:by_name", "t", "true")["status"] == "done"


def test_cancel_drops_the_pauses_and_says_when_there_was_nothing_to_cancel(cli, database):
    database.start(shop.approval, "waiting")
    database.start(shop.instant, "finished")
    assert cli("cancel", "waiting").stdout == 'Thread "waiting" is cancelled.\n'
    assert cli.json("pending") == []
    assert cli("cancel", "finished").stdout == 'Thread "finished" was already done.\n'
    assert cli.json("cancel", "waiting") == {"thread_id": "waiting", "status": "cancelled"}


def test_stop_says_what_is_left_to_do(cli, database):
    database.start(shop.approval, "waiting")
    database.start(shop.instant, "finished")
    assert (
        "is queued until a worker or `ilmek recover` continues it"
        in cli("stop", "waiting", "--by", "operator-1").stdout
    )
    assert (cli.json("pending"), cli.json("stop", "waiting")) == ([], {"thread_id": "waiting", "status": "queued"})
    assert cli.json("recover", *APP, "waiting")["status"] == "cancelled"
    assert all(word in cli("show", "waiting").stdout for word in ("stopped", "operator-1"))
    assert cli("stop", "finished").stdout == 'Thread "finished" was already done.\n'
    assert '"nobody"' in cli.error("stop", "nobody")


def test_a_refused_answer_gives_its_reason(cli, database):
    legal, _ = database.start(shop.pair, "pair").pending
    [typed] = database.start(shop.approval, "typed").pending
    [late] = database.start(shop.question, "late").pending
    cli("answer", *APP, "pair", "1", "--id", legal.token)
    cli("cancel", "late")
    database.start(shop.pair, "open")
    for reason, (thread_id, *args) in {
        "answered": ["pair", "2", "--id", legal.token],
        "unknown": ["pair", "2", "--id", "nobody"],
        "invalid": ["typed", "2", "--id", typed.token],
        "withdrawn": ["late", "2", "--id", late.token],
        "ambiguous": ["open", "2"],
    }.items():
        line = cli.error("answer", *APP, thread_id, *args)
        refusal = cli.json("answer", *APP, thread_id, *args, code=1)
        assert (refusal["thread_id"], refusal["reason"]) == (thread_id, reason)
        assert line == f"Error: {refusal['error']} (reason: {reason})"


def test_standard_input_may_come_from_a_windows_editor_and_gets_no_advice_on_shell_quotes(cli, database):
    database.start(shop.question, "t")
    assert "standard input must hold one value" in cli.error("answer", *APP, "t", "-", input='{"a": 1,}')
    cli("answer", *APP, "t", "-", input='\ufeff{"a": "çay"}\r\n'.encode())
    assert database.answers("t") == [{"a": "çay"}]
