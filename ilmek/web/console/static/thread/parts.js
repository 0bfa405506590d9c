// The smaller parts of a thread's page: its buttons, its failure and its facts.

import { button, disclosure, h } from "../lib/dom.js";
import { href, threadHref } from "../lib/route.js";
import { graphNamed, session } from "../lib/session.js";
import { dayAndClock, fromNow } from "../lib/time.js";
import { isFailed, isFinished, keyName, shortId } from "../lib/words.js";
import { openStart } from "../pages/start.js";
import { facts } from "../ui/page.js";
import { plain } from "../ui/value.js";
import { branchOf } from "./moments.js";

const REPAIRABLE = ["step", "failure", "retrying", "abandoned"];

/** Every button is always there, so none takes another's place when the status changes. */
export function toolbar(thread, actions) {
  const { status } = thread;
  const { operator } = session.me;
  const action = (label, act, isPossible, whyNot, look) => {
    const element = button(label, isPossible ? act : null, look);
    element.setAttribute("aria-disabled", !isPossible);
    return Object.assign(element, { title: isPossible ? "" : whyNot });
  };
  return [
    operator &&
      action(
        "Recover…",
        actions.recover,
        isFailed(status),
        "Only for a thread that has failed",
        isFailed(status) ? ".primary" : "",
      ),
    operator &&
      action(
        "Continue…",
        () => openStart(thread),
        isFinished(status) && Boolean(graphNamed(thread.graph)),
        "Only for a thread that has ended",
      ),
    operator && button("Signal…", () => actions.signal(thread)),
    action("Stop…", actions.stop, !isFinished(status), "It has ended"),
    operator && action("Cancel…", actions.cancel, !isFinished(status), "It has ended"),
  ];
}

export function failureView({ error, failure }, actions) {
  const step = failure?.step && { task: failure.task, key: failure.step };
  const title = step
    ? `Step “${keyName(step.key)}” failed`
    : failure?.task
      ? `It failed in ${keyName(failure.task)}`
      : "It failed";
  return h(
    "section.card.failure.stack",
    h("h2", title),
    h("p.text", plain(error)),
    failure &&
      failure.traceback !== error &&
      disclosure("Traceback", () => h("pre", { tabindex: 0 }, plain(failure.traceback))),
    step &&
      h("p.hint", "Recover to try the step again. If it did its work in spite of the error, set its result first."),
    step &&
      h(
        "div.actions",
        button("Set its result…", () => actions.setStep(step)),
      ),
  );
}

const threadLink = ({ thread_id: id }) => h("div", h("a", { href: threadHref(id) }, shortId(id)));

export function aboutView(thread) {
  const { operator } = session.me;
  const link = (text, query) => (operator ? h("a", { href: href("threads", query) }, text) : text);
  const labels = Object.entries(thread.labels).map((pair) => h("div", link(pair.join("="), { label: pair.join("=") })));
  return facts([
    ["Id", h("span.whole", thread.thread_id)],
    [
      operator ? "Graph" : "Kind",
      [link(thread.graph, { graph: thread.graph }), operator && `, version ${thread.version}`],
    ],
    ["Started", dayAndClock(thread.created_at)],
    ["Started by", thread.started_by && link(thread.started_by, { started_by: thread.started_by })],
    ["Changed", fromNow(thread.updated_at)],
    ["Next due", thread.due_at && ["sleeping", "interrupted"].includes(thread.status) && dayAndClock(thread.due_at)],
    ["Parent", thread.mail.parent?.map(threadLink)],
    ["Waits for", thread.mail.awaited_children?.slice(0, 10).map(threadLink)],
    ["Crashes", thread.crashes],
    ["Labels", labels.length && labels],
  ]);
}

/** Only steps since the thread last moved on can be repaired, and not while it runs. */
export function repairButtons({ thread, history }, actions) {
  const branch = branchOf(history, thread.checkpoint_id);
  const since = (branch.find((snapshot) => !snapshot.pending.length) ?? { at: thread.created_at }).at;
  const isOpen = !isFinished(thread.status) && thread.status !== "running";
  return (entry) => {
    if (!isOpen || !REPAIRABLE.includes(entry.kind) || Date.parse(entry.at) < Date.parse(since)) return null;
    const step = { ...entry, value: entry.kind === "step" ? entry.value : undefined };
    return h(
      "div.repairs",
      button("Set result…", () => actions.setStep(step), ".quiet"),
      button("Forget…", () => actions.forgetStep(step), ".quiet"),
    );
  };
}
