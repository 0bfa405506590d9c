"""`ilmek run`, and the worker's schedules and deps."""

import re
import signal

import pytest

from ilmek import Schedule
from tests.cli.conftest import read_until
from tests.support.graphs import one_node, until

HERE = "tests.cli.test_work"
APP = ("--app", f"{HERE}:GREET")


def greet(state, ctx):
    return {"log": [f"{ctx.deps} {ctx.labels.get('tenant')} {ctx.started_by} {10 // (state.n + 1)}"]}


GREET = one_node(greet, name="greet")
EVERY_SECOND = Schedule(GREET, "* * * * * *", input={"n": 4})
WORD = "hello"


def graph_name(info):
    return info.graph


def log_of(database, thread_id):
    return database.wait(database.checkpointer.stored_state(thread_id))["log"]


def test_run_starts_a_thread_and_takes_new_input(cli, database):
    options = ("--deps", f"{HERE}:WORD", "--label", "tenant=acme", "--by", "clerk-1")
    started = cli.json("run", *APP, "greet", *options)
    assert started["status"] == "done"
    cli("run", *APP, "greet", "-", "--thread", started["thread_id"], input='{"n": 1}')
    assert log_of(database, started["thread_id"]) == ["hello acme clerk-1 10", "None acme clerk-1 5"]


def test_run_can_leave_the_thread_to_a_worker_once(cli, database):
    arguments = ("run", *APP, "greet", "--request-id", "1", "--submit", "--priority", "-2", "--delay", "1h")
    first, second = cli.json(*arguments), cli.json(*arguments)
    [info] = database.wait(database.checkpointer.threads())
    assert (first["thread_id"], second["thread_id"], info.status) == (info.thread_id, info.thread_id, "queued")
    assert round((info.due_at - info.updated_at).total_seconds(), -2) == 3600
    assert info.priority == -2 and re.search(r"(?i)priority\W+-2\b", cli("show", info.thread_id).stdout)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_mistakes_are_explained(cli, database):
    assert 'has no graph "Greet"; it has "greet"' in cli.error("run", *APP, "Greet")
    assert "the input is not JSON" in cli.error("run", *APP, "greet", "{n: 1}")
    assert '"n"' in cli.error("run", *APP, "greet", '{"n": "many"}')
    assert "add --submit" in cli.error("run", *APP, "greet", "--delay", "1h", code=2)
    assert "shop.workflows:deps_for" in cli.error("worker", *APP, "--deps-for", "graph_name")
    assert "a list such as" in cli.error("worker", *APP, "--schedules", f"{HERE}:WORD")
    both = ("--deps", f"{HERE}:WORD", "--deps-for", f"{HERE}:graph_name")
    assert "not both" in cli.error("worker", *APP, *both, code=2)
    assert database.wait(database.checkpointer.threads()) == []
    failure = cli.error("run", *APP, "greet", '{"n": -1}')
    [info] = database.wait(database.checkpointer.threads())
    assert f'thread "{info.thread_id}" failed with ZeroDivisionError' in failure


@pytest.mark.long
def test_a_worker_takes_schedules_and_deps_for(cli, database):
    with cli.process(
        "worker", *APP, "--schedules", f"{HERE}:EVERY_SECOND", "--deps-for", f"{HERE}:graph_name"
    ) as worker:
        read_until(worker, "serving")
        first, *_ = database.wait(until(lambda: database.checkpointer.threads(status="done")))
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
    assert log_of(database, first.thread_id) == ["greet None None 2"]
