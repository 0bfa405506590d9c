"""Who the page takes its reader for, and what it shows them."""

import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.long


async def test_the_page_never_names_one_person_while_it_acts_as_another(site):
    await site.ask("a", assignees=["approver-1"])
    visitor = await site.visit("approver-1")
    page, bar = visitor.page, visitor.page.get_by_role("banner")
    await page.reload()
    await expect(bar).to_contain_text("Signed in as approver-1")
    await expect(visitor.card("Pay a?")).to_contain_text("approver-1 (you)")

    await page.context.add_cookies([site.cookie("approver-2")])  # as another tab would
    await expect(bar).to_contain_text("Signed in as approver-2")
    await expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()

    await visitor.press("New request")
    await page.context.clear_cookies()
    await expect(visitor.dialog).to_have_count(0)
    await expect(page.get_by_text("Sign in to the application that this console belongs to")).to_be_visible()
    await expect(bar).not_to_contain_text("approver")
    await page.context.add_cookies([site.cookie("approver-1")])
    await visitor.press("Try again")
    await expect(visitor.card("Pay a?")).to_be_visible()


async def test_someone_who_is_no_operator_sees_only_what_is_theirs_and_how_it_ends(site):
    await site.ask("mine", by="clerk")
    await site.ask("theirs", by="another clerk")
    visitor = await site.visit("clerk", "overview")
    page = visitor.page
    await expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    await expect(page.get_by_role("navigation", name="Pages").get_by_role("link")).to_have_text(
        ["Inbox", "My requests"]
    )
    await visitor.press(visitor.link("My requests"))
    await expect(page.get_by_role("rowheader")).to_have_text(["mine"])
    panel = await site.visit("clerk", "thread?id=mine&tab=timeline")
    await expect(panel.standing).to_contain_text("Needs an answer")
    await expect(panel.page.get_by_role("main").get_by_role("button")).to_have_text(["Stop…"])

    await site.answer("mine", True, by="approver-1")
    await expect(panel.standing).to_have_text("FinishedPaid")
    await expect(page.get_by_role("row").filter(has_text="mine")).to_contain_text("FinishedPaid")
    await expect(panel.page.get_by_role("main")).not_to_contain_text("for operators only")
    await page.goto(f"{site.url}/#/thread?id=theirs")
    await expect(page.get_by_text("There is no such thread")).to_be_visible()
