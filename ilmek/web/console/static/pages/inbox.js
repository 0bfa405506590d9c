// The questions that wait for an answer.

import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { session } from "../lib/session.js";
import { choiceFilter, filterBar, graphFilter, labelFilter, labelsOf } from "../ui/filters.js";
import { empty, heading } from "../ui/page.js";
import { questionCard } from "../ui/question.js";
import { steadyList } from "../ui/steady-list.js";

export function inboxPage(query, signal) {
  const { operator } = session.me;
  const filters = {
    graph: query.graph,
    thread_id: query.thread,
    label: labelsOf(query.label),
    mine: query.mine,
    newest_first: query.order === "newest",
  };
  const isNarrowed = query.graph || query.thread || query.label || query.mine || query.after;
  const nothing = isNarrowed
    ? empty("No questions match", h("a", { href: href("inbox") }, "Show all questions"))
    : empty("Nothing is waiting for you", "New questions appear here by themselves.");
  const list = steadyList(
    {
      page: "inbox",
      query,
      path: "pending",
      filters,
      keyOf: (pause) => pause.token,
      makeRow: questionCard,
      container: h("div.cards"),
      nothing,
    },
    signal,
  );
  const bar = filterBar("inbox", query, [
    operator &&
      choiceFilter("mine", "For", [
        ["", "Everyone"],
        ["true", "Me"],
      ]),
    operator && graphFilter,
    choiceFilter("order", "Sort", [
      ["", "Oldest"],
      ["newest", "Newest"],
    ]),
    operator && labelFilter,
  ]);
  return h("div.narrow", h("div.title", heading("Inbox"), list.news), bar, list.element);
}
