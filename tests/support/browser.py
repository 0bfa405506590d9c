"""People in Chromium, each with a browser profile of their own."""

import re
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import Error, async_playwright, expect

from tests.conftest import unavailable

expect.set_options(timeout=30_000)

WAYS = ("desktop", "phone", "keyboard")
_DESKTOP = {"viewport": {"width": 1280, "height": 900}}
_PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
_WIDTH = "document.documentElement.scrollWidth"
_IS_FOCUSED = "element => element === document.activeElement"


class Visitor:
    """Works a page by mouse, by touch, or with the keyboard alone."""

    def __init__(self, page, way):
        self.page, self._way = page, way

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def card(self, text):
        return self.page.get_by_role("article").filter(has_text=text)

    @property
    def dialog(self):
        return self.page.get_by_role("dialog")

    @property
    def standing(self):
        return self.page.locator(".standing")

    async def _tab_to(self, target):
        await expect(target).to_be_visible()
        await expect(target).to_be_enabled()
        is_behind = "element => !!(document.activeElement.compareDocumentPosition(element) & 2)"
        key = "Shift+Tab" if await target.evaluate(is_behind) else "Tab"
        for _ in range(80):
            if await target.evaluate(_IS_FOCUSED):
                return
            await self.page.keyboard.press(key)
        raise AssertionError(f"the keyboard does not reach {target}")

    async def press(self, target, within=None):
        """`target` is a locator, or a button's name."""
        target = self.button(target, within) if isinstance(target, str) else target
        if self._way == "keyboard":
            await self._tab_to(target)
            await self.page.keyboard.press("Enter")
        else:
            await (target.tap() if self._way == "phone" else target.click())
        await self.check_width()

    async def type(self, label, text, within=None):
        box = (within or self.page).get_by_role("textbox", name=re.compile(rf"^{re.escape(label)}( \(optional\))?$"))
        await (self._tab_to(box) if self._way == "keyboard" else box.click())
        await self.page.keyboard.press("Control+A")
        await self.page.keyboard.insert_text(text)

    async def choose(self, label, option, within=None):
        select = (within or self.page).get_by_role("combobox", name=label)
        if self._way == "keyboard":
            await self._tab_to(select)
            await self.page.keyboard.press("Home")
            for _ in range((await select.locator("option").all_text_contents()).index(option)):
                await self.page.keyboard.press("ArrowDown")
        else:
            await select.select_option(label=option)

    async def check_width(self):
        try:
            width = await self.page.evaluate(_WIDTH)
        except Error:  # what was pressed has loaded another page
            await self.page.wait_for_load_state()
            width = await self.page.evaluate(_WIDTH)
        assert width <= self.page.viewport_size["width"], "the page scrolls sideways"


@asynccontextmanager
async def visitors():
    """Gives `await visit(url, way)`. A script's error, a policy violation or a request elsewhere fails the test."""
    if (chromium := shutil.which("chromium")) is None:
        unavailable("Chromium is missing: apt-get install chromium")
    faults = []

    def on_message(message):
        # Chromium also logs each refusal by the API, and each call to a server that is down.
        is_call = message.text.startswith("Failed to load resource") and "/api/" in message.location["url"]
        if message.type == "error" and not (is_call and "status of 500" not in message.text):
            faults.append(f"{message.text} at {message.location['url']}")

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)

        async def visit(url, way="desktop", cookies=(), **options):
            profile = await browser.new_context(**(_PHONE if way == "phone" else _DESKTOP), **options)
            profile.on("console", on_message)
            profile.on("weberror", lambda failure: faults.append(failure.error.stack))
            profile.on("request", lambda each: each.url.startswith("http://127.0.0.1:") or faults.append(each.url))
            await profile.add_cookies(cookies)
            page = await profile.new_page()
            await page.goto(url)
            return Visitor(page, way)

        try:
            yield visit
        finally:
            found = faults.copy()
            await browser.close()
    assert found == []
