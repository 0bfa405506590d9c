"""The inbox does not go stale, move under its reader, or blur what became of an answer."""

import re

import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.long


async def freeze(visitor):
    """The page hears nothing more, as between two refreshes. Its answers still arrive."""
    await visitor.page.route(
        "**/api/pending**", lambda route: None if route.request.method == "GET" else route.continue_()
    )


async def test_an_open_card_says_what_became_of_its_question(site, clock):
    for name in ("taken", "dropped", "open"):
        await site.ask(name)
    await site.ask("late", seconds=3600)
    operator, approver = await site.visit("operator"), await site.visit("approver-1")
    await expect(approver.card("late")).to_contain_text(re.compile(r"Who may answerfinanceDeadline.*in 59 minutes"))
    await expect(operator.card("open")).to_contain_text("This one is not yours to answer.")

    await site.answer("taken", False, by="approver-2")
    await site.checkpointer.cancel("dropped")
    clock.advance(3601)
    await expect(operator.card("taken")).to_contain_text("approver-2 answered No. Status now: rejected.")
    await expect(approver.card("taken")).to_contain_text("Someone else answered this.")
    await expect(approver.card("dropped")).to_contain_text("This question was withdrawn.")
    await expect(approver.card("late")).to_contain_text("The deadline passed with no answer.")
    await expect(approver.button("Yes")).to_have_count(1)


@pytest.mark.parametrize("way", ["desktop", "phone"])
async def test_a_refresh_moves_no_card_and_takes_neither_focus_nor_typing(site, way):
    await site.ask("a")
    await site.ask("b", type="claim")
    await site.ask("c")
    await site.ask("d")
    visitor = await site.visit("approver-1", "inbox?order=newest", way)
    page = visitor.page
    await visitor.type("Reason", "half a thou")

    async def places():
        boxes = "cards => cards.map(card => [card.querySelector('h2').textContent, card.offsetTop, card.offsetHeight])"
        return await page.get_by_role("article").evaluate_all(boxes), await page.evaluate("scrollY")

    before = await places()
    await site.ask("e")
    await site.answer("d", True, by="approver-2")
    await site.checkpointer.cancel("c")
    await expect(visitor.button("Show 1 new")).to_be_visible()
    await expect(page.locator("article.closed")).to_have_count(2)
    assert await places() == before
    await page.keyboard.type("ght")
    await expect(page.get_by_label("Reason")).to_have_value("half a thought")

    await visitor.press("Show 1 new")
    await expect(page.get_by_role("article").get_by_role("heading")).to_have_text(["Pay e?", "Pay b?", "Pay a?"])


async def test_a_second_click_answers_nothing_else(site):
    for name in "ab":
        await site.ask(name)
    visitor = await site.visit("approver-1")
    await visitor.button("Yes", visitor.card("Pay a?")).dblclick()
    await expect(visitor.card("Pay a?")).to_contain_text("You answered Yes.")
    await visitor.page.mouse.down()  # the second half of a slow double click
    await visitor.page.mouse.up()
    await expect(visitor.card("Pay a?")).to_contain_text("Status now: finished.")
    assert await site.waiting() == ["b"]

    # A card that has only just appeared was not what the click was aimed at.
    await visitor.page.clock.install()
    await visitor.page.clock.pause_at("2100-01-01")
    await visitor.page.reload()
    await visitor.button("Yes").click(force=True)
    await visitor.page.clock.resume()
    await visitor.press("No")
    assert await site.answer_to("b") is False


async def test_a_late_answer_a_repeated_one_and_a_lost_race_are_told_apart(site, clock):
    for name in ("repeated", "raced", "dropped", "deleted"):
        await site.ask(name)
    await site.ask("late", seconds=3600)
    visitor = await site.visit("approver-1")
    await expect(visitor.page.get_by_role("article")).to_have_count(5)
    await freeze(visitor)
    await site.answer("repeated", False, by="approver-1")
    await site.answer("raced", False, by="approver-2")
    await site.checkpointer.cancel("dropped")
    await site.checkpointer.delete_thread("deleted")
    clock.advance(3601)
    for name, message in {
        "repeated": "You had already answered this. Your first answer stands.",
        "raced": "Someone else answered first, so your answer was not used.",
        "late": "Too late: the deadline had passed, so your answer was not used.",
        "dropped": "This question had been withdrawn, so your answer was not used.",
        "deleted": "This question no longer exists. Your answer was not used.",
    }.items():
        await visitor.press("Yes", visitor.card(f"Pay {name}?"))
        await expect(visitor.card(f"Pay {name}?").get_by_role("status")).to_have_text(message)
    assert [await site.answer_to(name) for name in ("repeated", "raced")] == [False, False]


async def test_an_answer_whose_reply_is_lost_can_be_sent_again(site):
    await site.ask("a")
    visitor = await site.visit("approver-1")
    await expect(visitor.button("Yes")).to_be_enabled()
    await freeze(visitor)

    async def lose_the_reply(route):
        if route.request.method == "POST":
            await route.fetch()
            await route.abort()

    await visitor.page.route("**/api/pending/*", lose_the_reply, times=1)
    await visitor.press("Yes")
    await expect(visitor.page.get_by_role("alert")).to_contain_text("It is not known whether this went through.")
    await visitor.press("Yes")
    await expect(visitor.card("Pay a?").get_by_role("status")).to_have_text("You answered Yes.")


async def test_everything_past_the_first_hundred_can_be_reached(site):
    names = [f"t{number:03}" for number in range(130)]
    for name in names:
        await site.ask(name, labels={"half": "second" if name >= "t065" else "first"})
    visitor = await site.visit("operator")
    page = visitor.page

    async def walk(rows):
        seen = []
        while True:
            await expect(rows.first).to_be_visible()
            seen += (shown := await rows.all_text_contents())
            if not await visitor.link("Next page").count():
                return seen
            await visitor.press(visitor.link("Next page"))
            await expect(rows.first).not_to_have_text(shown[0])

    assert await walk(page.get_by_role("article").get_by_role("heading")) == [f"Pay {name}?" for name in names]
    await visitor.press(visitor.link("Threads"))
    rows = page.get_by_role("rowheader")
    assert await walk(rows) == names[::-1]
    await visitor.press(visitor.link("Previous page"))
    await expect(rows).to_have_text(names[29:4:-1])

    await visitor.choose("Status", "Needs an answer")
    await visitor.choose("Sort", "Oldest")
    await visitor.type("Label", " half = second ")
    await page.keyboard.press("Enter")
    await expect(rows).to_have_text(names[65:90])
    await expect(page.get_by_label("Label")).to_be_focused()
    await visitor.press(visitor.link("Next page"))
    colleague = await site.visit("operator-2", page.url.partition("#/")[2])
    await expect(colleague.page.get_by_role("rowheader")).to_have_text(names[90:115])
    await expect(colleague.page.get_by_label("Status")).to_have_value("interrupted")

    await page.goto(f"{site.url}/#/threads?after=nonsense")
    await expect(page.get_by_text("This link does not work")).to_be_visible()
