"""The example's page, in Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from examples.web_chat import service
from ilmek import InMemoryCheckpointer
from tests.conftest import unavailable
from tests.web.support import serving


@pytest.mark.long
async def test_a_visitor_talks_approves_reloads_and_stops(monkeypatch):
    if (chromium := shutil.which("chromium")) is None:
        unavailable("this test needs Chromium (apt-get install chromium)")
    monkeypatch.setattr(service, "STORY", "Once upon a time " * 2000)
    async with serving(service.create_service(InMemoryCheckpointer())) as clients, async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=chromium)).new_page()
        errors, last = [], page.locator("#lines > *").last
        page.on("pageerror", lambda error: errors.append(error))

        async def say(text):
            await expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=30_000)
            await page.get_by_label("Message").fill(text)
            await page.keyboard.press("Enter")

        await page.goto(str(clients["nobody"].base_url))
        await say("<b>hi</b>")
        await expect(last).to_contain_text("You said “<b>hi</b>”", timeout=30_000)
        await say("Email them")
        await page.get_by_role("button", name="Approve").click()
        await expect(last).to_contain_text("Sent to support@example.com.", timeout=30_000)
        await say("A story")
        await expect(last).to_contain_text("Once upon", timeout=30_000)
        await page.reload()
        await expect(last).to_contain_text("Once upon a time Once", timeout=30_000)
        await page.get_by_role("button", name="Stop").click()
        await expect(last).to_contain_text("…", timeout=30_000)
        await expect(page.locator("#lines > *")).to_have_count(6)
        assert errors == []
