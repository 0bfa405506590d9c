"""The protocols' own clients, run by Node, against a real server. Their checks are in `clients/`."""

import asyncio
import shutil
import subprocess
from pathlib import Path

import pytest

from ilmek.web import create_app
from tests.conftest import unavailable
from tests.support.processes import python
from tests.web import agent
from tests.web.support import authenticate, serving

pytestmark = pytest.mark.long


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    """A copy of the scripts with their packages, outside the checkout."""
    if not (shutil.which("node") and shutil.which("npm")):
        unavailable("these tests need Node 18 or later, and npm (apt-get install nodejs npm)")
    folder = shutil.copytree(Path(__file__).with_name("clients"), tmp_path_factory.mktemp("npm") / "clients")
    options = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
    done = subprocess.run(["npm", "install", *options], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        unavailable(f"npm could not install the clients: {done.stderr}")
    return folder


@pytest.fixture(autouse=True)
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    agent.payments.clear()


async def play(script, scenario, checkpointer, **options):
    async with serving(create_app(agent.public, checkpointer, authenticate=authenticate, **options)) as clients:
        url = str(clients["nobody"].base_url).rstrip("/")
        command = ["node", script, url, scenario]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    assert (await checkpointer.describe("sohbet/1")).status == "done"


@pytest.mark.parametrize("scenario", ["conversation", "approval", "stop"])
@pytest.mark.parametrize("script", ["ag_ui.js", "ai.js"])
async def test_a_client_talks_with_an_agent(scripts, script, scenario, checkpointer):
    await play(scripts / script, scenario, checkpointer)
    assert agent.payments == ([5] if scenario == "approval" else [])


@pytest.mark.parametrize(("backend", "scenario"), [("sqlite", "reconnect"), ("postgres", "reconnect after approval")])
async def test_ai_reconnects_while_another_process_runs_the_thread(scripts, scenario, checkpointer, storage_url):
    async with python("-m", "ilmek_sql.cli", "worker", "--app", "tests.web.agent:public", "--url", storage_url):
        await play(scripts / "ai.js", scenario, checkpointer, worker=False)
    assert agent.payments == []  # in this process
