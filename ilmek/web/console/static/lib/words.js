// The engine's terms, in plain words.

import { h } from "./dom.js";

/** For each status: its name, its colour, and what it means. */
export const STATUSES = {
  interrupted: ["Needs an answer", "ask", "It goes on when its question is answered."],
  running: ["Running", "busy", "It is being worked on now."],
  queued: ["Queued", "busy", "It waits for a worker to take it."],
  sleeping: ["Waiting", "idle", "It waits for a timer, a signal or another thread."],
  error: ["Failed", "bad", "It stopped on an error, and stays here until an operator recovers it."],
  stalled: ["Stalled", "bad", "The process that ran it is gone. A worker will take it over."],
  aborted: ["Cut off", "bad", "Its caller left in the middle. Recovering it goes on from there."],
  done: ["Finished", "good", "It ran to its end."],
  cancelled: ["Cancelled", "idle", "It was stopped before its end."],
};

export const describeStatus = (status) => (Object.hasOwn(STATUSES, status) ? STATUSES[status] : [status, "idle", ""]);

export const isFinished = (status) => status === "done" || status === "cancelled";

export const isFailed = (status) => describeStatus(status)[1] === "bad";

export function badge(status) {
  const [name, tone, meaning] = describeStatus(status);
  return h(`span.badge.${tone}`, { title: meaning }, name);
}

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** "order_id" reads "Order id". What does not look like a name in code is left as it is. */
export const spoken = (name) =>
  /^[a-z][a-z0-9]*(_[a-z0-9]+)*$/.test(name) ? capitalized(name.replaceAll("_", " ")) : name;

/** "charge#0" is "charge", and "charge#1" is "charge (2)". */
export const keyName = (key) =>
  key.replace(/#(\d+)$/, (_, number) => (number === "0" ? "" : ` (${Number(number) + 1})`));

export const sentence = (text) => capitalized(text) + (/[.?!…]$/.test(text) ? "" : ".");

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const anyOf = (names) => new Intl.ListFormat("en", { type: "disjunction" }).format(names);

/** A generated id is cut to its start, which is enough to tell it from its neighbours. */
export const shortId = (id) =>
  /^[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}$/.test(id) ? `${id.slice(0, 8)}…${id.slice(-4)}` : id;
