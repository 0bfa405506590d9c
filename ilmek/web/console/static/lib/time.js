// Moments, in the reader's own time zone.

import { h } from "./dom.js";

const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const RELATIVE = new Intl.RelativeTimeFormat("en");
const format = (options) => new Intl.DateTimeFormat(undefined, options);
const FULL = format({ dateStyle: "medium", timeStyle: "long" });
const CLOCK = format({ timeStyle: "medium" });
const DAY_AND_CLOCK = format({ month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export const secondsUntil = (moment) => (new Date(moment) - Date.now()) / 1000;

export const fullTime = (moment) => FULL.format(new Date(moment));

function relative(moment) {
  const seconds = secondsUntil(moment);
  // Two of a unit at least, so that a deadline in 36 hours is not said to be in 2 days.
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= 2 * size) ?? UNITS.at(-1);
  if (Math.abs(seconds) < 60) return seconds > 5 ? "in under a minute" : "just now";
  return RELATIVE.format(Math.trunc(seconds / size), unit);
}

const stamp = (moment, text) => h("time", { datetime: moment, title: fullTime(moment) }, text);

/** "5 minutes ago" or "in 3 days". */
export const fromNow = (moment) => stamp(moment, relative(moment));

export const dayAndClock = (moment) => stamp(moment, DAY_AND_CLOCK.format(new Date(moment)));

/** The time of day, with the date unless that is today. */
export function clock(moment) {
  const isToday = new Date(moment).toDateString() === new Date().toDateString();
  return isToday ? stamp(moment, CLOCK.format(new Date(moment))) : dayAndClock(moment);
}
