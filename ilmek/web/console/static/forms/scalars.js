// Fields for one value.

import { h, newId } from "../lib/dom.js";
import { Exact, stringify } from "../lib/json.js";
import { counted, spoken } from "../lib/words.js";
import { groupField, inputField } from "./field.js";
import { outOfBounds, readNumber } from "./numbers.js";

const MOST_BUTTONS = 6;
const filled = (control, value) => Object.assign(control, { value: value ?? "" });

/** There is no `maxlength`, with which a browser cuts what is pasted and says nothing. */
export function textField({ minLength, maxLength, pattern, format }, place) {
  const isLine = pattern || format || maxLength <= 200 || place.isLine;
  const control = h(isLine ? "input" : "textarea", { dir: "auto", rows: isLine ? null : maxLength > 200 ? 3 : 1 });
  return inputField(filled(control, place.initial), place, (typed) => {
    const value = pattern || format ? typed.trim() : typed;
    const { length } = [...value];
    const echo = length > 0.8 * maxLength && `${length.toLocaleString("en")} of ${counted(maxLength, "character")}`;
    if (length > maxLength) return { echo, complaint: `This is ${counted(length - maxLength, "character")} too long.` };
    if (length < minLength) return { complaint: `Enter at least ${counted(minLength, "character")}.` };
    return { value, echo };
  });
}

/** It is a text box, since a browser's number box drops the comma from "12,50". */
export function numberField(schema, place) {
  const isWhole = schema.type === "integer";
  const isPositive = (schema.minimum ?? schema.exclusiveMinimum) >= 0; // a phone's number pad may have no minus
  const control = h("input.short", { inputmode: isPositive && (isWhole ? "numeric" : "decimal"), autocomplete: "off" });
  // A default such as 1.125 gets a fourth decimal, so that no locale takes it for thousands.
  const initial = String(place.initial ?? "").replace(/^[1-9]\d{0,2}\.\d{3}$/, "$&0");
  return inputField(filled(control, initial), place, (typed) => {
    const { text, complaint } = readNumber(typed);
    if (complaint) return { complaint };
    if (isWhole && !/^-?\d+$/.test(text)) return { complaint: "Enter a whole number, with digits only." };
    const isDoubtful = /^-?[1-9]\d{0,2}\.\d{3}$/.test(text);
    const echo = isDoubtful
      ? `Read as ${Number(text)}, not ${text.replace(".", "")}`
      : text !== typed.trim() && `Read as ${text}`;
    return { value: schema.asText ? text : new Exact(text), echo, complaint: outOfBounds(Number(text), schema) };
  });
}

export const choiceName = (value) =>
  typeof value === "boolean" ? (value ? "Yes" : "No") : typeof value === "string" ? spoken(value) : stringify(value);

export function choiceField(values, place, nameOf = choiceName) {
  const initial = values.findIndex(
    (value) => place.initial !== undefined && stringify(value) === stringify(place.initial),
  );
  if (values.length > MOST_BUTTONS || (place.isOptional && initial < 0)) {
    const options = values.map((value, index) =>
      h("option", { value: index, selected: index === initial }, nameOf(value)),
    );
    const control = h("select", h("option", { value: "" }, "Choose…"), options);
    return inputField(control, place, (index) => ({ value: values[index] }));
  }
  const name = newId();
  const radios = values.map((_, index) => h("input", { type: "radio", name, checked: index === initial }));
  const field = groupField(
    place,
    "",
    h(
      "div.choices",
      radios.map((radio, index) => h("label", radio, nameOf(values[index]))),
    ),
  );
  const read = () => {
    const index = radios.findIndex((radio) => radio.checked);
    return index < 0 ? field.complain("Choose one.") : values[index];
  };
  return { ...field, read };
}

/** Any number of choices. */
export function tickField(values, place) {
  const boxes = values.map((value) => h("input", { type: "checkbox", checked: place.initial?.includes(value) }));
  const field = groupField(
    place,
    "",
    h(
      "div.choices",
      boxes.map((box, index) => h("label", box, choiceName(values[index]))),
    ),
  );
  return { ...field, read: () => values.filter((_, index) => boxes[index].checked) };
}

export function jsonField(place) {
  const control = h("textarea.code", { rows: 4, spellcheck: "false", autocapitalize: "off" });
  const initial = place.initial === undefined ? "" : stringify(place.initial, "  ");
  return inputField(filled(control, initial), { ...place, hint: place.hint ?? "Written as JSON." }, (typed) => {
    try {
      JSON.parse(typed);
      return { value: new Exact(typed) };
    } catch {
      return { complaint: 'This is not valid JSON. Put text and names in double quotes: {"note": "late", "count": 2}' };
    }
  });
}
