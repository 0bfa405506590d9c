// Reading the JSON Schema that Pydantic writes.

import { isObject } from "../lib/json.js";

const MOST_LINKS = 20;

/** A schema with its reference followed, and with `null` taken out of its choices and noted as `nullable`. */
export function simplify(given, root, links = 0) {
  if (!isObject(given) || links > MOST_LINKS) return {};
  const { $ref, allOf, anyOf, oneOf, ...own } = given;
  if ($ref || allOf?.length === 1) {
    // A class's name and docstring are written for programmers, so they do not stand in for a field's.
    const { title, description, ...target } = simplify($ref ? lookUp($ref, root) : allOf[0], root, links + 1);
    return { ...target, name: title ?? target.name, ...own };
  }
  const listed = anyOf ?? oneOf ?? (Array.isArray(own.type) && own.type.map((type) => ({ type })));
  if (!listed) return allOf ? {} : own;
  const all = listed.map((each) => simplify(each, root, links + 1));
  const options = all.filter((each) => each.type !== "null");
  const rest = { ...own, type: undefined, nullable: options.length < all.length };
  if (options.length === 1) return { ...rest, ...options[0], title: own.title };
  if (options.length && options.every(choicesOf)) return { ...rest, enum: options.flatMap(choicesOf) };
  // A Decimal is a number or a string. It is sent as a string, which no float rounds.
  const [number, text] = ["number", "string"].map((type) => options.find((each) => each.type === type));
  const isDecimal = options.length === 2 && options[0] === number && text && !text.format && !choicesOf(text);
  return isDecimal ? { ...rest, ...number, asText: true } : { ...rest, options };
}

function lookUp(reference, root) {
  const steps = reference
    .split("/")
    .slice(1)
    .map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
  return reference.startsWith("#") ? steps.reduce((schema, step) => schema?.[step], root) : null;
}

export const choicesOf = (schema) => ("const" in schema ? [schema.const] : schema.enum);

/** The schema of an object without one of its properties. */
export function without(schema, name) {
  const properties = Object.fromEntries(Object.entries(schema.properties).filter(([key]) => key !== name));
  return { ...schema, properties };
}
