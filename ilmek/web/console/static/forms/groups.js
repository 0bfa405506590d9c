// Fields that hold other fields. Each makes those with `place.inner(schema, place)`.

import { button, h } from "../lib/dom.js";
import { isObject } from "../lib/json.js";
import { counted, spoken } from "../lib/words.js";
import { groupField, touch } from "./field.js";
import { simplify } from "./schema.js";

const KINDS = {
  string: "Text",
  boolean: "Yes or no",
  number: "Number",
  integer: "Whole number",
  array: "List",
  object: "Fields",
};

/** Pydantic titles "order_id" as "Order Id". A title that someone wrote is kept. */
function labelOf(name, { title }) {
  return !title || title.toLowerCase() === name.replaceAll("_", " ").toLowerCase() ? spoken(name) : title;
}

/** An optional field that nobody touched is left out, so that it gets its default or keeps its stored value. */
export function objectField({ properties, required = [] }, place) {
  const given = new Map(Object.entries(isObject(place.initial) ? place.initial : {}));
  const touched = new Set([...required, ...given.keys()]);
  const fields = new Map();
  for (const [name, schema] of Object.entries(properties)) {
    const label = labelOf(name, simplify(schema, place.root));
    const field = place.inner(schema, { label, isOptional: !required.includes(name), initial: given.get(name) });
    field.element.addEventListener("input", () => touched.add(name));
    if (field.isFixed) touched.add(name);
    fields.set(name, field);
  }
  const isFolded = (name) => Boolean(place.foldsOptional) && required.length > 0 && !touched.has(name);
  const elements = (folded) =>
    [...fields].filter(([name]) => isFolded(name) === folded).map(([, field]) => field.element);
  const folded = elements(true);
  const more =
    folded.length > 0 && h("details", h("summary", counted(folded.length, "optional field")), h("div.stack", folded));
  const group = groupField(place, place.label ? ".nested" : "", h("div.stack", elements(false), more));

  function read() {
    const typed = [...fields].filter(([name]) => touched.has(name)).map(([name, field]) => [name, field.read()]);
    const others = [...given].filter(([name]) => !fields.has(name)); // typed into the JSON editor
    // A text that was emptied must not fall back on its default.
    const emptied = ([name, value]) => [name, value === undefined && isText(properties[name]) ? "" : value];
    return Object.fromEntries([...others, ...typed.map(emptied)]);
  }

  return { ...group, read, child: (name) => fields.get(name) };
}

const isText = (schema) => schema.type === "string" && !schema.format && !schema.enum && Boolean(schema.default);

export function tupleField({ prefixItems }, place) {
  const fields = prefixItems.map((schema, index) =>
    place.inner(schema, { label: schema.title ?? `Part ${index + 1}`, initial: place.initial?.[index] }),
  );
  const group = groupField(
    place,
    ".nested",
    h(
      "div.stack",
      fields.map((field) => field.element),
    ),
  );
  return { ...group, read: () => fields.map((field) => field.read()), child: (index) => fields[index] };
}

/** An object that may be left out. It is built on demand, which is also where a recursive schema ends. */
export function optionalField(place, build) {
  let field;
  const [box, slot] = [h("input", { type: "checkbox", checked: place.initial !== undefined }), h("div.nested")];
  box.onchange = () => {
    slot.hidden = !box.checked;
    if (box.checked && !field) slot.append((field = build()).element);
  };
  box.onchange();
  const group = groupField({ hint: place.hint }, "", h("label.tick", box, `Fill in: ${place.label}`), slot);
  return { ...group, read: () => (box.checked ? field.read() : undefined), child: (step) => field?.child(step) };
}

export function listField({ items, minItems = 0, maxItems = Infinity }, place) {
  const rows = [];
  const list = h("div.stack");
  let made = 0;

  function add(initial) {
    const label = `${place.label || "Item"} ${++made}`;
    const field = place.inner(items, { label, initial });
    const remove = button(
      "Remove",
      () => {
        rows.splice(rows.indexOf(field), 1);
        row.remove();
        more.focus();
        touch(list);
      },
      ".quiet",
    );
    remove.setAttribute("aria-label", `Remove ${label}`);
    const row = h("div.entry", field.element, remove);
    rows.push(field);
    list.append(row);
    return row;
  }

  const more = button(
    `Add to ${place.label || "the list"}`,
    () => {
      add().querySelector("input, select, textarea, button").focus();
      touch(list);
    },
    ".add",
  );
  const blanks = Array.from({ length: place.isOptional ? 0 : Math.min(minItems, 20) });
  for (const item of Array.isArray(place.initial) ? place.initial : blanks) add(item);
  const group = groupField(place, ".nested", list, more);

  function read() {
    if (rows.length < minItems) group.complain(`Add at least ${counted(minItems, "item")}.`);
    if (rows.length > maxItems) group.complain(`Keep to ${counted(maxItems, "item")}.`);
    return rows.map((field) => field.read());
  }

  return { ...group, read, child: (index) => rows[index] };
}

/** Names of the reader's choosing, each with a value. */
export function mappingField({ additionalProperties }, place) {
  const prefixItems = [
    { type: "string", title: "Name", format: "name" },
    { ...additionalProperties, title: "Value" },
  ];
  const initial = isObject(place.initial) ? Object.entries(place.initial) : [];
  const list = listField({ items: { type: "array", prefixItems } }, { ...place, initial });
  let names = [];

  function read() {
    const pairs = list.read();
    names = pairs.map(([name]) => name);
    const twice = names.findIndex((name, index) => name !== undefined && names.indexOf(name) < index);
    if (twice >= 0) list.child(twice).child(0).complain("This name is there twice.");
    return Object.fromEntries(pairs.filter(([name]) => name !== undefined));
  }

  return { ...list, read, child: (name) => list.child(names.indexOf(name))?.child(1) };
}

function holds(schema, value) {
  if (!isObject(value))
    return (
      schema.type === (Array.isArray(value) ? "array" : typeof value) ||
      (schema.type === "integer" && Number.isInteger(value))
    );
  const fixed = Object.entries(schema.properties ?? {}).filter(([, each]) => "const" in each);
  return (
    schema.type === "object" &&
    fixed.every(([name, each]) => value[name] === each.const) &&
    (schema.required ?? []).every((name) => name in value)
  );
}

/** One of several kinds. The reader chooses the kind, and then gets its field. */
export function unionField(options, place) {
  const names = options.map((each) => each.name ?? each.title ?? each.format ?? KINDS[each.type] ?? "JSON");
  const first = place.initial === undefined ? -1 : options.findIndex((each) => holds(each, place.initial));
  const kinds = names.map((name, index) => h("option", { value: index, selected: index === first }, name));
  const chooser = h(
    "select",
    { "aria-label": `Kind of ${place.label || "value"}` },
    h("option", { value: "" }, "Choose a kind…"),
    kinds,
  );
  const [fields, slot] = [new Map(), h("div")];
  const chosen = () => fields.get(chooser.value);
  chooser.onchange = () => {
    const [option, initial] = [options[chooser.value], chooser.value === String(first) ? place.initial : undefined];
    if (option && !chosen())
      fields.set(chooser.value, place.inner(option, { label: option.properties ? "" : names[chooser.value], initial }));
    slot.replaceChildren(chosen()?.element ?? "");
  };
  chooser.onchange();
  const group = groupField(place, "", h("div.stack", chooser, slot));
  const read = () => (chosen() ? chosen().read() : place.isOptional ? undefined : group.complain("Choose a kind."));
  // Pydantic puts the name of a union's member into the path of its error.
  return { ...group, read, child: (step) => chosen()?.child?.(step) ?? chosen() };
}
