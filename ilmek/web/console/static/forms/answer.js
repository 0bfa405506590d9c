// The form that answers a question. A yes or no is one press, also when other fields go with it.

import { h } from "../lib/dom.js";
import { isObject, stringify } from "../lib/json.js";
import { anyField, buildField, rootField } from "./build.js";
import { form } from "./form.js";
import { simplify, without } from "./schema.js";

const APPROVAL = /^(is_)?(approved?|accept(ed)?)$/;

/** The field of an answer that approves or rejects, if it has one. */
export const verdictIn = (answer) =>
  Object.keys(isObject(answer) ? answer : {}).find((name) => APPROVAL.test(name) && typeof answer[name] === "boolean");

/** What someone did by giving this answer, if a few words can say it. */
export function verdictOf(answer) {
  if (typeof answer === "boolean") return answer ? "answered Yes" : "answered No";
  const name = verdictIn(answer);
  return name && (answer[name] ? "approved this" : "rejected this");
}

const verdictName = ({ properties = {} }, root) =>
  Object.keys(properties).find((name) => APPROVAL.test(name) && simplify(properties[name], root).type === "boolean");

const twoButtons = ([yes, no], shape) => [
  { label: yes, look: ".primary", shape: (value) => shape(true, value) },
  { label: no, shape: (value) => shape(false, value) },
];

/** The field and the buttons for an answer's schema. */
function answerParts(root, isApproval = false) {
  const schema = simplify(root, root);
  const labels = isApproval ? ["Approve", "Reject"] : ["Yes", "No"];
  if (schema.type === "boolean" && !("const" in schema)) return { choices: twoButtons(labels, (yes) => yes) };

  // A tool's approval is a boolean, or an object with a verdict and optional remarks.
  const isShortened = schema.options?.length === 2 && schema.options.some((each) => each.type === "boolean");
  const full = isShortened ? schema.options.find((each) => each.type !== "boolean") : schema;
  const name = full && verdictName(full, root);
  if (name) {
    const field = buildField(without(full, name), { root, label: "", hint: "" });
    const folded = isShortened && h("details", h("summary", "Add details"), field.element);
    const shape = (yes, rest) => (isShortened && stringify(rest) === "{}" ? yes : { ...rest, [name]: yes });
    return { field: folded ? { ...field, element: folded } : field, choices: twoButtons(["Approve", "Reject"], shape) };
  }

  const isUntyped = !["type", "enum", "const", "options"].some((word) => schema[word] !== undefined);
  const field = isUntyped
    ? anyField("Your answer")
    : rootField(root, { label: schema.properties ? "" : "Your answer" });
  return { field, choices: [{ label: "Send answer", look: ".primary" }] };
}

export function answerForm(schema, send, { isApproval, ...options } = {}) {
  return form({ ...answerParts(schema, isApproval), ...options, send });
}
