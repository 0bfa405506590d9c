"""A database that the release has made and filled, before and after today's `ilmek db upgrade`."""

import os
import signal
from contextlib import ExitStack

import pytest

from ilmek_sql import SQLCheckpointer
from tests.compatibility import release
from tests.compatibility.application import Application
from tests.compatibility.graphs import World
from tests.compatibility.scenarios import ALL, RELEASED, TO_STOP
from tests.conftest import unavailable
from tests.support.databases import connect, our_tables
from tests.support.forking import run_python


class Deployment:
    def __init__(self, url, directory):
        self.url, self.effects = url, str(directory / "effects")
        self.world = World(self.effects)
        self.world.effects.touch()

    def old_process(self):
        return release.old_process(self.url, self.effects)

    def upgrade(self):
        done = run_python("-m", "ilmek_sql.cli", "db", "upgrade", env=os.environ | {"ILMEK_DATABASE_URL": self.url})
        assert done.returncode == 0, done.stderr

    def today(self, checkpointer):
        return Application(checkpointer, self.effects, {each.graph.name: each.graph for each in ALL.values()})

    def rows(self):
        """Every row of every table of ours, those of later revisions too."""
        with connect(self.url) as connection:
            tables = our_tables(connection)
            return {name: sorted(map(repr, connection.execute(f"SELECT * FROM {name}"))) for name in tables}

    def assert_effects(self, thread_id, expected):
        effects = self.world.effects_of(thread_id)
        assert sorted(name for name, _ in effects) == sorted(expected)
        assert len(set(effects)) == len(set(expected)), "a step that was in flight got another idempotency key"


@pytest.fixture(scope="session")
def installed():
    if not release.is_in_history():
        unavailable(f"commit {release.COMMIT} is not in this checkout's history: git fetch --unshallow")
    release.install()


@pytest.fixture
def deployment(installed, database_url, tmp_path):
    """With an empty database."""
    return Deployment(database_url, tmp_path)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded(installed, request, tmp_path_factory):
    """The release has begun each of its scenarios, and its process `old` has been running since before the upgrade."""
    directory = tmp_path_factory.mktemp("upgraded")
    with ExitStack() as stack:
        url = f"sqlite:///{directory / 'threads.db'}"
        if request.param == "postgres":
            server = request.getfixturevalue("postgres_server")
            stack.callback(server.drop_database, url := server.create_database())
        deployment = Deployment(url, directory)
        deployment.old = old = stack.enter_context(deployment.old_process())
        for prefix, scenario in [*(("old", each) for each in RELEASED), *(("stopped", ALL[name]) for name in TO_STOP)]:
            arguments = (scenario.begin.__name__, scenario.graph.name, f"{prefix} {scenario.name}")
            if scenario.status == "stalled":
                with deployment.old_process() as doomed:
                    doomed.send("begin", *arguments)
                    assert doomed.process.wait() == -signal.SIGKILL
            else:
                old.begin(*arguments)
        old.begin("start", "long sleep", "old long sleep")
        assert old.revision() == release.REVISION
        deployment.upgrade()
        yield deployment


@pytest.fixture
async def checkpointer(upgraded):
    async with SQLCheckpointer(upgraded.url, migrate=False) as checkpointer:
        yield checkpointer
