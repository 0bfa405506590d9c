// For a visitor whom the server does not know.

import { post } from "../lib/api.js";
import { button, h } from "../lib/dom.js";
import { inputField } from "../forms/field.js";
import { form } from "../forms/form.js";
import { heading } from "../ui/page.js";

function tokenForm(done) {
  const box = h("input", { type: "password", autocomplete: "current-password", autofocus: true });
  const hint = "The server printed it when it started. You can paste the whole link.";
  const field = inputField(box, { label: "Token", hint }, (text) => ({ value: text.trim().replace(/^.*#token=/, "") }));
  const send = (token) =>
    post("session", { token }).then(done, (problem) => {
      if (problem.status !== 401) throw problem;
      field.complain("That is not this server's token. A server that restarts may print a new one.");
      box.focus();
    });
  return form({ field, choices: [{ label: "Sign in", look: ".primary" }], send }).element;
}

export function signInPage({ takesToken, complaint, done }) {
  const elsewhere = [
    h("p", "Sign in to the application that this console belongs to, and then come back."),
    button("Try again", done),
  ];
  return h(
    "div.card.sign-in.stack",
    heading("Sign in"),
    complaint && h("p.note", complaint),
    takesToken ? tokenForm(done) : elsewhere,
  );
}
