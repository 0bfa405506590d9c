// The journal's entries in plain words, as moments of the timeline.

import { counted, keyName } from "../lib/words.js";
import { verdictIn } from "../forms/answer.js";
import { readQuestion } from "../ui/question.js";

const CALLS = new Map([
  ["run", "Given input"],
  ["recover", "Recovered"],
  ["update_state", "State edited"],
  ["stop", "Asked to stop"],
  ["cancel", "Cancelled"],
]);

export const quoted = (key) => `“${keyName(key).replace(/^signal:/, "")}”`;

/** A verdict goes into the text, and what else the answer holds below it. */
function tellAnswer(answer) {
  if (typeof answer === "boolean") return [answer ? "Answered Yes" : "Answered No", null];
  const name = verdictIn(answer);
  if (!name) return ["Answered", answer];
  const rest = Object.entries(answer).filter(([key, value]) => key !== name && value !== null && value !== "");
  return [answer[name] ? "Approved" : "Rejected", rest.length ? Object.fromEntries(rest) : null];
}

/** An entry's tone and text, its value if that is worth showing, and what it is about. */
function tell(entry) {
  const { kind, key, value, payload, by, is_undo: isUndo, retries } = entry;
  const step = `${isUndo ? "Undo" : "Step"} ${quoted(key)}`;
  const question = payload === null ? quoted(key) : `“${readQuestion(entry)[0]}”`;
  const tries = retries ? ` after ${counted(retries, "failed attempt")}` : "";
  switch (kind) {
    case "step":
      return [isUndo ? "ask" : "good", by ? `${step} set by hand` : `${step} done${tries}`, value];
    case "call":
      return ["good", `Subgraph ${quoted(key)} finished`, value];
    case "failure":
      return ["bad", `${step} failed${retries ? ` ${retries + 1} times` : ""}`, errorText(value)];
    case "retrying":
      return ["bad", `${step} failed on attempt ${retries}, with another to follow`, errorText(value)];
    case "abandoned":
      return ["idle", `${step} given up`, value];
    case "forgotten":
      return ["idle", `${step} forgotten`];
    case "undoing":
      return ["bad", "Undoing what was done, because of a failure", errorText(value)];
    case "answer":
      return ["busy", ...tellAnswer(value), question];
    case "timeout":
      return ["ask", `${question} passed its deadline`];
    case "withdrawn":
      return ["idle", `No longer waiting for ${question}`];
    case "slept":
      return ["idle", `Timer ${quoted(key)} ended`];
    case "signal":
      return ["busy", `Received the signal ${quoted(key)}${by ? ", sent" : ""}`, value];
    case "drained":
      return [
        "busy",
        `${counted(value?.length ?? 0, "signal")} taken from ${quoted(key)}`,
        value?.length ? value : null,
      ];
    case "joined":
      return ["busy", `Child thread ${quoted(key)} ended`, value];
    case "stopped":
      return ["idle", `${quoted(key)} stopped`];
    default:
      return entry.task ? ["idle", `${quoted(key)}: ${kind}`, value] : ["busy", CALLS.get(kind) ?? kind];
  }
}

function errorText(value) {
  const name = value?.class;
  return typeof value?.message === "string" ? [name, value.message].filter(Boolean).join(": ") : value;
}

export function entryMoments(journal) {
  const seen = new Map();
  return journal.map((entry) => {
    const [tone, text, value, about] = tell(entry);
    const name = JSON.stringify([entry.task, entry.key, entry.at]);
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return {
      key: name + seen.get(name),
      at: entry.at,
      tone,
      text,
      value,
      about,
      by: entry.by,
      where: keyName(entry.task.split("/").at(-1)),
      entry,
    };
  });
}
