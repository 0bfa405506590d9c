// An id does not say which refund this is, nor "Finished" whether it was paid. A graph says so in state fields named
// `title` and `outcome`.

import { threadApi } from "../lib/api.js";
import { isObject } from "../lib/json.js";
import { graphNamed } from "../lib/session.js";
import { isFinished, shortId } from "../lib/words.js";
import { plain } from "./value.js";

const lacking = { title: new Set(), outcome: new Set() }; // the graphs that are known to have no such field

function textIn({ graph, state }, name) {
  const blank = graphNamed(graph)?.input_schema.properties?.[name]?.default;
  return typeof state?.[name] === "string" && state[name] !== blank ? plain(state[name].slice(0, 300).trim()) : "";
}

const hasGeneratedId = ({ thread_id: id }) => shortId(id) !== id;

/** An id that someone chose is a better name than a title. */
export function summaryIn(thread) {
  return {
    name: (hasGeneratedId(thread) && textIn(thread, "title")) || shortId(thread.thread_id),
    outcome: isFinished(thread.status) ? textIn(thread, "outcome") : "",
  };
}

/** Listings hold no state, so this reads the thread, if that may add something. */
export async function summaryOf(listed) {
  const mayHave = (name) => !lacking[name].has(listed.graph);
  const isWorthReading =
    (isFinished(listed.status) && mayHave("outcome")) || (hasGeneratedId(listed) && mayHave("title"));
  if (!isWorthReading) return summaryIn(listed);
  const thread = await threadApi(listed.thread_id)
    .get()
    .catch((problem) => {
      if (problem.status === 0) throw problem;
      return listed;
    });
  for (const [name, graphs] of Object.entries(lacking)) {
    if (isObject(thread.state) && !thread.unloadable && !(name in thread.state)) graphs.add(listed.graph);
  }
  return summaryIn(thread);
}
