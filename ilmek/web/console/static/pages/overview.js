// How many threads each graph has in each status, and what has waited longest.

import { get } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { keepFresh } from "../lib/live.js";
import { href, threadHref } from "../lib/route.js";
import { session } from "../lib/session.js";
import { fromNow } from "../lib/time.js";
import { badge, counted, describeStatus, shortId, STATUSES } from "../lib/words.js";
import { heading } from "../ui/page.js";
import { readQuestion } from "../ui/question.js";

const OLDEST = 5;
const RARE = ["stalled", "aborted"]; // these get a column only when a thread has them
const total = (rows) => rows.reduce((sum, row) => sum + row.count, 0);

function tiles(counts) {
  const tile = (status, page = "threads") => {
    const [name, tone] = describeStatus(status);
    const count = total(counts.filter((row) => row.status === status));
    const target = href(page, page === "threads" ? { status } : {});
    return h(
      `a.card.tile.${count ? tone : "idle"}`,
      { href: target },
      h("strong", count.toLocaleString("en")),
      h("span", name),
    );
  };
  return h("div.tiles", tile("interrupted", "inbox"), tile("error"), tile("running"), tile("queued"));
}

function countTable(counts) {
  const graphs = [...new Set([...session.graphs.map(({ name }) => name), ...counts.map((row) => row.graph)])].sort();
  const usual = Object.keys(STATUSES).filter((status) => !RARE.includes(status));
  const statuses = [...new Set([...usual, ...counts.map((row) => row.status)])];
  const cell = (graph, status) => {
    const count = total(counts.filter((row) => row.graph === graph && row.status === status));
    const [name, tone] = describeStatus(status);
    const link = { href: href("threads", { graph, status }), "aria-label": `${graph}, ${name}: ${count}` };
    return h(
      count ? "td" : "td.none",
      { "data-name": name },
      count ? h(`a.${tone}`, link, count.toLocaleString("en")) : "–",
    );
  };
  const row = (graph) =>
    h(
      "tr",
      { "data-key": graph },
      h("th", { scope: "row" }, h("a", { href: href("threads", { graph }) }, graph)),
      statuses.map((status) => cell(graph, status)),
    );
  const head = h(
    "tr",
    ["Graph", ...statuses.map((status) => describeStatus(status)[0])].map((name) => h("th", { scope: "col" }, name)),
  );
  return h("div.card.flush", h("table.counts", h("thead", head), h("tbody", graphs.map(row))));
}

function waits(title, rows, nothing) {
  return h("section", h("h2", title), h("ul.card.flush.waits", rows.length ? rows : h("li.muted", nothing)));
}

function oldestQuestion(pause) {
  const link = h("a", { href: threadHref(pause.thread_id) }, readQuestion(pause)[0]);
  return h(
    "li",
    { "data-key": pause.token },
    h("div", link, h("small", `${pause.graph} · ${shortId(pause.thread_id)}`)),
    fromNow(pause.created_at),
  );
}

function oldestOthers(counts) {
  const waiting = counts.filter((row) => row.waiting_since && row.status !== "interrupted");
  return waiting
    .sort((a, b) => Date.parse(a.waiting_since) - Date.parse(b.waiting_since))
    .slice(0, OLDEST)
    .map((row) => {
      const link = h(
        "a",
        { href: href("threads", { graph: row.graph, status: row.status, order: "oldest" }) },
        row.graph,
      );
      return h(
        "li",
        { "data-key": `${row.status} ${row.graph}` },
        h("div", link, h("small", counted(row.count, "thread"))),
        badge(row.status),
        fromNow(row.waiting_since),
      );
    });
}

export function overviewPage(_, signal) {
  const content = h("div.overview", h("p.loading", "Loading…"));

  async function refresh() {
    const [{ items: counts }, { items: pauses }] = await Promise.all([get("stats"), get("pending", { limit: OLDEST })]);
    update(
      content,
      tiles(counts),
      h("section", h("h2", "Threads by graph"), countTable(counts)),
      h(
        "div.halves",
        waits("Oldest questions", pauses.map(oldestQuestion), "No question is open."),
        waits("Other long waits", oldestOthers(counts), "Nothing else waits."),
      ),
    );
  }

  keepFresh(refresh, signal, 4);
  return h("div", h("div.title", heading("Overview")), content);
}
