import assert from "node:assert/strict";
import { buildResumeArray, HttpAgent } from "@ag-ui/client";
import { headers, scenario, stopThread, until, url } from "./common.js";

console.warn = (...words) => assert.fail(`the client warned: ${words.join(" ")}`);

const agent = new HttpAgent({ url: `${url}/ag-ui/agent`, threadId: "sohbet/1", headers });
const last = () => agent.messages.at(-1);
let outcome;

function run(parameters = {}) {
  return agent.runAgent(parameters, { onRunFinishedEvent: ({ event }) => void (outcome = event.outcome) });
}

function say(content) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  return run();
}

async function decide(response) {
  await say("pay");
  const [interrupt, ...others] = agent.pendingInterrupts;
  const [call] = last().toolCalls;
  assert.deepEqual([others, interrupt.reason, interrupt.toolCallId], [[], "tool_call", call.id]);
  assert.deepEqual([call.function.name, JSON.parse(call.function.arguments)], ["pay", { amount: 5 }]);
  await run({ resume: buildResumeArray([interrupt], { [interrupt.id]: response }) });
  assert.deepEqual([outcome.type, agent.pendingInterrupts], ["success", []]);
}

await {
  async conversation() {
    await say("hello");
    await say([{ type: "text", text: "again" }]);
    const replies = agent.messages.filter((each) => each.role === "assistant").map((each) => each.content);
    assert.deepEqual(replies, ["Message 1 was hello.", "Message 2 was again."]);
    assert.deepEqual(agent.state, { prompt: "again" });
  },

  async approval() {
    await decide({ status: "resolved", payload: true });
    const turn = agent.messages.map((each) => [each.role, each.content ?? each.toolCalls.length]);
    assert.deepEqual(turn.slice(1), [
      ["assistant", "Let me pay."],
      ["assistant", 1],
      ["tool", "Paid 5."],
      ["assistant", "The tool said: Paid 5."],
    ]);
    await decide({ status: "resolved", payload: { approve: false, reason: "Not today." } });
    assert.equal(last().content, "The tool said: Not today.");
  },

  async stop() {
    const running = say("wait");
    await until(() => last().content === "Before the gate. ");
    await stopThread(agent.threadId);
    await running;
    assert.deepEqual([outcome.type, last().content], ["cancelled", "Before the gate. "]);
    await say("hello");
    assert.equal(last().content, "Message 2 was hello.");
  },
}[scenario]();
