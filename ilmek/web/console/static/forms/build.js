// The field for a schema. What no field fits gets the JSON editor.

import { button, h } from "../lib/dom.js";
import { parse, stringify } from "../lib/json.js";
import { calendarField, durationField, momentField } from "./dates.js";
import { touch } from "./field.js";
import { listField, mappingField, objectField, optionalField, tupleField, unionField } from "./groups.js";
import { choiceField, jsonField, numberField, textField, tickField } from "./scalars.js";
import { choicesOf, simplify } from "./schema.js";

const DEEPEST = 8;
const ANYTHING = [{ type: "string" }, { type: "boolean" }, { type: "number" }, { name: "JSON" }];

/** `place` has the `label`, the `root` schema, and may have `isOptional`, `initial` and `depth`. */
export function buildField(given, place) {
  const schema = simplify(given, place.root);
  const { root, depth = 0 } = place;
  const initial = place.initial === undefined ? schema.default : place.initial;
  const here = { hint: schema.description, ...place, initial: initial ?? undefined };
  here.isOptional ||= schema.nullable;
  here.inner = (schema, place) => buildField(schema, { ...place, root, depth: depth + 1 });
  const field = depth > DEEPEST ? jsonField(here) : fieldFor(schema, here);
  return schema.nullable ? { ...field, read: () => field.read() ?? null } : field;
}

function fieldFor(schema, place) {
  const { type, format, options } = schema;
  if ("const" in schema) return { element: h("span", { hidden: true }), read: () => schema.const, isFixed: true };
  if (schema.enum) return choiceField(schema.enum, place);
  if (options) return unionField(options, place);
  if (type === "boolean") return choiceField([true, false], place);
  if (type === "integer" || type === "number") return numberField(schema, place);
  if (type === "string") {
    if (format === "date" || format === "time") return calendarField(format, place);
    if (format === "date-time") return momentField(place);
    return format === "duration" ? durationField(place) : textField(schema, place);
  }
  if (type === "array") {
    if (schema.prefixItems) return tupleField(schema, place);
    const choices = choicesOf(simplify(schema.items, place.root));
    return choices && schema.uniqueItems ? tickField(choices, place) : listField(schema, place);
  }
  if (type === "object" && schema.properties) {
    if (!place.isOptional) return objectField(schema, place);
    return optionalField(place, () => objectField(schema, { ...place, label: "", hint: "" }));
  }
  return type === "object" && schema.additionalProperties instanceof Object
    ? mappingField(schema, place)
    : jsonField(place);
}

/** A value of which nothing is known. The reader says what kind it is, since the text "no" is not a No. */
export const anyField = (label, isOptional) => unionField(ANYTHING, { label, isOptional, inner: buildField });

/** The field for a whole schema, with a switch to the JSON editor for what the fields cannot say. */
export function rootField(schema, place, root = schema) {
  const build = (initial) => buildField(schema, { hint: "", ...place, root, initial });
  let [field, isJson] = [build(), false];
  if (!field.child) return field;

  function flip() {
    const value = field.read();
    if (isJson && field.element.querySelector("[aria-invalid]") && field.element.querySelector("textarea").value)
      return;
    isJson = !isJson;
    const next = isJson
      ? jsonField({ label: place.label || "JSON", initial: value })
      : build(value === undefined ? undefined : parse(stringify(value)));
    field.element.replaceWith(next.element);
    field = next;
    toggle.textContent = isJson ? "Back to the form" : "Edit as JSON";
    touch(toggle);
  }

  const toggle = button("Edit as JSON", flip, ".quiet.flip");
  return {
    element: h("div.root", field.element, toggle),
    read: () => field.read(),
    complain: (text) => field.complain(text),
    child: (step) => field.child?.(step),
  };
}
