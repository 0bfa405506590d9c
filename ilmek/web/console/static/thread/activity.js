// What a run is doing right now, from its events. Only a graph that publishes has them.

const LONGEST_TEXT = 4000;

export function newActivity() {
  const tasks = new Map(); // for each task that runs: its steps in flight, and the text that it has streamed
  const setbacks = []; // a node's retries and earlier failures are not in the journal
  let checkpoint = null;

  function take(event) {
    const { type, task, node, ns = [] } = event;
    const name = [...ns, task].join("/");
    if (type === "run_start" || type === "run_end") tasks.clear();
    if (type === "checkpoint" && !ns.length) checkpoint = event.checkpoint_id;
    if (type === "node_start") tasks.set(name, { task, node, steps: new Set(), text: "" });
    if (type === "node_end" || type === "node_pause" || type === "node_error") tasks.delete(name);
    if (type === "node_retry" || (type === "node_error" && !ns.length)) setbacks.push({ ...event, after: checkpoint });
    const running = tasks.get(name);
    if (!running) return;
    if (type === "step_start") running.steps.add(event.key);
    if (type === "step_end") running.steps.delete(event.key);
    if (type === "token") running.text = (running.text + event.text).slice(-LONGEST_TEXT);
  }

  return { take, tasks, setbacks };
}
