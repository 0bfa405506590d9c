// The filters of a listing. They live in the URL, so a view can be reloaded, bookmarked and sent to someone.

import { h } from "../lib/dom.js";
import { go, href } from "../lib/route.js";
import { session } from "../lib/session.js";

const labelled = (name, label, control) => h("div.filter", h("label", { for: `filter-${name}` }, label), control);

/** Each filter is a function of the query, and gives its element. */
export function filterBar(page, query, filters) {
  const apply = (event) => {
    event.preventDefault();
    const typed = [...new FormData(bar)].map(([name, value]) => [name, value.trim()]);
    go(href(page, Object.fromEntries(typed)));
  };
  const onchange = (event) => event.target.matches("select") && apply(event);
  const shown = filters.filter(Boolean).map((filter) => filter(query));
  const bar = h("form.filters", { role: "search", onsubmit: apply, onchange }, shown);
  if (bar.querySelector("input")) bar.append(h("button", { id: "filter-apply" }, "Filter"));
  return bar;
}

export const choiceFilter = (name, label, options) => (query) => {
  const chosen = query[name] ?? "";
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const choices = all.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return labelled(name, label, h("select", { id: `filter-${name}`, name }, choices));
};

export const textFilter = (name, label, placeholder) => (query) =>
  labelled(
    name,
    label,
    h("input", { id: `filter-${name}`, name, placeholder, value: query[name], autocapitalize: "off" }),
  );

export const graphFilter = (query) =>
  choiceFilter("graph", "Graph", [["", "All"], ...session.graphs.map(({ name }) => [name, name])])(query);

export const labelFilter = textFilter("label", "Label", "name=value");

/** "tenant=acme, region=eu" as the API takes it. */
export const labelsOf = (text = "") =>
  text
    .split(/,(?=[^,=]*=)/)
    .map((pair) => pair.trim().replace(/\s*=\s*/, "="))
    .filter(Boolean);
