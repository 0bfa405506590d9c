// Finds out who is here, and shows the page that the URL names.

import { get, post, whenSignedOut } from "./lib/api.js";
import { keepFresh } from "./lib/live.js";
import { currentRoute } from "./lib/route.js";
import { session } from "./lib/session.js";
import { inboxPage } from "./pages/inbox.js";
import { overviewPage } from "./pages/overview.js";
import { signInPage } from "./pages/sign-in.js";
import { threadsPage } from "./pages/threads.js";
import { threadPage } from "./thread/page.js";
import { drawBar } from "./ui/bar.js";

const main = document.getElementById("page");
let visit = new AbortController(); // ends the polls of the page that is shown

function show(page, ...details) {
  visit.abort();
  visit = new AbortController();
  document.querySelector("dialog")?.close();
  const focused = main.contains(document.activeElement) ? document.activeElement.id : "";
  main.replaceChildren(page(...details, visit.signal));
  // A filter that changed the URL keeps the focus. Otherwise a screen reader starts at the heading.
  const next = document.getElementById(focused) ?? main.querySelector("[autofocus]") ?? main.querySelector("h1");
  next.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function showRoute() {
  const route = currentRoute();
  if (route.token !== null) return location.reload(); // a sign-in link, pasted into a console that is open
  if (!session.me) return;
  const pages = new Map([
    ["threads", threadsPage],
    ["thread", threadPage],
  ]);
  if (session.me.operator) pages.set("overview", overviewPage);
  drawBar(pages.has(route.page) ? route.page : "inbox");
  show(pages.get(route.page) ?? inboxPage, route.query);
}

/** Another tab may sign someone else in. The page must never name one person while it acts as another. */
async function checkIdentity() {
  const me = await get("me");
  if (JSON.stringify(me) === JSON.stringify(session.me)) return;
  const graphs = (await get("graphs")).items;
  Object.assign(session, { me, graphs });
  showRoute();
}

function watchIdentity(complaint) {
  const signedIn = new AbortController();
  whenSignedOut((problem) => {
    if (signedIn.signal.aborted) return;
    signedIn.abort();
    session.me = null;
    drawBar();
    show(signInPage, { takesToken: problem.reason === "token", complaint, done: () => watchIdentity() });
  });
  addEventListener("focus", keepFresh(checkIdentity, signedIn.signal, 5), { signal: signedIn.signal });
}

async function begin() {
  const { token } = currentRoute();
  let complaint;
  if (token !== null) {
    history.replaceState(null, "", location.pathname + location.search);
    await post("session", { token }).catch(() => (complaint = "That link is out of date. Use the newest one."));
  }
  addEventListener("hashchange", showRoute);
  watchIdentity(complaint);
}

begin();
