// Each script is run as `node SCRIPT URL SCENARIO`, and fails by throwing.
import assert from "node:assert/strict";

export const [url, scenario] = process.argv.slice(2);
export const headers = { "x-role": "starter" };

export async function api(path, options = {}) {
  const response = await fetch(`${url}/api/${path}`, { headers, ...options });
  assert.ok(response.ok, `${path} gave ${response.status}`);
  return response.json();
}

export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;
export const stopThread = (id) => api(`${threadPath(id)}/stop`, { method: "POST" });

export async function until(condition) {
  while (!(await condition())) await new Promise((resolve) => setTimeout(resolve, 10));
}
