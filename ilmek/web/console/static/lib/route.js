// Pages live in the URL's fragment, so the console works under any prefix: #/threads?status=error

export function currentRoute() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const token = page.startsWith("token=") ? new URLSearchParams(page.replaceAll("+", "%2B")).get("token") : null;
  return { page, token, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** A query string, without the empty values. A list repeats its name. */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const given = pairs.filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const href = (page, query = {}) => `#/${page}${queryString(query)}`;

export const threadHref = (id) => href("thread", { id });

export function go(target) {
  if (location.hash === target) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = target;
}
