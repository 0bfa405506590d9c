// Speaks the Vercel AI SDK's stream by hand, so that the page needs no build. `useChat` does the same for you.
const [lines, problem, send, stop, form] = ["#lines", "#problem", "#send", "#stop", "form"].map((each) =>
  document.querySelector(each),
);
const id = (sessionStorage.chat ??= crypto.randomUUID());
const secret = (sessionStorage.secret ??= crypto.randomUUID());

async function request(path, body) {
  const headers = { Authorization: `Bearer ${secret}`, "Content-Type": "application/json" };
  const response = await fetch(`flows/${path}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  if (!response.ok && response.status !== 404) throw new Error((await response.json()).detail);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    for (const line of whole) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function add(className, textContent = "") {
  const line = lines.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
  line.scrollIntoView();
  return line;
}

function ask({ token, payload }) {
  const question = add("question", `Run ${payload.tool} with ${JSON.stringify(payload.args)}?`);
  for (const [textContent, answer] of [["Approve", true], ["Refuse", false]]) {
    const onclick = () => {
      question.remove();
      form.text.focus();
      follow("chat/chat", { id, answers: { [token]: answer } });
    };
    question.append(Object.assign(document.createElement("button"), { textContent, onclick }));
  }
}

// The server's thread is the only history. Gives whether a reply is under way.
async function load() {
  const response = await request(`api/threads/${id}`);
  if (!response.ok) return false;
  const { state, pending, status } = await response.json();
  lines.replaceChildren();
  for (const line of state.lines) add(line.role, line.text);
  pending.forEach(ask);
  return ["queued", "running", "stalled"].includes(status);
}

async function follow(path, body) {
  [problem.textContent, send.disabled, stop.hidden] = ["", true, false];
  try {
    const response = await request(path, body);
    let line;
    for await (const chunk of response.status === 200 ? chunksOf(response) : []) {
      if (chunk.type === "text-start") line = add("assistant");
      if (chunk.type === "text-delta") line.append(chunk.delta);
      if (chunk.type === "data-retry") line.remove(); // the model's request was tried again, and says something else
      if (chunk.type === "data-waiting") problem.textContent = chunk.data.message;
      if (chunk.type === "error") problem.textContent = chunk.errorText;
    }
    if (await load()) return await follow(`chat/chat/${id}/stream`);
  } catch (error) {
    problem.textContent = `${error.message} Reload to go on.`;
  }
  [send.disabled, stop.hidden] = [false, true];
}

form.onsubmit = (event) => {
  event.preventDefault();
  const text = form.text.value.trim();
  if (!text) return;
  form.reset();
  add("user", text);
  follow("chat/chat", { id, messages: [{ role: "user", parts: [{ type: "text", text }] }] });
};

stop.onclick = () => {
  form.text.focus();
  request(`api/threads/${id}/stop`, {}).catch((error) => (problem.textContent = error.message));
};

if (await load()) follow(`chat/chat/${id}/stream`);
