// Building and updating elements. A string only ever becomes a text node, so stored text cannot become markup.

const HANDLERS = ["onclick", "ontoggle"];
let ids = 0;

export const newId = () => `id-${++ids}`;

/** `h("a.button", { href }, "Open")`. The attributes may be left out, and so are children that are false or null. */
export const h = (name, ...rest) => build(name, (tag) => document.createElement(tag), rest);

export const svg = (name, ...rest) =>
  build(name, (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), rest);

function build(name, create, rest) {
  const [tag, ...classes] = name.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (key.startsWith("aria-") && typeof value === "boolean") element.setAttribute(key, value);
    else if (isShown(value)) element.setAttribute(key, value === true ? "" : value);
  }
  for (const child of present(rest)) element.append(child);
  return element;
}

const isShown = (value) => value !== false && value !== null && value !== undefined;

const present = (children) => children.flat(Infinity).filter((child) => isShown(child) && child !== "");

export const button = (label, onclick, look = "") => h(`button${look}`, { type: "button", onclick }, label);

/** A closed section whose content is built when it is first opened. */
export function disclosure(summary, content) {
  const details = h("details", { ontoggle: (event) => fill(event.target) }, h("summary", summary));
  return Object.assign(details, { content });
}

function fill(details) {
  if (details.open && details.childNodes.length === 1) details.append(...present([details.content()]));
}

/** Gives `parent` these children by changing those it has, so that focus, selection and open sections stay. */
export function update(parent, ...children) {
  patchChildren(parent, [...h("div", children).childNodes]);
}

const keyOf = (node) => node.dataset?.key;

function patchChildren(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) !== undefined && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.childNodes].map((node) => [keyOf(node), node]));
  let place = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) === undefined ? place : keyed.get(keyOf(node));
    const fits = old?.nodeName === node.nodeName && keyOf(old) === keyOf(node);
    keyed.delete(keyOf(node));
    if (fits) patch(old, node);
    if (fits && old === place) place = place.nextSibling;
    else parent.insertBefore(fits ? old : node, place);
  }
  while (place) {
    const extra = place;
    place = place.nextSibling;
    extra.remove();
  }
}

function patch(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  if (node.content && old.open) fill(Object.assign(node, { open: true }));
  if (node.content) old.content = node.content;
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) old[name] = node[name];
  patchChildren(old, [...node.childNodes]);
}
