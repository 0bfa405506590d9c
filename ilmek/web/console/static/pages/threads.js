// Every thread for an operator, and for anyone else those that they started.

import { threadApi } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { go, href, threadHref } from "../lib/route.js";
import { session } from "../lib/session.js";
import { fromNow } from "../lib/time.js";
import { badge, capitalized, STATUSES } from "../lib/words.js";
import { choiceFilter, filterBar, graphFilter, labelFilter, labelsOf, textFilter } from "../ui/filters.js";
import { empty, heading } from "../ui/page.js";
import { steadyList } from "../ui/steady-list.js";
import { summaryIn, summaryOf } from "../ui/summary.js";
import { plain } from "../ui/value.js";

const LOOK_UP_GAP = 10_000;

function threadRow(first) {
  const element = h("tr");
  let [thread, summary, summaryAt, nextLookUp] = [first, summaryIn(first), null, 0];

  function draw() {
    const { thread_id: id, graph, status, error, labels, started_by: by, updated_at: at } = thread;
    const note = plain(error ?? "") || capitalized(summary.outcome);
    update(
      element,
      h("th.id", { scope: "row" }, h("a", { href: threadHref(id), title: id }, summary.name)),
      h("td.graph", graph),
      h("td.status", status ? badge(status) : "Deleted"),
      h(
        "td.remark",
        { title: note },
        note && h("span", note),
        Object.entries(labels).map((pair) => h("span.tag", pair.join("="))),
      ),
      session.me.operator && h("td.by", by),
      h("td.when", fromNow(at)),
    );
  }

  async function refresh(latest) {
    thread = latest;
    draw();
    if (summaryAt === latest.updated_at || !latest.status) return;
    summary = await summaryOf(latest);
    summaryAt = latest.updated_at;
    draw();
  }

  /** It no longer fits the filter, or newer threads have pushed it off this page. */
  async function lookUp() {
    if (!thread.status || performance.now() < nextLookUp) return draw();
    const latest = await threadApi(thread.thread_id)
      .get()
      .catch((problem) => {
        if (problem.status !== 404) throw problem;
        return { ...thread, status: null };
      });
    if (latest.status === thread.status) nextLookUp = performance.now() + LOOK_UP_GAP;
    await refresh(latest);
  }

  draw();
  return { element, refresh, lookUp };
}

function finder() {
  const box = h("input", {
    "aria-label": "Open a thread by its id",
    placeholder: "Open by id…",
    autocapitalize: "off",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    if (box.value.trim()) go(threadHref(box.value.trim()));
  };
  return h("form.finder", { onsubmit }, box);
}

export function threadsPage(query, signal) {
  const { operator } = session.me;
  const { graph, status, started_by } = query;
  const filters = { graph, status, started_by, label: labelsOf(query.label), newest_first: query.order !== "oldest" };
  const nothing = Object.keys(query).some((name) => name !== "order")
    ? empty("Nothing matches", h("a", { href: href("threads") }, "Clear the filters"))
    : operator
      ? empty(
          "No threads yet",
          "A thread is one case that goes through a graph, such as one order. Start a run to make one.",
        )
      : empty("No requests yet", "Those that you make appear here, with what became of them.");
  const column = (look, name) => h(`th.${look}`, { scope: "col" }, name);
  const columns = [
    column("id", operator ? "Thread" : "Request"),
    column("graph", operator ? "Graph" : "Kind"),
    column("status", "Status"),
    column("remark", "Details"),
    operator && column("by", "Started by"),
    column("when", "Changed"),
  ];
  const container = h("tbody");
  const frame = h("div.card.flush", h("table.threads", h("thead", h("tr", columns)), container));
  const list = steadyList(
    {
      page: "threads",
      query,
      path: "threads",
      filters,
      keyOf: (thread) => thread.thread_id,
      makeRow: threadRow,
      container,
      frame,
      nothing,
    },
    signal,
  );
  const bar = filterBar("threads", query, [
    choiceFilter("status", "Status", [
      ["", "Any"],
      ...Object.entries(STATUSES).map(([status, [name]]) => [status, name]),
    ]),
    operator && graphFilter,
    choiceFilter("order", "Sort", [
      ["", "Newest"],
      ["oldest", "Oldest"],
    ]),
    operator && textFilter("started_by", "Started by"),
    operator && labelFilter,
  ]);
  return h(
    "div",
    h("div.title", heading(operator ? "Threads" : "My requests"), list.news, operator && finder()),
    bar,
    list.element,
  );
}
