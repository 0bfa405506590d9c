// A form: it checks its field, sends it once however often it is pressed, and says what went wrong.

import { newKey, Problem } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { stringify } from "../lib/json.js";
import { sentence } from "../lib/words.js";
import { placeComplaints } from "./complaints.js";

const SETTLING = 600; // a click this soon after a form appears was aimed at something else
const UNCERTAIN = "It is not known whether this went through.";

/**
 * Each of `choices` is a button, `{label, look, shape}`; `shape(value)` makes what it sends from the field's value.
 * `send(value, key)` gets the same key for the same value, so that a second try after a lost reply repeats nothing.
 */
export function form({ field, choices, send, beside, canRepeat = true }) {
  const alert = h("p.complaint", { role: "alert" });
  const buttons = choices.map(({ label, look = "" }) => h(`button${look}`, label));
  const actions = h("div.actions", buttons, beside);
  const body = h("fieldset.body", field?.element);
  const ending = h("div.ending", { role: "status", tabindex: -1 }, actions);
  const element = h("form.form", { novalidate: true, onsubmit: submit, onkeydown }, field && body, ending, alert);
  const keys = new Map();
  let isHeld = false;

  // The buttons are not `disabled`, which would drop the keyboard's focus.
  function hold(held) {
    isHeld = held;
    for (const each of buttons) each.setAttribute("aria-disabled", held);
  }

  /** Enter in a box presses a form's first button. It must not choose between Approve and Reject. */
  function onkeydown(event) {
    if (event.key === "Enter" && choices.length > 1 && event.target.matches("input")) event.preventDefault();
  }

  function focusComplaint() {
    const wrong = body.querySelector("[aria-invalid]:not([hidden] *)");
    for (let part = wrong?.closest("details"); part; part = part.parentElement.closest("details")) part.open = true;
    wrong?.focus();
    return wrong;
  }

  function object(errors) {
    alert.textContent = placeComplaints(field, errors).join(" ");
    return focusComplaint();
  }

  async function submit(event) {
    event.preventDefault();
    if (isHeld) return;
    for (const wrong of element.querySelectorAll("[aria-invalid]")) wrong.removeAttribute("aria-invalid");
    for (const line of element.querySelectorAll(".complaint")) line.replaceChildren();
    const { shape = (value) => value } = choices[buttons.indexOf(event.submitter)] ?? choices[0];
    const value = shape(field?.read());
    if (focusComplaint()) return;
    const text = stringify(value);
    if (!keys.has(text)) keys.set(text, newKey());
    hold(true);
    try {
      await send(value, keys.get(text));
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
      const advice = problem.isUncertain
        ? [UNCERTAIN, canRepeat ? "Sending the same again is safe." : "Look before you try again."]
        : [];
      if (problem.errors?.length) object(problem.errors);
      else alert.textContent = [sentence(problem.message), ...advice].join(" ");
    } finally {
      hold(false);
    }
  }

  /** Puts a message in the buttons' place. It takes exactly their room, so nothing below it moves. */
  function conclude(message) {
    const hadFocus = element.contains(document.activeElement);
    element.style.height = `${element.offsetHeight}px`;
    ending.style.minHeight = `${ending.offsetHeight}px`;
    element.classList.add("concluded");
    body.disabled = true;
    alert.replaceChildren();
    ending.replaceChildren(message);
    if (hadFocus) ending.focus({ preventScroll: true });
  }

  /** Brings back a concluded form with what was typed in it, to be corrected. */
  function reopen(errors) {
    element.style.height = ending.style.minHeight = "";
    element.classList.remove("concluded");
    body.disabled = false;
    keys.clear();
    ending.replaceChildren(actions);
    if (!object(errors)) ending.focus();
  }

  function forbid(why) {
    body.remove();
    ending.replaceChildren(h("p.fate.idle", why));
  }

  hold(true);
  setTimeout(hold, SETTLING, false);
  return { element, conclude, reopen, forbid };
}
