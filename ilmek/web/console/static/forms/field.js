// What every field of a form has: a label, a hint, and a place for what is wrong with it.
//
// A field is `{element, read, complain, child}`. `read()` gives its value, or `undefined` if it is blank; it marks itself
// if what it holds cannot be used. `child(step)` gives a field inside it, so that the server's complaints find their place.

import { h, newId } from "../lib/dom.js";

function complaining(control, line) {
  return (text) => {
    line.textContent = text ?? "";
    if (text) control.setAttribute("aria-invalid", "true");
    else control.removeAttribute("aria-invalid");
  };
}

const caption = ({ label, isOptional }) => [label, isOptional && h("span.muted", " (optional)")];

/** `parse(text)` gives `{value}` or `{complaint}`, and may add an `echo` to show while it is typed. */
export function inputField(control, place, parse, beside) {
  const [id, echo, line] = [newId(), h("p.hint"), h("p.complaint")];
  const hint = place.hint && h("p.hint", place.hint);
  const notes = h("div", { id: `${id}-notes` }, hint, echo, line);
  const complain = complaining(control, line);
  control.id = id;
  control.setAttribute("aria-describedby", notes.id);
  control.setAttribute("aria-required", !place.isOptional);
  control.addEventListener("input", () => {
    complain();
    echo.textContent = (control.value && parse(control.value).echo) || "";
  });

  function read() {
    if (control.validity.badInput) return complain("This is not filled in completely.");
    if (!control.value.trim()) return place.isOptional ? undefined : complain("Fill this in.");
    const { value, complaint } = parse(control.value);
    complain(complaint);
    return value;
  }

  const row = beside ? h("div.row", control, beside) : control;
  return { element: h("div.field", h("label", { for: id }, caption(place)), row, notes), read, complain };
}

/** A field made of several controls. */
export function groupField(place, look, ...content) {
  const line = h("p.complaint", { id: newId() });
  const legend = place.label && h("legend", caption(place));
  const hint = place.hint && h("p.hint", place.hint);
  const element = h(
    `fieldset.field${look}`,
    { tabindex: -1, "aria-describedby": line.id },
    legend,
    hint,
    content,
    line,
  );
  const complain = complaining(element, line);
  element.addEventListener("input", () => complain());
  return { element, complain };
}

/** Tells the fields around an element that it has changed. */
export const touch = (element) => element.dispatchEvent(new Event("input", { bubbles: true }));
