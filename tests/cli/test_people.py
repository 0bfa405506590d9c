"""`--by`, the filters, and what `show` and `export` say of people."""

import pytest

from ilmek import run
from tests.people.payments import FOUR_EYES

APP = ("--app", "tests.people.payments:FOUR_EYES")


@pytest.fixture(autouse=True)
def payments(database):
    for thread_id, by, tenant in [("a", "clerk", "acme"), ("b", "approver-1", "acme"), ("c", "clerk", "çay=ev\x1b")]:
        options = {"by": by, "labels": {"tenant": tenant}, "checkpointer": database.checkpointer}
        database.wait(run(FOUR_EYES, thread_id=thread_id, **options))


def test_listings_are_filtered(cli):
    def listed(*args):
        return "".join(each["thread_id"] for each in cli.json(*args))

    assert listed("threads", "--started-by", "clerk") == "ac"
    assert listed("threads", "--label", "tenant=acme", "--status", "unfinished", "--newest-first") == "ba"
    assert listed("pending", "--label", "tenant=çay=ev\x1b") == "c"
    assert listed("pending", "--actor", "approver-1", "--group", "finance", "--newest-first") == "ca"
    assert listed("pending", "--actor", "approver-1") == ""
    assert "newest 1" in cli("threads", "--newest-first", "--limit", "1").stderr
    assert "tenant=acme" in cli.error("threads", "--label", "tenant:acme", code=2)
    assert "twice" in cli.error("threads", "--label", "a=1", "--label", "a=2", code=2)
    assert "--actor" in cli.error("pending", "--group", "finance", code=2)


def test_an_answer_names_who_gives_it(cli):
    assert "pass --by" in cli.error("answer", "a", "true", *APP)
    assert "pass --group" in cli.error("answer", "a", "true", "--by", "approver-1", *APP)
    assert (
        cli.json("answer", "b", "true", "--by", "approver-1", "--group", "finance", *APP, code=1)["reason"]
        == "forbidden"
    )
    cli("answer", "a", "true", "--by", "approver-1", "--group", "finance", "--submit", *APP)
    cli("recover", "a", "--by", "operator", *APP)
    shown = " ".join(cli("show", "a").stdout.split())
    for text in ("starter clerk", '"tenant": "acme"', 'assignees ["finance"]', 'exclude ["clerk", "approver-1"]'):
        assert text in shown
    for text in ("run run (by clerk)", "(by approver-1) true", "(by operator)"):
        assert text in shown
    assert "\x1b" not in cli("show", "c").stdout
    cli("answer", "a", "true", "--by", "approver-2", "--group", "finance", *APP)
    cli("prune", "a", "--keep-answers")
    exported = cli.json("export", "a")
    assert [entry["by"] for entry in exported["journal"]] == ["approver-1", "approver-2"]
    assert (exported["thread"]["started_by"], exported["thread"]["labels"]) == ("clerk", {"tenant": "acme"})
    assert len(exported["rows"]["ilmek_tags"]) == 2
