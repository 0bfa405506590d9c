"""Among 100,000 threads a page asks for as little as among a few."""

import pytest
from playwright.async_api import expect

from tests.support.databases import query

pytestmark = pytest.mark.long

THREADS = 100_000


def multiply(url, table, **changed):
    """Copies a table's one row, which is enough for a listing and far quicker than running each thread."""
    columns = ", ".join(changed.get(name, name) for _, name, *_ in query(url, f"PRAGMA table_info({table})"))
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {THREADS - 1})"
    query(url, f"{numbers} INSERT INTO {table} SELECT {columns} FROM {table}, numbers")


async def test_the_lists_and_the_overview_read_one_page_of_a_hundred_thousand(site, storage_url):
    await site.ask("first")
    copy, token = {"thread_id": "'copy-' || n", "created_at": "created_at + n"}, "printf('%048x', n)"
    multiply(storage_url, "ilmek_threads", **copy, uid="n")
    multiply(storage_url, "ilmek_pauses", **copy, token=token, document=f"replace(document, token, {token})")
    visitor = await site.visit("operator", "overview")
    page = visitor.page
    await expect(visitor.link(f"asking, Needs an answer: {THREADS}")).to_have_text("100,000")
    await visitor.press(visitor.link(f"asking, Needs an answer: {THREADS}"))
    await expect(page.get_by_role("rowheader").first).to_have_text("copy-99999")
    await visitor.press(visitor.link("Next page"))
    await expect(page.get_by_role("rowheader").first).to_have_text("copy-99974")
    await visitor.choose("Status", "Failed")
    await expect(page.get_by_text("Nothing matches")).to_be_visible()
    await visitor.press(visitor.link("Inbox"))
    await expect(page.get_by_role("article")).to_have_count(25)

    calls = await page.evaluate(
        "performance.getEntriesByType('resource').map((call) => [call.name, call.decodedBodySize])"
    )
    assert {url.partition("/api/")[2].partition("?")[0] for url, _ in calls} == {
        "",
        "me",
        "graphs",
        "stats",
        "threads",
        "pending",
    }
    assert max(size for _, size in calls) < 30_000
