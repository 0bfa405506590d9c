// A thread's journal, checkpoints and events as one story. A moment is `{key, at, tone, text, by, where, about, value}`.

import { counted, describeStatus, isFailed, isFinished, keyName } from "../lib/words.js";
import { readQuestion } from "../ui/question.js";
import { entryMoments, quoted } from "./entries.js";

const REPAIRS = ["step", "forgotten", "update_state", "recover"];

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

/** Events have no time. A retry stands after the checkpoint that it followed, and a failure before its repair. */
function setbackMoments({ thread, journal, history, activity }) {
  let calls = journal.filter(({ by, kind }) => by && REPAIRS.includes(kind));
  return activity.setbacks.flatMap(({ type, node, attempt, error, after }, index) => {
    const since = microseconds(history.find((snapshot) => snapshot.checkpoint_id === after)?.at ?? thread.created_at);
    const moment = { key: `setback ${index}`, tone: "bad", value: error };
    if (type === "node_retry")
      return { ...moment, rank: since, text: `Attempt ${attempt} at ${node} failed, so it was tried again` };
    calls = calls.filter(({ at }) => microseconds(at) > since);
    const [repair] = calls.splice(0, calls.findIndex(({ kind }) => kind === "recover") + 1);
    return repair ? { ...moment, rank: microseconds(repair.at) - 1, text: `Failed in ${node}` } : [];
  });
}

/** Signals and inputs that the thread has not taken. */
function mailMoments({ mail }) {
  const waiting = (part, tone, textOf) =>
    (mail[part] ?? []).map(({ at, by, value, ...item }, index) => ({
      key: `${part} ${index}`,
      at,
      tone,
      text: textOf(item),
      by,
      value,
      about: item.reason ? `Set aside: ${item.reason}` : "Not taken yet",
    }));
  const signal = ({ name }) => `Signal “${name}” sent`;
  return [
    ...waiting("signals", "idle", signal),
    ...waiting("signals_set_aside", "bad", signal),
    ...waiting("waiting_inputs", "idle", () => "Given input"),
    ...waiting("inputs_set_aside", "bad", () => "Given input"),
  ];
}

function awaited({ awaited_signals: signals = [], awaited_children: children = [] }) {
  const names = [
    ...new Set(signals.map(({ name }) => `the signal “${name}”`)),
    ...(children.length ? [counted(children.length, "child thread")] : []),
  ];
  return names.length ? `Waiting for ${names.join(" and ")}` : null;
}

function presentMoments(thread, activity) {
  const { status, updated_at: at } = thread;
  const [name, tone] = describeStatus(status);
  if (isFinished(status) || isFailed(status)) return [{ key: "now", at, tone, text: name, value: thread.error }];
  if (status !== "running" || !activity.tasks.size)
    return [
      {
        key: "now",
        tone,
        isLive: true,
        text: (status === "sleeping" && awaited(thread.mail)) || name,
        where: [...new Set(thread.next)].join(", "),
      },
    ];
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
    ...setbackMoments({ thread, journal, history, activity }),
    ...mailMoments(thread),
  ];
  for (const moment of all) moment.rank ??= microseconds(moment.at);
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
