"""`tail`, and what `show` and `export` know of stored events."""

import json
import signal

from ilmek import run
from tests.cli.conftest import read_until
from tests.streams.support import publishing, saying
from tests.support.databases import query

TEXT = "çay \x1b[2J\n\ud83d"


async def ask(state, ctx):
    await ctx.interrupt("Go on?")


CHAT = publishing(saying(TEXT), ask)


def start(database):
    return database.wait(run(CHAT, {}, thread_id="t", checkpointer=database.checkpointer, discard="always"))


def lines_until(process, text):
    lines = [process.stdout.readline()]
    while text not in lines[-1]:
        assert lines[-1], process.stderr.read()
        lines.append(process.stdout.readline())
    return lines


def test_tail_waits_for_a_thread_and_prints_its_events_as_text(cli, database):
    with cli.process("tail", "t") as tail:
        read_until(tail, "waiting for it")
        result = start(database)
        lines = lines_until(tail, "run_end")
        tail.send_signal(signal.SIGINT)
        assert tail.wait(60) == 130
    [token] = [line for line in lines if line.split()[1] == "token"]
    assert token.split(maxsplit=2)[2] == 'a  text="çay \\u001b[2J\\n\\ud83d"\n'
    assert '"payload": "Go on?"' in lines[-2]
    assert lines[-1].split() == [str(result.cursor), "run_end", 'status="interrupted"']


def test_tail_gives_chosen_events_after_a_cursor_as_json(cli, database):
    first, second = start(database), start(database)
    with cli.process("tail", "t", "--after", str(first.cursor), "--type=Token", "--type=run_end", "--json") as tail:
        token, end = map(json.loads, lines_until(tail, "run_end"))
        tail.kill()
    assert (token["text"], token["run_id"], end["cursor"]) == (TEXT, second.run_id, second.cursor)
    assert "is not one of" in cli.error("tail", "other", "--after", "5")
    assert "tokens" in cli.error("tail", "t", "--type", "tokens", code=2)


def test_show_and_export_know_of_events_and_delete_removes_them(cli, database, storage_url):
    result = start(database)
    assert "ilmek tail" in cli("show", "t").stdout
    assert cli.json("export", "t")["rows"]["ilmek_events"][-1]["cursor"] == result.cursor
    cli("delete", "t")
    assert query(storage_url, "SELECT count(*) FROM ilmek_events") == [(0,)]
