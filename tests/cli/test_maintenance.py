import pytest
from rich.text import Text

from ilmek import history
from tests.cli import shop
from tests.cli.conftest import APP


def checkpoints(database, thread_id):
    return len(database.wait(history(shop.instant, thread_id=thread_id, checkpointer=database.checkpointer)))


def test_prune_counts_first_and_then_drops(cli, database):
    for thread_id in "aabb":
        database.start(shop.instant, thread_id)
    assert cli("prune", "--dry-run").stdout == "Would drop 6 checkpoints.\n"
    assert cli("prune", "a", "--keep", "3").stdout == "Dropped 1 checkpoint.\n"
    assert [checkpoints(database, each) for each in "ab"] == [3, 4]
    assert cli.json("prune") == {"checkpoints": 5, "dry_run": False}
    assert [checkpoints(database, each) for each in "ab"] == [1, 1]
    assert database.answers("a") == ["finished", "finished"]


def test_expire_counts_first_and_spares_young_and_waiting_threads(cli, database):
    database.start(shop.instant, "finished")
    database.start(shop.approval, "waiting")
    assert cli.json("expire", "--older-than", "1h") == {"threads": 0, "dry_run": False}
    assert cli("expire", "0s", "--dry-run").stdout.startswith("Would delete 1 thread ")
    assert database.status("finished") == "done"
    assert cli.json("expire", "0") == {"threads": 1, "dry_run": False}
    assert database.status("finished") is None
    cli("prune")
    cli("answer", *APP, "waiting", "true")


@pytest.mark.parametrize("args", [["prune"], ["expire", "0"]], ids=["prune", "expire"])
def test_a_terminal_gets_a_progress_bar_and_a_script_does_not(cli, database, args):
    for thread_id in "abc":
        database.start(shop.instant, thread_id)
    assert cli(*args, "--dry-run").stderr == ""
    assert "3/3" in Text.from_ansi(cli.at_terminal(*args).stderr).plain


def test_durations_are_read_as_people_type_them_and_said_back(cli):
    expected = {
        "30d": "30 days",
        "30 Days": "30 days",
        "2w": "14 days",
        "1.5h": "90 minutes",
        "1h30m": "90 minutes",
        "1 day, 12 hours": "36 hours",
        "6m": "6 minutes",
        "90s": "90 seconds",
        "250ms": "0.25 seconds",
    }
    said = {text: cli("expire", text).stdout.partition("at least ")[2].removesuffix(" ago.\n") for text in expected}
    assert said == expected
    assert "limit" in cli.error("expire", "999999999d")


@pytest.mark.parametrize(
    "text", ["30", "6M", "3 months", "1y", "-1d", "1h30", "d", "", "nan", "1,000d", "9" * 400 + "d"]
)
def test_a_duration_that_could_be_misread_deletes_nothing(bare_cli, text):
    assert "as in 30d" in bare_cli.error("expire", "--older-than", text, code=2)


@pytest.mark.parametrize("args", [[], ["1d", "--older-than", "2d"]])
def test_expire_needs_exactly_one_age(bare_cli, args):
    assert "--older-than 30d" in bare_cli.error("expire", *args, code=2)
