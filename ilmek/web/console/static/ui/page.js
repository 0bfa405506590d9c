// What every page has: a heading, a way to say that nothing is there, and passing notices.

import { h } from "../lib/dom.js";

let fading;

export function heading(text) {
  document.title = `${text} · ilmek`;
  return h("h1", { tabindex: -1 }, text);
}

export const empty = (title, ...more) => h("div.empty", h("strong", title), h("p", more));

export function notify(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  clearTimeout(fading);
  fading = setTimeout(() => notice.replaceChildren(), 6000);
}

/** A list of names and values. Those with no value are left out. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(([, value]) => value).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
