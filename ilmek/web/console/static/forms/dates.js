// Fields for dates, times and lengths of time.

import { h } from "../lib/dom.js";
import { inputField, touch } from "./field.js";
import { readNumber } from "./numbers.js";

const UNITS = { days: 86400, hours: 3600, minutes: 60, seconds: 1 };

/** A `date` or a `time`. */
export function calendarField(type, place) {
  const control = h("input.short", { type, value: place.initial, max: type === "date" && "9999-12-31" });
  return inputField(control, place, (text) => ({ value: text.length === 5 ? `${text}:00` : text }));
}

/** It is typed in the reader's time zone, and sent with that zone's offset. */
export function momentField(place) {
  const local = (moment) => new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  const initial = Date.parse(place.initial) ? local(new Date(place.initial)).slice(0, 16) : null;
  const control = h("input.short", { type: "datetime-local", value: initial, max: "9999-12-31T23:59" });
  const zone = `In your time zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
  return inputField(control, { ...place, hint: [place.hint, zone].filter(Boolean).join(" ") }, (text) => {
    const moment = new Date(text);
    if (!local(moment).startsWith(text)) return { complaint: "The clocks skip that time. Choose another." };
    const ahead = -moment.getTimezoneOffset();
    const offset = new Date(Math.abs(ahead) * 60_000).toISOString().slice(11, 16);
    return { value: local(moment) + (ahead < 0 ? "-" : "+") + offset };
  });
}

function secondsIn(duration) {
  const parts = /^P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?)?$/.exec(duration);
  return parts && Object.values(UNITS).reduce((sum, size, index) => sum + size * Number(parts[index + 1] ?? 0), 0);
}

export function durationField(place) {
  const seconds = secondsIn(place.initial);
  const first = Object.values(UNITS).find((size) => seconds % size === 0) ?? 1;
  const control = h("input.short", { inputmode: "decimal", value: seconds === null ? null : seconds / first });
  const options = Object.entries(UNITS).map(([name, size]) =>
    h("option", { value: size, selected: size === first }, name),
  );
  const unit = h("select", { "aria-label": `Unit of ${place.label}`, onchange: () => touch(control) }, options);
  const parse = (typed) => {
    const { text, complaint } = readNumber(typed);
    const total = Number((Number(text) * unit.value).toFixed(6));
    return complaint ? { complaint } : { value: `${total < 0 ? "-" : ""}PT${Math.abs(total)}S` };
  };
  return inputField(control, place, parse, unit);
}
