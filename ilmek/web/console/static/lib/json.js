// JSON whose numbers stay exact. JavaScript would round an account number of 17 digits.

/** JSON text that is written out as it stands. */
export class Exact {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

export const isObject = (value) => value instanceof Object && Object.getPrototypeOf(value) === Object.prototype;

const isLong = (text = "") => /[\d.]{16}/.test(text);

export function parse(text) {
  if (!isLong(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && isLong(context?.source) ? new Exact(context.source) : value,
  );
}

/** With `indent`, one item to a line. */
export function stringify(value, indent = "", margin = "\n") {
  if (value instanceof Exact) return value.text;
  if (!Array.isArray(value) && !isObject(value)) return JSON.stringify(value ?? null);
  const [inner, outer, colon] = indent ? [margin + indent, margin, ": "] : ["", "", ":"];
  const items = Array.isArray(value)
    ? value.map((item) => stringify(item, indent, inner))
    : Object.entries(value)
        .filter(([, item]) => item !== undefined)
        .map(([key, item]) => JSON.stringify(key) + colon + stringify(item, indent, inner));
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  return items.length ? open + inner + items.join(`,${inner}`) + outer + close : open + close;
}
