// A thread's journal, checkpoints and events as one story. A moment is `{key, at, tone, text, by, where, about, value}`.

import { counted, describeStatus, isFailed, isFinished, keyName } from "../lib/words.js";
import { verdictIn } from "../forms/answer.js";
import { readQuestion } from "../ui/question.js";

const CALLS = new Map([
  ["run", "Given input"],
  ["recover", "Recovered"],
  ["update_state", "State edited"],
  ["stop", "Asked to stop"],
  ["cancel", "Cancelled"],
]);

const quoted = (key) => `“${keyName(key)}”`;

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
      return ["busy", `Signal ${quoted(key)} received`, value];
    case "drained":
      return [
        "busy",
        `${counted(value?.length ?? 0, "signal")} taken from ${quoted(key)}`,
        value?.length ? value : null,
      ];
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

function entryMoments(journal) {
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

/** The checkpoints from the head back to the first that is loaded. Other branches are left out. */
export function branchOf(history, head) {
  const byId = new Map(history.map((snapshot) => [snapshot.checkpoint_id, snapshot]));
  const branch = [];
  for (let snapshot = byId.get(head); snapshot; snapshot = byId.get(snapshot.parent_id)) branch.push(snapshot);
  return branch;
}

/** The nodes that a checkpoint's parent had left to run, and that it has not. */
function leftBehind(snapshot, parent) {
  return [...new Set(parent.next)].filter((node) => !snapshot.next.includes(node));
}

function checkpointMoments(history) {
  const byId = new Map(history.map((snapshot) => [snapshot.checkpoint_id, snapshot]));
  return history.flatMap((snapshot, index) => {
    const { checkpoint_id: key, at, pending, next } = snapshot;
    const parent = byId.get(snapshot.parent_id);
    if (!parent) return [];
    const known = new Set(parent.pending.map((pause) => pause.token));
    const asked = pending.filter((pause) => !known.has(pause.token));
    const titles = [...new Set(asked.map((pause) => `“${readQuestion(pause)[0]}”`))];
    const hasMoved =
      next.length > 0 && leftBehind(snapshot, parent).length > 0 && next.some((node) => !parent.next.includes(node));
    return [
      parent !== history[index + 1] && {
        key: `${key} fork`,
        at,
        tone: "busy",
        text: "Went back to an earlier checkpoint",
      },
      hasMoved && { key: `${key} moved`, at, tone: "idle", text: `Moved on to ${[...new Set(next)].join(", ")}` },
      titles.length > 0 && {
        key,
        at,
        tone: "ask",
        text: titles.length > 1 ? `Asked ${titles.length} questions` : `Asked ${titles[0]}`,
      },
    ].filter(Boolean);
  });
}

/** Events have no time, so a retry stands after the checkpoint that it followed. */
function retryMoments(retries, history, thread) {
  return retries.map(({ node, attempt, error, after }, index) => ({
    key: `retry ${index}`,
    order: history.find((snapshot) => snapshot.checkpoint_id === after)?.at ?? thread.created_at,
    tone: "bad",
    text: `Attempt ${attempt} at ${node} failed, so it was tried again`,
    value: error,
  }));
}

function presentMoments(thread, activity) {
  const { status, updated_at: at } = thread;
  const [name, tone] = describeStatus(status);
  if (isFinished(status) || isFailed(status)) return [{ key: "now", at, tone, text: name, value: thread.error }];
  if (status !== "running" || !activity.tasks.size)
    return [{ key: "now", tone, isLive: true, text: name, where: [...new Set(thread.next)].join(", ") }];
  return [...activity.tasks].slice(0, 20).map(([key, { task, steps, text }]) => ({
    key: `now ${key}`,
    tone,
    isLive: true,
    text: steps.size ? `Running ${[...steps].map(quoted).join(", ")}` : "Running",
    where: keyName(task),
    value: text,
  }));
}

// `Date` drops microseconds, and two moments often share a millisecond.
const microseconds = (at) => Date.parse(at.replace(/\.\d+/, "")) * 1000 + Number(at.match(/\.\d+/)?.[0] ?? 0) * 1e6;

export function momentsOf({ thread, journal, history, hasEarlier, activity }) {
  const first = journal[0];
  const isStart =
    first &&
    !first.task &&
    first.kind === "run" &&
    Math.abs(microseconds(first.at) - microseconds(thread.created_at)) < 1e6;
  const all = [
    ...entryMoments(journal.slice(isStart ? 1 : 0)),
    ...checkpointMoments(history).reverse(),
    ...retryMoments(activity.retries, history, thread),
  ];
  for (const moment of all) moment.rank = microseconds(moment.at ?? moment.order);
  // The story begins where both the journal and the history are loaded, so that it has no gaps.
  const begin = Math.max(
    hasEarlier.journal ? microseconds(first.at) : 0,
    hasEarlier.history ? microseconds(history.at(-1).at) : 0,
  );
  const past = all.filter(({ rank }) => rank >= begin).sort((a, b) => a.rank - b.rank);
  let task; // it is named only where it changes
  for (const moment of past.filter(({ where }) => where))
    [task, moment.where] = [moment.where, moment.where !== task && moment.where];
  return [
    { key: "start", at: thread.created_at, tone: "busy", text: "Started", by: thread.started_by },
    ...past,
    ...presentMoments(thread, activity),
  ];
}
