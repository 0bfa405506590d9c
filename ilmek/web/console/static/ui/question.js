// A question's card: what is asked, of whom and by when, its form, and in the end what became of it.

import { get, post } from "../lib/api.js";
import { button, h, newId, update } from "../lib/dom.js";
import { isObject } from "../lib/json.js";
import { threadHref } from "../lib/route.js";
import { session } from "../lib/session.js";
import { dayAndClock, fromNow, secondsUntil } from "../lib/time.js";
import { anyOf, describeStatus, isFinished, keyName, sentence, shortId, spoken } from "../lib/words.js";
import { answerForm } from "../forms/answer.js";
import { objectionsIn, placeComplaints } from "../forms/complaints.js";
import { fateOf, refusalOf, takenOf } from "./fates.js";
import { facts } from "./page.js";
import { summaryOf } from "./summary.js";
import { plain, valueView } from "./value.js";

const TITLE_FIELDS = ["question", "title", "prompt", "message"];
const LOOK_UP_GAP = 8000; // for an open question that newer ones have pushed off the page

/** A payload as a line to head its card, and the rest. */
export function readQuestion({ payload, key, node }) {
  const isTitle = (text) => typeof text === "string" && text.trim() && text.length <= 200;
  if (isTitle(payload)) return [plain(payload), null];
  if (isObject(payload)) {
    const without = (...names) => Object.entries(payload).filter(([name]) => !names.includes(name));
    const rest = (entries) => (entries.length ? Object.fromEntries(entries) : null);
    if (isTitle(payload.tool) && "args" in payload && !without("tool", "args", "call_id").length) {
      return [`Let the agent use “${plain(payload.tool)}”?`, payload.args];
    }
    const name = TITLE_FIELDS.find((name) => isTitle(payload[name]));
    if (name) return [plain(payload[name]), rest(without(name))];
  }
  return [key.startsWith("interrupt#") ? spoken(node) : `${spoken(node)}: ${keyName(key)}`, payload];
}

function whoMayAnswer({ assignees, exclude }) {
  const named = (names) => names.map((name) => (name === session.me.id ? `${name} (you)` : name));
  const who = assignees
    ? anyOf(named(assignees.filter((name) => !exclude.includes(name)))) || "Nobody"
    : "Any operator";
  return [who, exclude.length > 0 && h("div.muted", ` but not ${anyOf(named(exclude))}`)];
}

function deadlineOf({ deadline }) {
  if (!deadline) return "None";
  const left = secondsUntil(deadline);
  const when = h(left < 3600 ? "div.urgent" : "div", left < 0 ? "passed" : fromNow(deadline));
  return [when, h("div.muted", " ", dayAndClock(deadline))];
}

export function questionCard(pause, { isOnThread = false, onAnswered } = {}) {
  const path = `pending/${encodeURIComponent(pause.token)}`;
  const [title, details] = readQuestion(pause);
  const [id, about, afterwards] = [newId(), h("div"), h("span")];
  let stage = "open"; // then "sending", "closed", and "settled" once there is nothing more to learn
  let nextLookUp = 0;

  async function send(answer, key) {
    stage = "sending";
    try {
      await post(path, { answer }, { key });
      close(takenOf(answer));
      onAnswered?.();
    } catch (problem) {
      if (!refusalOf(problem)) throw problem;
      close(refusalOf(problem));
    } finally {
      if (stage === "sending") stage = "open";
    }
  }

  function close([tone, text]) {
    stage = "closed";
    element.classList.add("closed");
    form.conclude(h(`p.fate.${tone}`, h("strong", text), " ", afterwards));
  }

  /** For a question that is no longer listed: why, and how its thread has gone on. */
  async function lookUp() {
    const before = stage;
    if (stage === "sending" || stage === "settled" || (stage === "open" && performance.now() < nextLookUp)) return;
    const now = await get(path).catch((problem) => {
      if (problem.status !== 404) throw problem;
      return { state: "unknown" };
    });
    if (stage !== before) return;
    nextLookUp = performance.now() + LOOK_UP_GAP;
    if (now.state === "open") return stage === "closed" && now.rejected && offerAgain(now.rejected);
    if (stage === "open") close(fateOf(now));
    if (!now.thread_status || isFinished(now.thread_status)) stage = "settled";
    if (isOnThread || !now.thread_status) return;
    const status = now.thread_status;
    const { outcome } = session.me.operator && isFinished(status) ? await summaryOf({ ...pause, status }) : {};
    const standing = sentence(`Status now: ${outcome || describeStatus(status)[0].toLowerCase()}`);
    afterwards.textContent = status === "interrupted" ? "It now waits for another answer." : standing;
  }

  /** The graph's own checks run after an answer is stored, and may reopen the question under the same token. */
  function offerAgain(rejected) {
    const reopen = () => {
      stage = "open";
      element.classList.remove("closed");
      form.reopen(objectionsIn(rejected));
    };
    stage = "settled";
    const again = pause.can_answer && button("Correct it", reopen, ".quiet");
    form.conclude(h("p.fate.bad", h("span", h("strong", "The answer was not accepted after all."), " ", again)));
  }

  function refresh() {
    if (stage === "closed") return lookUp();
    const asked = fromNow(pause.created_at);
    update(
      about,
      facts([
        ["Who may answer", whoMayAnswer(pause)],
        ["Deadline", deadlineOf(pause)],
        ["Asked", asked],
      ]),
    );
  }

  const form = answerForm(pause.answer_schema, send, {
    isApproval: isObject(pause.payload) && "tool" in pause.payload,
  });
  const source = [pause.graph, pause.graph && " · ", shortId(pause.thread_id)];
  const element = h(
    "article.card.question",
    { "aria-labelledby": id },
    !isOnThread && h("p.source", session.me.operator ? h("a", { href: threadHref(pause.thread_id) }, source) : source),
    h("h2", { id, dir: "auto" }, title),
    pause.rejected &&
      h("p.note", "This is asked again. ", placeComplaints(null, objectionsIn(pause.rejected)).join(" ")),
    details !== null && h("div.payload", valueView(details)),
    about,
    form.element,
  );
  refresh();
  if (!pause.can_answer)
    form.forbid(
      pause.exclude.includes(session.me.id) ? "Someone else must answer this one." : "This one is not yours to answer.",
    );
  return { element, refresh, lookUp };
}
