// One page of a listing that stays up to date without moving. Rows change where they stand. None is added, removed or
// reordered until the reader asks, so a click always lands on the row that it was aimed at.

import { get, Problem } from "../lib/api.js";
import { button, h, update } from "../lib/dom.js";
import { keepFresh } from "../lib/live.js";
import { go, href } from "../lib/route.js";
import { empty } from "./page.js";

const PAGE_SIZE = 25;
const earlierPage = new Map(); // the cursor that led to each cursor

/**
 * `makeRow(item)` gives `{element, refresh(item), lookUp()}`. `lookUp` is for a row that has left the listing.
 * Gives the element, and `news`: a button for the heading, which shows what has come since.
 */
export function steadyList(
  { page, query, path, filters, keyOf, makeRow, container, frame = container, nothing },
  signal,
) {
  const rows = new Map();
  const [blank, pager] = [h("div", h("p.loading", "Loading…")), h("nav.pager", { "aria-label": "More pages" })];
  const news = button("", () => go(location.hash), ".news");
  let last; // the cursor after the last row that is shown

  async function load() {
    try {
      return await get(path, { ...filters, limit: PAGE_SIZE, after: query.after });
    } catch (problem) {
      if (!(problem instanceof Problem) || ![400, 403, 404, 410, 422].includes(problem.status)) throw problem;
      update(
        blank,
        empty("This link does not work", problem.message, " ", h("a", { href: href(page) }, "Start afresh")),
      );
      return null;
    }
  }

  async function refresh() {
    const listing = await load();
    if (!listing) return;
    const items = new Map(listing.items.map((item) => [keyOf(item), item]));
    if (!rows.size) {
      for (const [key, item] of items) rows.set(key, makeRow(item));
      container.append(...[...rows.values()].map((row) => row.element));
      frame.hidden = !rows.size;
      update(blank, !rows.size && nothing);
      drawPager(listing.next);
    }
    const isFull = last && !filters.newest_first; // so what moves up from the next page is not new
    const added = [...items.keys()].filter((key) => !rows.has(key)).length;
    news.textContent = added ? `Show ${added}${added === PAGE_SIZE ? "+" : ""} ${isFull ? "more" : "new"}` : "";
    if (!added && listing.next && !last) drawPager(listing.next);
    for (const [key, row] of rows) {
      if (signal.aborted) return;
      await (items.has(key) ? row.refresh(items.get(key)) : row.lookUp());
    }
  }

  function drawPager(next) {
    last = next;
    const link = (text, after) => h("a.button", { href: href(page, { ...query, after }) }, text);
    if (last) earlierPage.set(last, query.after);
    const previous = earlierPage.get(query.after);
    update(
      pager,
      query.after && (previous || !earlierPage.has(query.after)) && link("First page"),
      earlierPage.has(query.after) && link("Previous page", previous),
      last && link("Next page", last),
    );
  }

  frame.hidden = true;
  keepFresh(refresh, signal, 3);
  return { element: h("div", frame, blank, pager), news };
}
