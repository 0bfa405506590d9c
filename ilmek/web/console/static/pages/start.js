// Starting a run: a form made from the graph's input schema.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { go, threadHref } from "../lib/route.js";
import { graphNamed, session } from "../lib/session.js";
import { buildField, rootField } from "../forms/build.js";
import { form } from "../forms/form.js";
import { openDialog } from "../ui/dialog.js";

const OPTIONS = {
  type: "object",
  properties: {
    thread_id: {
      type: "string",
      format: "name",
      description: "Made up if you leave it out. An id that exists continues that thread.",
    },
    labels: { type: "object", additionalProperties: { type: "string", format: "label" } },
  },
};

/** For a thread that has a state already, no field is required. */
export function inputFieldOf({ input_schema: root }, isContinuing) {
  const schema = isContinuing ? { ...root, required: [] } : root;
  if (session.me.operator) return rootField(schema, { label: "", foldsOptional: true }, root);
  return buildField(schema, { label: "", hint: "", root });
}

function startForm(graph, threadId, { close, back }) {
  const input = inputFieldOf(graph, Boolean(threadId));
  const options = session.me.operator && !threadId && buildField(OPTIONS, { label: "" });
  const field = {
    ...input,
    element: h(
      "div.stack",
      input.element,
      options && h("details", h("summary", "Thread id and labels"), options.element),
    ),
    read: () => ({ input: input.read(), thread_id: threadId, ...(options && options.read()) }),
  };

  async function send(body, key) {
    const started = await post(`graphs/${encodeURIComponent(graph.name)}/runs`, body, { key });
    close();
    go(threadHref(started.thread_id));
  }

  return form({
    field,
    choices: [{ label: session.me.operator ? "Start" : "Send request", look: ".primary" }],
    send,
    beside: back(),
  }).element;
}

/** With a thread, gives it new input. */
export function openStart(thread) {
  const graphs = thread ? [graphNamed(thread.graph)] : session.graphs;
  const title = thread ? "Continue with new input" : session.me.operator ? "Start a run" : "New request";
  openDialog(title, (dialog) => {
    const slot = h("div");
    const chooser = h(
      "select",
      { id: "start-graph" },
      graphs.map(({ name }) => h("option", name)),
    );
    chooser.onchange = () => slot.replaceChildren(startForm(graphs[chooser.selectedIndex], thread?.thread_id, dialog));
    chooser.onchange();
    return [
      graphs.length > 1 &&
        h("div.field", h("label", { for: chooser.id }, session.me.operator ? "Graph" : "Kind"), chooser),
      slot,
    ];
  });
}
