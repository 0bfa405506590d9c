"""A thread's page: what it shows of a run, and of any stored text."""

import asyncio
import itertools
import random
import re
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field

from ilmek import END, START, Retry, graph, resume, run
from tests.console.graphs import Asking
from tests.support.graphs import Gate, Log, one_node

pytestmark = pytest.mark.long

MARKUP = '<img src=x onerror="document.title=1"></p><script>document.title=1</script>&amp;'


def story(visitor):
    return visitor.page.locator(".timeline .what > p:first-child")


async def test_the_timeline_is_live_and_tells_of_retries_and_undos(site):
    gate, tries = Gate(), itertools.count()

    async def shaky(state, ctx):
        if next(tries) == 0:
            raise ConnectionError("no line")

    async def flaky():
        if next(tries) < 4:
            raise ConnectionError("busy")

    async def work(state, ctx):
        async def write():
            ctx.emit_token("Dear customer")
            await gate.wait()

        with suppress(ZeroDivisionError):
            async with ctx.saga() as saga:
                await ctx.step("charge", flaky, retry=Retry(3, delay=0))
                saga.undo("refund", int)
                await ctx.step("write", write)
                await ctx.step("ship", divmod, 1, 0)
        await ctx.step("apologize", int)

    builder = graph("live", Log, publish=True).node("first", shaky, retry=Retry(2, delay=0)).node("work", work)
    site.also_serve(live := builder.edge(START, "first").edge("first", "work").edge("work", END).compile())
    visitor = await site.visit("operator", "thread?id=t")
    await expect(visitor.page.get_by_text("There is no such thread")).to_be_visible()
    running = asyncio.ensure_future(run(live, by="clerk", **site.on("t")))
    await expect(visitor.page.locator(".moment.live")).to_contain_text(re.compile("Running “write”.*Dear customer"))
    await expect(visitor.page.locator("svg [aria-current]")).to_have_text("work")
    await visitor.button("Timeline").focus()
    gate.opened.set()
    await running
    await expect(story(visitor)).to_have_text(
        [
            "Started by clerk",
            "Attempt 1 at first failed, so it was tried again",
            "Moved on to work",
            "Step “charge” done after 2 failed attemptswork",
            "Step “write” done",
            "Step “ship” failed",
            "Undoing what was done, because of a failure",
            "Undo “refund” done",
            "Step “apologize” done",
            "Finished",
        ]
    )
    await expect(visitor.page.locator("svg [aria-current]")).to_have_count(0)
    await expect(visitor.button("Timeline")).to_be_focused()


async def test_a_long_thread_can_be_read_to_its_start(site):
    async def many(state, ctx):
        for number in range(450):
            await ctx.step(f"s{number}", int)

    await run(long := one_node(many, name="long"), **site.on("t"))
    await run(one_node(many, name="not served"), **site.on("foreign"))
    site.also_serve(long)
    visitor = await site.visit("operator", "thread?id=t")
    for count in (202, 402):
        await expect(story(visitor)).to_have_count(count)
        await visitor.press("Show earlier")
    await expect(story(visitor).nth(1)).to_contain_text("“s0”")
    await expect(visitor.button("Show earlier")).to_have_count(0)
    await visitor.page.goto(f"{site.url}/#/thread?id=foreign")
    await expect(visitor.page.get_by_text("This server cannot load the thread")).to_be_visible()
    await expect(story(visitor).last).to_have_text("Finished")


async def test_markup_in_any_stored_text_stays_text(site):
    class Form(BaseModel):
        choice: Literal[MARKUP, "other"] = Field(title=MARKUP, description=MARKUP)

    node = MARKUP.replace("/", "")

    async def everywhere(state, ctx):
        await ctx.step(MARKUP, lambda: {MARKUP: [MARKUP]})
        await ctx.interrupt(MARKUP)
        await ctx.interrupt({"question": MARKUP, MARKUP: "pay \u202e001 to"}, answer_type=Form, exclude=[MARKUP])

    async def failing(state):
        raise ValueError(MARKUP)

    marked = graph(MARKUP, Asking, publish=True).node(node, everywhere).edge(START, node).compile()
    site.also_serve(marked, broken := one_node(failing, Asking))
    await run(marked, {"payload": {MARKUP: MARKUP}}, by=MARKUP, labels={"k": MARKUP}, **site.on(MARKUP))
    await resume(marked, MARKUP, by=MARKUP, **site.on(MARKUP))
    with suppress(ValueError):
        await run(broken, **site.on("broken"))

    visitor = await site.visit(f"operator{MARKUP}", way="phone")
    page, thread = visitor.page, f"thread?id={quote(MARKUP, safe='')}"
    await expect(visitor.card(MARKUP)).to_contain_text("pay [U+202E]001 to")
    tabs = [f"{thread}&tab={tab}" for tab in ("timeline", "state", "history")]
    for target in ["threads", "overview", "inbox", *tabs, "thread?id=broken"]:
        shown = await page.locator("main > *").element_handle()
        await page.goto(f"{site.url}/#/{target}")
        await page.wait_for_function("shown => !shown.isConnected", arg=shown)
        await expect(page.get_by_role("main")).to_contain_text(MARKUP)
        await page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        await expect(page.locator("details[open]:not(:has(summary + *))")).to_have_count(0)
        await expect(page.locator("main img, body script")).to_have_count(0)
        await visitor.check_width()
        assert (await page.title()).endswith("· ilmek")

    # Nor could a later mistake in the console's own code turn a string into markup.
    policy = (await page.request.get(f"{site.url}/")).headers["content-security-policy"]
    assert "require-trusted-types-for 'script'" in policy
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


async def test_any_thread_id_leads_to_its_page(site):
    ids = ["..", ".", "-", "a/b/journal", "50% + 1 & ?x=#y", " sipariş ٣ ", "x" * 255]
    for each in ids:
        await site.ask(each, f"Question {ids.index(each)}")
    visitor = await site.visit("operator", "threads?order=oldest", "phone")
    for index in range(len(ids)):
        await visitor.press(visitor.page.get_by_role("rowheader").nth(index).get_by_role("link"))
        await expect(visitor.card(f"Question {index}")).to_be_visible()
        await visitor.check_width()
        await visitor.page.go_back()


async def test_no_two_nodes_of_a_drawing_overlap(site):
    """Random graphs, with loops and with nodes that nothing leads to."""
    draw, cases = random.Random(1), []
    for _ in range(200):
        nodes = [f"n{number}" * draw.randint(1, 15) for number in range(draw.randint(1, 12))]
        pairs = {(draw.choice([START, *nodes]), draw.choice([*nodes, END, None])) for _ in range(draw.randint(1, 25))}
        cases.append([nodes, [{"source": source, "target": target} for source, target in sorted(pairs, key=str)]])
    lay_out = """async (cases) => {
        const { layOut } = await import("./console/thread/layout.js");
        return cases.map((each) => layOut(...each)).map(({ boxes, left, width }) =>
            [width, [...boxes].map(([name, box]) => [name, box.y, box.x - box.width / 2 - left, box.width])]);
    }"""
    drawings = await (await site.visit("operator")).page.evaluate(lay_out, cases)
    for (nodes, _), (width, rows) in zip(cases, drawings, strict=True):
        boxes = {name: place for name, *place in rows}
        assert set(nodes) <= set(boxes)
        assert all(0 <= left <= width - size for _, left, size in boxes.values())
        for (y, left, size), (next_y, next_left, _) in itertools.pairwise(sorted(boxes.values())):
            assert y != next_y or left + size < next_left
