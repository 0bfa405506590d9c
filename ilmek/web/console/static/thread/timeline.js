// What has happened to a thread, oldest first, so that what is new never pushes a row away.

import { button, disclosure, h } from "../lib/dom.js";
import { clock } from "../lib/time.js";
import { brief, plain, valueView } from "../ui/value.js";

function detail({ value, isLive }) {
  if (value === null || value === undefined || value === "") return null;
  if (isLive) return h("p.detail.text", plain(value));
  return brief(value) ? h("p.detail", brief(value)) : disclosure("Details", () => valueView(value));
}

function row(moment, repairs) {
  const { key, at, tone, text, by, where, about, entry, isLive } = moment;
  return h(
    `li.moment.${tone}${isLive ? ".live" : ""}`,
    { "data-key": key },
    h(
      "div.what",
      h("p", text, by && [" by ", h("strong", plain(by))], where && h("span.tag", where)),
      about && h("p.detail", about),
      detail(moment),
      entry && repairs(entry),
    ),
    h("span.at", at ? clock(at) : isLive && "now"),
  );
}

/** `repairs(entry)` gives the buttons for an entry, and `showEarlier` is there if the start is not loaded. */
export function timelineView(moments, repairs, showEarlier) {
  const [start, ...rest] = moments.map((moment) => row(moment, repairs));
  const earlier =
    showEarlier &&
    h("li.moment.idle", { "data-key": "earlier" }, h("div.what", button("Show earlier", showEarlier, ".quiet")));
  return h("ol.timeline", { "aria-label": "Timeline" }, start, earlier, rest);
}
