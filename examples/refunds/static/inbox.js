// People's text only ever goes into textContent, so markup in it stays text.
const $ = (selector, within = document) => within.querySelector(selector);
const UNREACHABLE = "The server cannot be reached. Try again; nothing is done twice.";
const STATUS_NOTES = {
  interrupted: "Waiting for approval.",
  done: "Finished.",
  cancelled: "Cancelled by an operator.",
  error: "It failed. An operator can continue it with ilmek recover.",
};

async function api(path, body, headers = {}) {
  document.cookie = `user=${encodeURIComponent($("#user").value)}; SameSite=Strict`; // stands in for a session
  const post = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json", ...headers } };
  const response = await fetch(`api/${path}`, body ? post : {}).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response.json();
  const { detail = UNREACHABLE } = await response.json().catch(() => ({}));
  throw new Error(Array.isArray(detail) ? detail.map((each) => `${each.loc.at(-1)}: ${each.msg}`).join("; ") : detail);
}

// Send a request, and follow the refund that it moved. Says whether it was accepted.
async function submit(...request) {
  $("#problem").textContent = "";
  try {
    follow((await api(...request)).refund_id);
    return true;
  } catch (error) {
    $("#problem").textContent = error.message;
    return false;
  }
}

let events;
function follow(refundId) {
  events?.close();
  events = new EventSource(`api/refunds/${refundId}/events`);
  events.onmessage = ({ data, target }) => {
    const { order_id, status, progress, busy } = JSON.parse(data);
    const items = progress.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
    $("#progress").hidden = false;
    $("#progress h2").textContent = `Progress of order ${order_id}`;
    $("#progress ol").replaceChildren(...items);
    $("#progress p").textContent = STATUS_NOTES[status] ?? "Working…";
    if (!busy) target.close();
    refresh();
  };
}

function card({ thread_id, token, deadline, payload: { claim, approvers } }) {
  const article = $("#question").content.firstElementChild.cloneNode(true);
  const approved = approvers.length ? `Approved by ${approvers.join(", ")}` : "No approval yet";
  $("h3", article).textContent = `${Number(claim.amount).toFixed(2)} for order ${claim.order_id}`;
  $(".reason", article).textContent = claim.reason;
  $(".quiet", article).textContent = `${approved}. Expires ${new Date(deadline).toLocaleString()}.`;
  for (const button of article.querySelectorAll("button")) {
    button.onclick = ({ detail: clicks }) => {
      // By the second click of a double click, another refund's card may have moved under the pointer.
      if (clicks < 2) submit(`refunds/${thread_id}/answers/${token}`, { approve: button.value === "approve" });
    };
  }
  return article;
}

let shown;
let refreshes = 0;
async function refresh() {
  const mine = ++refreshes;
  const questions = await api("inbox").catch((error) => error);
  if (mine !== refreshes) return; // a later one has newer news
  if (questions instanceof Error) {
    $("#inbox-note").textContent = questions.message;
    return;
  }
  const tokens = questions.map((question) => question.token).join();
  if (tokens !== shown) $("#inbox").replaceChildren(...questions.map(card));
  shown = tokens;
  $("#inbox-note").textContent = { 0: "Nothing is waiting.", 100: "These are the oldest 100." }[questions.length] ?? "";
}

// One key for each claim as typed, so that sending it twice makes one refund.
let key = crypto.randomUUID();
$("#claim").oninput = () => (key = crypto.randomUUID());
$("#claim").onsubmit = async (event) => {
  event.preventDefault();
  const sent = key;
  const claim = Object.fromEntries(new FormData(event.target));
  if ((await submit("refunds", claim, { "Idempotency-Key": sent })) && key === sent) event.target.reset();
};

refresh();
setInterval(refresh, 2000);
