// "Finished" does not say whether a refund was paid or rejected. A graph says that in a state field named `outcome`.

import { threadApi } from "../lib/api.js";
import { isObject } from "../lib/json.js";
import { graphNamed } from "../lib/session.js";
import { isFinished } from "../lib/words.js";
import { plain } from "./value.js";

const silentGraphs = new Set();

export function outcomeIn({ graph, status, state }) {
  const isSet =
    typeof state?.outcome === "string" &&
    state.outcome !== graphNamed(graph)?.input_schema.properties?.outcome?.default;
  return isSet && isFinished(status) ? plain(state.outcome) : "";
}

/** Listings hold no state, so this reads the thread, unless its graph is known to have no such field. */
export async function outcomeOf({ thread_id: id, graph, status }) {
  if (!isFinished(status) || silentGraphs.has(graph)) return "";
  const thread = await threadApi(id)
    .get()
    .catch((problem) => {
      if (problem.status === 0) throw problem;
      return {};
    });
  if (isObject(thread.state) && !("outcome" in thread.state)) silentGraphs.add(graph);
  return outcomeIn(thread);
}
