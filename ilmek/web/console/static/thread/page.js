// One thread: where it stands, its questions, what has happened to it, and what can be done.

import { threadApi } from "../lib/api.js";
import { disclosure, h, update } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { graphNamed, session } from "../lib/session.js";
import { badge, capitalized, describeStatus, shortId } from "../lib/words.js";
import { empty, heading } from "../ui/page.js";
import { questionCard } from "../ui/question.js";
import { summaryIn } from "../ui/summary.js";
import { jsonView, valueView } from "../ui/value.js";
import { threadActions } from "./actions.js";
import { graphDrawing } from "./drawing.js";
import { historyView } from "./history.js";
import { branchOf, momentsOf } from "./moments.js";
import { aboutView, failureView, repairButtons, toolbar } from "./parts.js";
import { watchThread } from "./source.js";
import { timelineView } from "./timeline.js";

const TABS = ["timeline", "state", "history"];
const MOST_CARDS = 25;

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
  const title = heading(shortId(id) || "Thread");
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
    const { name, outcome } = summaryIn(thread);
    const isOthersTurn = thread.status === "interrupted" && !thread.pending.some((pause) => pause.can_answer);
    update(title, name);
    update(
      standing,
      badge(thread.status),
      outcome
        ? h("strong", { title: outcome }, capitalized(outcome))
        : h("span.muted", isOthersTurn ? "It waits for someone else to answer." : describeStatus(thread.status)[2]),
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
  return h("div", h("div.thread-head", h("div", back, title, standing), tools), missing, body);
}
