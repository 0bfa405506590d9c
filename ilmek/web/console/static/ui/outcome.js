// "Finished" does not say whether a refund was paid or rejected. A graph says that in a state field named `outcome`.

import { threadApi } from "../lib/api.js";
import { isObject } from "../lib/json.js";
import { plain } from "./value.js";

const silentGraphs = new Set();

export function outcomeIn(state) {
  return typeof state?.outcome === "string" ? plain(state.outcome) : "";
}

/** Listings hold no state, so this reads the thread, unless its graph is known to have no such field. */
export async function outcomeOf({ thread_id: id, graph }) {
  if (silentGraphs.has(graph)) return "";
  const { state } = await threadApi(id).get().catch((problem) => {
    if (problem.status === 0) throw problem;
    return {};
  });
  if (isObject(state) && !("outcome" in state)) silentGraphs.add(graph);
  return outcomeIn(state);
}
