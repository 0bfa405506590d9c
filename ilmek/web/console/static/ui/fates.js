// What became of a question or of an answer, as a colour and a sentence. No two causes share one.

import { session } from "../lib/session.js";
import { verdictOf } from "../forms/answer.js";

const GONE = "This question no longer exists.";

const answered = (who, answer) => `${who} ${verdictOf(answer) ?? "answered this"}.`;

export const takenOf = (answer) => ["good", answered("You", answer)];

/** For a question that closed while it was shown. */
export function fateOf({ state, answered_by: by, answer }) {
  if (state === "answered" && by === session.me.id) return takenOf(answer);
  if (state === "answered") return ["idle", by ? answered(by, answer) : "Someone else answered this."];
  if (state === "expired") return ["ask", "The deadline passed with no answer."];
  return ["idle", state === "withdrawn" ? "This question was withdrawn. It needs no answer." : GONE];
}

/** For an answer that was refused because its question is closed. Otherwise nothing. */
export function refusalOf({ reason, yours, answered_by: by }) {
  if (reason === "answered" && yours) return ["idle", "You had already answered this. Your first answer stands."];
  if (reason === "answered") return ["ask", `${by ?? "Someone else"} answered first, so your answer was not used.`];
  if (reason === "expired") return ["ask", "Too late: the deadline had passed, so your answer was not used."];
  if (reason === "withdrawn") return ["ask", "This question had been withdrawn, so your answer was not used."];
  return reason === "unknown" ? ["ask", `${GONE} Your answer was not used.`] : null;
}
