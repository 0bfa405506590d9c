// A thread's checkpoints, each with its state and a way to go on from it.

import { button, disclosure, h } from "../lib/dom.js";
import { stringify } from "../lib/json.js";
import { clock } from "../lib/time.js";
import { spoken } from "../lib/words.js";
import { readQuestion } from "../ui/question.js";
import { valueView } from "../ui/value.js";
import { branchOf } from "./moments.js";

export function describeCheckpoint({ next, pending }) {
  if (pending.length)
    return pending.length > 1 ? `Asking ${pending.length} questions` : `Asking “${readQuestion(pending[0])[0]}”`;
  return next.length ? `Before ${[...new Set(next)].join(", ")}` : "At the end";
}

const changes = new WeakMap();

function changedFields(snapshot, parent) {
  if (!changes.has(snapshot)) {
    const differs = (name) => stringify(snapshot.state[name]) !== stringify(parent.state[name]);
    changes.set(snapshot, Object.keys(snapshot.state).filter(differs).map(spoken).join(", "));
  }
  return changes.get(snapshot);
}

export function historyView(history, { checkpoint_id: head, error }, fork, showEarlier) {
  const branch = new Set(branchOf(history, head));
  const rows = history.map((snapshot) => {
    const { checkpoint_id: id, at, state } = snapshot;
    const parent = history.find((each) => each.checkpoint_id === snapshot.parent_id);
    const changed = state && parent && changedFields(snapshot, parent);
    const mark = id === head ? "current" : !branch.has(snapshot) && "left behind by a fork";
    const canFork = id !== head || Boolean(error && snapshot.pending.length); // an answer may be what made it fail
    return h(
      `li.moment.${id === head ? "busy" : "idle"}`,
      { "data-key": id },
      h(
        "div.what",
        h("p", describeCheckpoint(snapshot), mark && h("span.tag", mark)),
        changed && h("p.detail", `Changed: ${changed}`),
        disclosure("State at that time", () => (state ? valueView(state) : "Loading…")),
        canFork &&
          h(
            "div.repairs",
            button("Fork from here…", () => fork(snapshot), ".quiet"),
          ),
      ),
      h("span.at", clock(at)),
    );
  });
  return [
    h("p.hint", "The thread is saved at each of these checkpoints, newest first. Forking goes on from one of them."),
    h("ol.timeline", { "aria-label": "Checkpoints" }, rows),
    showEarlier && button("Show earlier", showEarlier),
  ];
}
