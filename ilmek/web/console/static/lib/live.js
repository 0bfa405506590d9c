// Keeping what is shown up to date.

import { Problem } from "./api.js";

const troubles = new Map();

function report(source, text) {
  if (text) troubles.set(source, text);
  else troubles.delete(source);
  const [line, first] = [document.getElementById("trouble"), [...troubles.values()][0] ?? ""];
  if (line.textContent !== first) line.textContent = first;
}

/**
 * Calls `refresh` now, and then again and again until `signal` ends it: never twice at once, not in a hidden tab, and
 * less often if the server is slow. Gives a function that asks for a refresh soon.
 */
export function keepFresh(refresh, signal, seconds) {
  let timer;
  let isBusy = false;
  let isWanted = false;

  async function turn() {
    clearTimeout(timer);
    isWanted = isBusy;
    if (isBusy || signal.aborted) return;
    isBusy = true;
    const began = performance.now();
    let rest = 0;
    try {
      await refresh();
      rest = Math.min(performance.now() - began, 5000);
      report(refresh, "");
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      if (!signal.aborted) report(refresh, `${error.message} This page may be out of date. Trying again…`);
    } finally {
      isBusy = false;
      timer = setTimeout(turnIfSeen, isWanted ? Math.max(rest, 150) : Math.max(4 * rest, seconds * 1000));
    }
  }

  const turnIfSeen = () => document.hidden || turn();
  document.addEventListener("visibilitychange", turnIfSeen, { signal });
  signal.addEventListener("abort", () => report(refresh, ""));
  turn();
  return turn;
}

/** Server-sent events while the tab is seen. A browser allows only six connections to a host, for all its tabs. */
export function listen(urlAfter, onEvent, signal) {
  let source, timer;
  let cursor = 0;

  function connect() {
    clearTimeout(timer);
    source?.close();
    if (document.hidden || signal.aborted) return;
    source = new EventSource(urlAfter(cursor));
    source.onmessage = (message) => {
      cursor = message.lastEventId || cursor;
      onEvent(JSON.parse(message.data));
    };
    source.onerror = () => {
      source.close(); // the browser would give up for good after an error status, such as a proxy's in a restart
      timer = setTimeout(connect, 3000);
    };
  }

  document.addEventListener("visibilitychange", connect, { signal });
  signal.addEventListener("abort", connect);
  connect();
}
