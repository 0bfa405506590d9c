// Calls to the HTTP API. Its paths are relative, so they hold under any prefix.

import { parse, stringify } from "./json.js";
import { queryString } from "./route.js";

const PATIENCE = 30_000;
let onSignedOut = () => {};

/** The server's problem document. A call that got no reply has the status 0. */
export class Problem extends Error {
  constructor(status, document) {
    super(document.detail);
    Object.assign(this, document, { status });
  }

  /** Whether the call may have had its effect all the same. */
  get isUncertain() {
    return this.status === 0 || this.status >= 500;
  }
}

export const whenSignedOut = (callback) => (onSignedOut = callback);

export const url = (path, query = {}) => `api/${path}${queryString(query)}`;

export const get = (path, query) => call(url(path, query), {});

export const remove = (path) => call(url(path), { method: "DELETE" });

/** A call that is repeated with the same `key` has its effect once. */
export function post(path, body, { query, key } = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return call(url(path, query), { method: "POST", headers, body: stringify(body ?? {}) });
}

/** The routes of one thread. Its id goes in the query, since a browser would fold an id such as ".." in a path. */
export function threadApi(id) {
  return {
    url: (path, query) => url(`threads/-${path}`, { ...query, id }),
    get: (path = "", query = {}) => get(`threads/-${path}`, { ...query, id }),
    post: (path, body, key) => post(`threads/-${path}`, body, { query: { id }, key }),
  };
}

// `crypto.randomUUID` is missing on plain HTTP.
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function call(target, options) {
  let response, text;
  try {
    response = await fetch(target, { ...options, cache: "no-store", signal: AbortSignal.timeout(PATIENCE) });
    text = await response.text();
  } catch {
    throw new Problem(0, { detail: "The server cannot be reached." });
  }
  const isJson = response.headers.get("Content-Type")?.includes("json") && text;
  if (response.ok && (isJson || !text)) return isJson ? parse(text) : null;
  const document = isJson ? parse(text) : {};
  if (typeof document?.detail !== "string") {
    throw new Problem(response.ok ? 0 : response.status, {
      detail: `The server gave an unexpected reply (${response.status}).`,
    });
  }
  const problem = new Problem(response.status, document);
  if (response.status === 401) onSignedOut(problem);
  throw problem;
}
