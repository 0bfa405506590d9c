"""An operator's work through `ilmek serve`, and the demo that `make console` opens."""

import re

import pytest
from playwright.async_api import expect

from ilmek_sql import SQLCheckpointer
from tests.support.browser import WAYS, visitors
from tests.support.forking import ROOT
from tests.support.servers import ServerProcess
from tests.web.support import migrated

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

TOKEN = "a token+of/any=form"


@pytest.fixture
async def visit():
    async with visitors() as visit:
        yield visit


@pytest.fixture
async def server(sqlite_url, tmp_path):
    await migrated(sqlite_url)
    command = ["-m", "ilmek_sql.cli", "serve", "--url", sqlite_url, "--app", "tests.console.graphs:graphs"]
    server = ServerProcess(tmp_path / "server.log", *command, ready="Serving at", ILMEK_TOKEN=TOKEN)
    yield server
    server.kill()


@pytest.mark.parametrize("way", WAYS)
async def test_an_operators_work_across_a_restart(server, visit, sqlite_url, way):
    await server.start()
    operator = await visit(server.url, way)
    page, dialog, standing = operator.page, operator.dialog, operator.standing
    timeline, current = page.get_by_role("list", name="Timeline"), page.locator("svg [aria-current]")

    async def confirm(opener, button, within=None):
        await operator.press(opener, within)
        await operator.press(button, dialog)
        await expect(dialog).to_have_count(0)

    async def start(thread_id):
        await operator.press("Start a run")
        await operator.choose("Graph", "shipment", dialog)
        await operator.type("Item", "kettle")
        await operator.press(dialog.get_by_text("Thread id and labels"))
        await operator.type("Thread id", thread_id)
        await operator.press("Start")
        await expect(page.get_by_role("heading", level=1)).to_have_text(thread_id)
        await expect(standing).to_contain_text("Waiting")

    await operator.type("Token", "another")
    await operator.press("Sign in")
    await expect(page.get_by_text("That is not this server's token.")).to_be_visible()
    await operator.type("Token", TOKEN)
    await operator.press("Sign in")
    await start("s/1")
    await expect(current).to_have_text("pack")
    await expect(timeline).to_contain_text("Waiting for the signal “packed”")
    await operator.press("Signal…")
    await expect(page.get_by_label("Signal's name")).to_have_value("packed")
    await operator.choose("Kind of Value", "Text")
    await operator.type("Text", "box 7")
    await operator.press("Send")
    await expect(page.get_by_role("heading", name="Step “charge” failed")).to_be_visible()
    await expect(current).to_have_text("charge")
    await operator.press(page.get_by_text("Traceback", exact=True))
    await expect(page.locator("pre")).to_contain_text("in bank_is_down")

    server.kill()
    await expect(page.get_by_text("The server cannot be reached. This page may be out of date.")).to_be_visible()
    await server.start()
    await expect(page.get_by_text("The server cannot be reached.")).to_have_count(0)

    await expect(timeline.get_by_role("listitem").filter(has_text="“label”").get_by_role("button")).to_have_count(0)
    await confirm("Forget…", "Forget it", timeline.get_by_role("listitem").filter(has_text="“quote”"))
    await operator.press("Set its result…")
    await operator.type("Result", '"receipt-1"')
    await operator.press("Set the result")
    await confirm("Recover…", "Recover it")
    await operator.press("Yes")
    await expect(standing).to_contain_text("Finished")

    await operator.press("History")
    await expect(page.get_by_text("Changed:").first).to_be_visible()  # these lines come later, and move the buttons
    await confirm("Fork from here…", "No", page.get_by_role("listitem").filter(has_text="Asking “Release it?”"))
    await operator.press("State")
    await expect(page.locator(".panel li")).to_have_text(["box 7", "receipt-1", "held"])
    await operator.press("Timeline")
    for told in (
        "Started by operator",
        "Received the signal “packed”, sent by operator",
        re.compile("Failed in charge.*the bank is down.*forgotten"),
        "Step “quote” forgotten by operator",
        "Step “charge” set by hand by operator",
        "Recovered by operator",
        "Answered Yes by operator",
        "Went back to an earlier checkpoint",
        "Answered No by operator",
    ):
        await expect(timeline).to_contain_text(told)

    await start("s/2")
    await confirm("Cancel…", "Go back")
    await expect(operator.button("Cancel…")).to_be_focused()
    await confirm("Stop…", "Stop it")
    await expect(standing).to_contain_text("Cancelled")
    await expect(timeline).to_contain_text("Asked to stop by operator")
    await start("s/3")
    await operator.press("Signal…")
    await operator.type("Signal's name", "misspelt")
    await operator.choose("Kind of Value", "Number")
    await operator.type("Number", "1")
    await operator.press("Send")
    await expect(timeline).to_contain_text("Signal “misspelt” sent by operatorNot taken yet")
    await confirm("Cancel…", "Cancel it")
    await expect(standing).to_contain_text("Cancelled")
    await expect(timeline).to_contain_text("Cancelled by operator")

    await operator.press(operator.link("Overview"))
    await operator.press(operator.link("shipment, Cancelled: 2"))
    await expect(page.get_by_role("rowheader")).to_have_text(["s/3", "s/2"])
    await operator.press("Sign out")
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    async with SQLCheckpointer(sqlite_url) as checkpointer:
        assert [thread.status for thread in await checkpointer.threads()] == ["done", "cancelled", "cancelled"]


async def test_the_demo_opens_signed_in_with_threads_in_each_status(visit, tmp_path):
    environment = {"PYTHONPATH": str(ROOT), "ILMEK_TOKEN": ""}
    demo = ServerProcess(tmp_path / "log", "-m", "examples.console", ready="#token=", cwd=tmp_path, **environment)
    try:
        await demo.start()
        operator = await visit(re.search(r"http\S+#token=\S+", demo.log.read_text())[0])
        await operator.press("Approve", operator.card("A-1003"))
        await expect(operator.card("A-1003")).to_contain_text("You approved this. Status now: Paid 129.90.")
        assert "token" not in operator.page.url
        await operator.press(operator.link("Threads"))
        statuses = ["Needs an answer", "Running", "Queued", "Waiting", "Failed", "Cut off", "Finished", "Cancelled"]
        for status in statuses:
            await expect(operator.page.locator(".badge", has_text=status).first).to_be_visible()
    finally:
        demo.kill()
