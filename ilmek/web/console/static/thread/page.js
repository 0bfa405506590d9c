// One thread: where it stands, its questions, what has happened to it, and what can be done.

import { threadApi } from "../lib/api.js";
import { button, disclosure, h, update } from "../lib/dom.js";
import { href, threadHref } from "../lib/route.js";
import { graphNamed, session } from "../lib/session.js";
import { dayAndClock, fromNow } from "../lib/time.js";
import { badge, capitalized, describeStatus, isFailed, isFinished, keyName, shortId } from "../lib/words.js";
import { openStart } from "../pages/start.js";
import { outcomeIn } from "../ui/outcome.js";
import { empty, facts, heading } from "../ui/page.js";
import { questionCard } from "../ui/question.js";
import { jsonView, plain, valueView } from "../ui/value.js";
import { threadActions } from "./actions.js";
import { graphDrawing } from "./drawing.js";
import { historyView } from "./history.js";
import { branchOf, momentsOf } from "./moments.js";
import { watchThread } from "./source.js";
import { timelineView } from "./timeline.js";

const TABS = ["timeline", "state", "history"];
const REPAIRABLE = ["step", "failure", "retrying", "abandoned"];
const MOST_CARDS = 25;

/** Every button is always there, so none takes another's place when the status changes. */
function toolbar(thread, actions) {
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

function failureView({ error, failure }, actions) {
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

function aboutView(thread) {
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
function repairButtons({ thread, history }, actions) {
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

export function threadPage({ id = "", tab: firstTab }, signal) {
  const { operator } = session.me;
  const api = threadApi(id);
  const [standing, tools, problem, panel, side, tabs] = [
    "p.standing",
    "div.actions.tools",
    "div",
    "div.panel",
    "aside.stack",
    "nav.tabs",
  ].map((name) => h(name));
  const [questions, moreQuestions, cards] = [h("div.cards"), h("div"), new Map()];
  const body = h(
    "div.columns",
    { hidden: true },
    h("div.stack.main", questions, moreQuestions, problem, h("section.card", operator && tabs, panel)),
    side,
  );
  const missing = h("div", h("p.loading", "Loading…"));
  let tab = operator ? (TABS.includes(firstTab) ? firstTab : "timeline") : "state";

  function choose(name) {
    tab = name;
    history.replaceState(null, "", href("thread", { id, tab }));
    draw(source.known);
    source.refreshSoon();
  }

  function panelView(known) {
    const { thread, hasEarlier } = known;
    if (tab === "state")
      return [valueView(thread.state), operator && disclosure("As JSON", () => jsonView(thread.state))];
    if (tab === "history") {
      const fork = (snapshot) => actions.fork(snapshot, graphNamed(thread.graph));
      return historyView(known.history, thread, fork, hasEarlier.history && source.showEarlier);
    }
    return timelineView(
      momentsOf(known),
      repairButtons(known, actions),
      (hasEarlier.journal || hasEarlier.history) && source.showEarlier,
    );
  }

  function draw(known) {
    const { thread } = known;
    const graph = graphNamed(thread.graph);
    const passed = new Set(
      branchOf(known.history, thread.checkpoint_id)
        .slice(1)
        .flatMap((snapshot) => snapshot.next),
    );
    const outcome = outcomeIn(thread);
    update(
      standing,
      badge(thread.status),
      outcome
        ? h("strong", { title: outcome }, capitalized(outcome))
        : h("span.muted", describeStatus(thread.status)[2]),
    );
    update(tools, toolbar(thread, actions));
    update(
      problem,
      thread.unloadable &&
        h("p.note", `This server cannot load the thread, so it shows what is stored: ${thread.unloadable}`),
      thread.error && failureView(thread, actions),
    );
    update(
      tabs,
      TABS.map((name) =>
        h("button", { type: "button", onclick: () => choose(name), "aria-pressed": name === tab }, capitalized(name)),
      ),
    );
    update(panel, h("div.stack", { "data-key": tab }, panelView(known)));
    update(
      side,
      operator && graph && h("section.card", h("h2", "Where it stands"), graphDrawing(graph, thread, passed)),
      h("section.card.about", h("h2", "About"), aboutView(thread)),
    );
  }

  /** A card stays once it is closed, and a new one goes below the others. */
  async function drawQuestions(pending) {
    const shown = pending.slice(0, MOST_CARDS);
    for (const pause of shown.filter(({ token }) => !cards.has(token))) {
      cards.set(pause.token, questionCard(pause, { isOnThread: true, onAnswered: source.refreshSoon }));
      questions.append(cards.get(pause.token).element);
    }
    update(
      moreQuestions,
      pending.length > MOST_CARDS && h("a", { href: href("inbox", { thread: id }) }, `All ${pending.length} questions`),
    );
    const open = new Set(pending.map(({ token }) => token));
    for (const [token, card] of cards) await (open.has(token) ? card.refresh() : card.lookUp());
  }

  function onChange(known, { isStreaming = false } = {}) {
    body.hidden = standing.hidden = tools.hidden = !known.thread;
    update(
      missing,
      !known.thread &&
        empty(
          "There is no such thread",
          operator ? "It may have been deleted." : "It may be someone else's, or have been deleted.",
        ),
    );
    if (!known.thread) return;
    draw(known);
    return isStreaming || drawQuestions(known.thread.pending);
  }

  const source = watchThread(api, () => tab === "history", onChange, signal);
  const actions = threadActions(id, api, source.refreshSoon);
  standing.setAttribute("role", "status");
  const back = h("a.back", { href: href("threads") }, operator ? "Threads" : "My requests");
  return h(
    "div",
    h("div.thread-head", h("div", back, heading(shortId(id) || "Thread"), standing), tools),
    missing,
    body,
  );
}
