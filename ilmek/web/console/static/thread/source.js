// All that the page knows of a thread, kept up to date by its events and by a slow poll.

import { keepFresh, listen } from "../lib/live.js";
import { session } from "../lib/session.js";
import { newActivity } from "./activity.js";

const PAGE = { journal: 200, history: 30 };

/** Calls `onChange` after each change. `known.thread` is null if there is no such thread. */
export function watchThread(api, wantsStates, onChange, signal) {
  const known = { thread: undefined, journal: [], history: [], hasEarlier: {}, activity: newActivity() };
  const wanted = { ...PAGE };
  let [historyOf, isListening, frame] = ["", false, 0];

  /** The newest items, newest first. */
  async function newest(part, query) {
    const items = [];
    let after;
    do {
      const page = await api.get(`/${part}`, { ...query, after, limit: Math.min(wanted[part] - items.length, 1000) });
      items.push(...page.items);
      after = page.next;
    } while (after && items.length < wanted[part]);
    known.hasEarlier[part] = Boolean(after);
    return items;
  }

  async function load() {
    const thread = await api.get();
    if (session.me?.operator) {
      known.journal = (await newest("journal", { newest_first: true })).reverse();
      const state = wantsStates(); // they may be large, and the timeline needs none
      const mark = `${thread.checkpoint_id} ${wanted.history} ${state}`;
      if (mark !== historyOf && !thread.unloadable) {
        known.history = await newest("history", { state }).catch((problem) => {
          if (problem.reason !== "incompatible") throw problem;
          known.hasEarlier.history = false;
          return []; // an old checkpoint that today's code cannot read must not hide the thread
        });
      }
      historyOf = mark;
    }
    return thread;
  }

  async function refresh() {
    known.thread = await load().catch((problem) => {
      if (![403, 404, 422].includes(problem.status)) throw problem;
      return null;
    });
    if (signal.aborted) return;
    if (known.thread && !isListening) listen((after) => api.url("/events", { after }), onEvent, signal);
    isListening ||= Boolean(known.thread);
    await onChange(known);
  }

  function onEvent(event) {
    known.activity.take(event);
    if (event.type !== "token") return refreshSoon();
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => signal.aborted || onChange(known, { isStreaming: true }));
  }

  function showEarlier() {
    for (const part of Object.keys(PAGE)) wanted[part] += PAGE[part];
    refreshSoon();
  }

  const refreshSoon = keepFresh(refresh, signal, 2);
  return { known, refreshSoon, showEarlier };
}
