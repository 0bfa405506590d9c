import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  validateUIMessages,
} from "ai";
import { api, headers, scenario, stopThread, threadPath, until, url } from "./common.js";

// What `useChat` holds, without React.
class Chat extends AbstractChat {
  constructor(messages = []) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
      snapshot: structuredClone,
    };
    super({
      id: "sohbet/1",
      state,
      transport: new DefaultChatTransport({ api: `${url}/chat/agent`, headers }),
      sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
      onToolCall: () => assert.fail("the client was asked to run a tool"),
      onError: (error) => assert.fail(error),
    });
  }

  get text() {
    return this.lastMessage.parts.map((part) => part.text ?? "").join("");
  }

  get tool() {
    return this.lastMessage.parts.findLast((part) => part.type === "tool-pay");
  }

  get isDone() {
    return this.status === "ready" && this.lastMessage.metadata?.status === "done";
  }
}

const chat = new Chat();

async function decide(prompt, response) {
  await chat.sendMessage({ text: prompt });
  assert.deepEqual([chat.tool.state, chat.tool.input], ["approval-requested", { amount: 5 }]);
  await chat.addToolApprovalResponse({ id: chat.tool.approval.id, ...response });
}

// Leaves a reply in its middle, and joins it again twice: as the same page, and as one that was reloaded.
async function reconnect(before) {
  await until(() => chat.text === before);
  await chat.stop();
  assert.equal((await api(threadPath(chat.id))).status, "running");
  const count = chat.messages.length;
  const reloaded = new Chat(structuredClone(chat.messages.slice(0, -1)));
  const resuming = [chat.resumeStream(), reloaded.resumeStream()];
  await until(() => [chat, reloaded].every((each) => each.status === "streaming" && each.text === before));
  writeFileSync(process.env.GATE, "");
  await Promise.all(resuming);
  for (const each of [chat, reloaded]) {
    assert.deepEqual([each.text, each.messages.length, each.isDone], [`${before}After it.`, count, true]);
  }
}

await {
  async conversation() {
    await chat.resumeStream();
    await chat.sendMessage({ text: "hello" });
    assert.equal(chat.text, "Message 1 was hello.");
    await chat.sendMessage({ text: "again" });
    await chat.resumeStream();
    assert.deepEqual([chat.text, chat.messages.length, chat.isDone], ["Message 2 was again.", 4, true]);
  },

  async approval() {
    await decide("pay", { approved: true });
    await until(() => chat.isDone);
    assert.deepEqual([chat.tool.state, chat.tool.output], ["output-available", "Paid 5."]);
    assert.deepEqual([chat.text, chat.messages.length], ["Let me pay.The tool said: Paid 5.", 2]);
    await decide("pay", { approved: false, reason: "Not today." });
    await until(() => chat.isDone);
    assert.deepEqual([chat.tool.state, chat.text], ["output-denied", "Let me pay.The tool said: Not today."]);
  },

  async stop() {
    const sending = chat.sendMessage({ text: "wait" });
    await until(() => chat.lastMessage && chat.text === "Before the gate. ");
    await stopThread(chat.id);
    await sending;
    assert.deepEqual([chat.text, chat.lastMessage.metadata.status], ["Before the gate. ", "cancelled"]);
    await chat.sendMessage({ text: "hello" });
    assert.equal(chat.text, "Message 2 was hello.");
  },

  async reconnect() {
    await chat.sendMessage({ text: "hello" });
    chat.sendMessage({ text: "wait" });
    await reconnect("Before the gate. ");
  },

  async "reconnect after approval"() {
    await decide("pay and wait", { approved: true });
    await reconnect("Let me pay.Before the gate. ");
    assert.deepEqual([chat.tool.state, chat.tool.output], ["output-available", "Paid 5."]);
  },
}[scenario]();

await validateUIMessages({ messages: chat.messages });
