// Any stored value, laid out for reading. Nothing is left out: what is long folds, and says how much it holds.

import { disclosure, h } from "../lib/dom.js";
import { isObject, stringify } from "../lib/json.js";
import { fullTime } from "../lib/time.js";
import { counted, spoken } from "../lib/words.js";

const MOST_ITEMS = 30;
const MOST_CHARACTERS = 2500;
const OPEN_LEVELS = 3;
const MOMENT = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)$/;

/** Characters that reorder the text around them could make an amount or an account read as another. */
export const plain = (text) =>
  text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `[U+${mark.codePointAt(0).toString(16).toUpperCase()}]`);

export function valueView(value, level = 0) {
  if (value === null || value === undefined || value === "") return h("span.muted", "—");
  if (typeof value === "boolean") return h("span", value ? "Yes" : "No");
  if (typeof value === "string") return textView(value);
  if (!Array.isArray(value) && !isObject(value)) return h("span.number", String(value));
  const entries = Object.entries(value);
  if (!entries.length) return h("span.muted", "None");
  const view = (level) => entriesView(entries, Array.isArray(value), level);
  if (level < OPEN_LEVELS) return view(level + 1);
  return disclosure(counted(entries.length, Array.isArray(value) ? "item" : "field"), () => view(1));
}

function textView(text) {
  if (MOMENT.test(text) && !Number.isNaN(Date.parse(text))) return h("time", { title: text }, fullTime(text));
  const shown = (part) => h("span.text", { dir: "auto" }, plain(part));
  if (text.length <= MOST_CHARACTERS) return shown(text);
  const all = disclosure(`Show all ${counted(text.length, "character")}`, () => shown(text));
  return h("div", shown(`${text.slice(0, 500)}…`), all);
}

function entriesView(entries, isList, level) {
  const [first, rest] = [entries.slice(0, MOST_ITEMS), entries.slice(MOST_ITEMS)];
  const field = ([name, item]) =>
    h("div", h("dt", { title: name }, plain(spoken(name))), h("dd", valueView(item, level)));
  const view = isList
    ? h(
        "ol.items",
        { start: Number(first[0][0]) + 1 },
        first.map(([, item]) => h("li", valueView(item, level))),
      )
    : h("dl.fields", first.map(field));
  if (!rest.length) return view;
  return h(
    "div",
    view,
    disclosure(`${rest.length.toLocaleString("en")} more`, () => entriesView(rest, isList, level)),
  );
}

/** A value on one line, if it fits on one. */
export function brief(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (isObject(value)) {
    const given = Object.entries(value).filter(([, item]) => item !== null && item !== "");
    const parts = given.map(([name, item]) => (item instanceof Object ? null : [spoken(name), brief(item)]));
    return parts.every((part) => part?.[1]) ? brief(parts.map((part) => part.join(": ")).join(" · ")) : null;
  }
  if (value === null || Array.isArray(value)) return null;
  const text = String(value);
  return text.length <= 120 && !text.includes("\n") ? plain(text) : null;
}

export const jsonView = (value) => h("pre", { tabindex: 0 }, plain(stringify(value, "  ")));
