"""The example in a process of its own, as its README starts it, and its people in Chromium."""

import re

import pytest
from playwright.async_api import expect

from tests.support.browser import visitors
from tests.support.servers import ServerProcess

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

REASON = '<b>Broken</b> <img src=x onerror="alert(1)"> &amp; çay'


@pytest.fixture
def database_url(backend, request):
    """Empty, as at the service's first start."""
    return request.getfixturevalue(f"{backend}_url")


@pytest.fixture
def server(database_url, tmp_path):
    command = ["-m", "examples.refunds", "--url", database_url]
    server = ServerProcess(tmp_path / "server.log", *command, ready="startup complete", REFUNDS_SECRET="secret")
    yield server
    server.kill()


@pytest.mark.parametrize(("way", "backend"), [("desktop", "postgres"), ("phone", "sqlite"), ("keyboard", "sqlite")])
async def test_two_people_approve_a_refund_across_a_restart(server, payouts, way):
    await server.start()
    links = dict(re.findall(r"^(\S+) +(http\S+)$", server.log.read_text(), re.MULTILINE))
    async with visitors() as visit:
        support, first, second = [await visit(links[name], way) for name in ("support-1", "approver-1", "approver-2")]

        async def request(order):
            await support.press("New request")
            await support.type("Order", order)
            await support.type("Amount", "12,50")
            await support.type("Reason", REASON)
            await support.press("Send request")
            await expect(support.page.get_by_role("heading", level=1)).to_have_text(f"Order {order}")

        await request("A-1001")
        card = first.card("Refund 12.50 for order A-1001?")
        await expect(card).to_contain_text(REASON)
        await expect(second.card("A-1001")).to_contain_text("1 of 2")  # an empty inbox would fill with no button
        await first.press("Approve")
        await expect(card).to_contain_text("You approved this.")
        await expect(support.page.get_by_role("main")).to_contain_text("Approved by approver-1")

        # A reload changes nobody's name, so the second approval is not offered to the first approver.
        await first.page.reload()
        await expect(first.page.get_by_role("banner")).to_contain_text("approver-1")
        await expect(first.page.get_by_text("Nothing is waiting for you")).to_be_visible()

        await second.press("Show 1 new")
        await expect(second.card("A-1001")).to_contain_text("2 of 2, after approver-1")
        server.kill()
        await second.type("Comment", "Checked")
        await second.press("Approve")
        await expect(second.page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        assert payouts() == []
        await server.start()
        await second.press("Approve")
        await expect(support.standing).to_have_text("FinishedPaid 12.50")
        await expect(support.page.get_by_role("main")).to_contain_text("Approved by approver-2: Checked")

        await request("A-1002")
        await first.type("Comment", "Too late")
        await first.press("Reject")
        await support.press(support.link("My requests").first)
        outcomes = [
            re.compile("Order A-1002.*Rejected by approver-1: Too late"),
            re.compile("Order A-1001.*Paid 12.50"),
        ]
        await expect(support.page.locator("tbody tr")).to_have_text(outcomes)
    assert payouts() == [("A-1001", 1250)]
    assert "Traceback" not in server.log.read_text()
