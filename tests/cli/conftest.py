"""The command, in this process and in a real one."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from ilmek import run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.cli import main
from tests.support.forking import ROOT, Process

SHOP = "tests.cli.shop"
APP = ("--app", f"{SHOP}:graphs")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("ILMEK_DATABASE_URL", "ILMEK_KEYS", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


class Command:
    def __init__(self, url=None):
        self.env = {"ILMEK_DATABASE_URL": url} if url else {}

    def __call__(self, *args, code=0, input=None, **env):
        result = CliRunner().invoke(main, args, input, self.env | env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *args, code=0):
        return json.loads(self(*args, "--json", code=code).stdout)

    def error(self, *args, code=1, **options):
        """The one line that a mistake gets."""
        result = self(*args, code=code, **options)
        assert result.stdout == ""
        [line] = result.stderr.splitlines()
        assert line.startswith("Error: ")
        return line

    def at_terminal(self, *args, columns=160, code=0):
        return self(*args, code=code, TTY_COMPATIBLE="1", FORCE_COLOR="1", TERM="xterm", COLUMNS=str(columns))

    def process(self, *args):
        pipe = subprocess.PIPE
        return Process("-m", "ilmek_sql.cli", *args, env=os.environ | self.env, stdout=pipe, stderr=pipe)

    @contextmanager
    def new_interpreter(self, *args):
        """For what depends on how Python itself starts or exits."""
        command, pipe = [sys.executable, "-m", "ilmek_sql.cli", *args], subprocess.PIPE
        options = {"stdout": pipe, "stderr": pipe, "cwd": ROOT, "env": os.environ | self.env}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()


class Database:
    """What an application would do, from a test that has no event loop."""

    def __init__(self, runner, checkpointer):
        self.wait = runner.run
        self.checkpointer = checkpointer

    def start(self, graph, thread_id, note=""):
        return self.wait(run(graph, {"note": note}, thread_id=thread_id, checkpointer=self.checkpointer))

    def queue(self, graph, thread_id, note=""):
        self.wait(run(graph, {"note": note}, thread_id=thread_id, checkpointer=self.checkpointer).submit())

    def fail(self, graph, thread_id, note):
        with pytest.raises(ValueError):
            self.start(graph, thread_id, note)

    def status(self, thread_id):
        info = self.wait(self.checkpointer.describe(thread_id))
        return info and info.status

    def answers(self, thread_id):
        return self.wait(self.checkpointer.stored_state(thread_id))["answers"]


@pytest.fixture
def cli(storage_url):
    return Command(storage_url)


@pytest.fixture
def bare_cli():
    """With no database in its environment."""
    return Command()


@pytest.fixture
def database(storage_url):
    checkpointer = SQLCheckpointer(storage_url)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield Database(runner, checkpointer)
        runner.run(checkpointer.aclose())


def read_until(process, text):
    """The process's standard error, up to the line that holds `text`."""
    seen = ""
    while text not in seen:
        line = process.stderr.readline()
        assert line, f"the process ended without printing {text!r}:\n{seen}"
        seen += line
    return seen
