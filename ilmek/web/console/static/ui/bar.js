// The bar at the top: where one can go, and who is signed in.

import { remove } from "../lib/api.js";
import { button, h, update } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { session } from "../lib/session.js";
import { openStart } from "../pages/start.js";
import { notify } from "./page.js";

const signOut = () =>
  remove("session").then(
    () => location.reload(),
    (problem) => notify(problem.message),
  );

export function drawBar(page) {
  const { me, graphs } = session;
  const section = page === "thread" ? "threads" : page;
  const link = (to, text) => h("a", { href: href(to), "aria-current": to === section ? "page" : null }, text);
  const canStart = graphs.length > 0;
  update(
    document.getElementById("bar"),
    h("span.brand", h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), "ilmek"),
    me && [
      h(
        "nav",
        { "aria-label": "Pages" },
        link("inbox", "Inbox"),
        (me.operator || canStart) && link("threads", me.operator ? "Threads" : "My requests"),
        me.operator && link("overview", "Overview"),
      ),
      canStart && button(me.operator ? "Start a run" : "New request", () => openStart(), ".start"),
      h(
        "span.me",
        h("span.who", { title: [me.id, ...me.groups].join(", ") }, h("span.unseen", "Signed in as "), me.id),
        me.session && button("Sign out", signOut, ".quiet"),
      ),
    ],
  );
}
