"""`signal`, and the mail that `show` and `export` print."""

from ilmek import recover, run
from tests.support.graphs import one_node


async def count(state, ctx):
    return {"n": await ctx.receive("ödeme", value_type=int)}


COUNTER = one_node(count)


def test_a_signal_is_shown_from_before_its_thread_until_it_is_taken(cli, database):
    on = {"thread_id": "t", "checkpointer": database.checkpointer}
    assert "does not exist yet" in cli("signal", "t", "ödeme", '"many"', "--request-id", "r", "--by", "bank").stdout
    assert cli.json("signal", "t", "ödeme", "1", "--request-id", "r")["delivered"] is False
    assert 'ödeme  bank  "many"' in cli("show", "t").stdout
    assert cli.json("show", "t")["mail"]["signals"]["count"] == 1

    database.wait(run(COUNTER, **on))
    mail = cli.json("show", "t")["mail"]
    assert list(mail) == ["awaited_signals", "signals_set_aside"]
    assert "valid integer" in mail["signals_set_aside"]["oldest"][0]["reason"]
    assert {"Awaited signals", "Signals set aside"} <= set(cli("show", "t").stdout.splitlines())

    cli("signal", "t", "ödeme", "-5")
    assert sorted(row["value"] for row in cli.json("export", "t")["rows"]["ilmek_signals"]) == ['"many"', "-5"]
    assert database.wait(recover(COUNTER, **on)).state.n == -5
    assert list(cli.json("show", "t")["mail"]) == ["signals_set_aside"]


def test_a_value_that_is_not_json_is_refused(cli):
    assert """'"paid"'""" in cli.error("signal", "t", "n", "paid")
    assert "no thread" in cli.error("show", "t")


def test_waiting_inputs_are_shown_and_exported(cli, database):
    on = {"thread_id": "t", "checkpointer": database.checkpointer, "if_busy": "enqueue"}
    for message in ("first", "second"):
        database.wait(run(COUNTER, {"log": [message]}, by="customer-1", **on))
    [waiting] = cli.json("show", "t")["mail"]["waiting_inputs"]["oldest"]
    assert (waiting["number"], waiting["by"], waiting["value"]) == (1, "customer-1", {"log": ["second"]})
    assert '{"log": ["second"]}' in cli("show", "t").stdout
    assert len(cli.json("export", "t")["rows"]["ilmek_inputs"]) == 1
    cli("cancel", "t")
    assert "mail" not in cli.json("show", "t")
