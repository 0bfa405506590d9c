// A question that must be settled before the page goes on. The browser keeps the focus inside, and gives it back.

import { button, h, newId } from "../lib/dom.js";
import { form } from "../forms/form.js";

/** `content` is given `close()`, and `back()`, which makes a button that closes it. */
export function openDialog(title, content, backLabel = "Close") {
  const id = newId();
  const dialog = h("dialog", { "aria-labelledby": id, onclose: () => dialog.remove() }, h("h2", { id }, title));
  const close = () => dialog.close();
  dialog.append(h("div.stack", content({ close, back: () => button(backLabel, close) })));
  document.body.append(dialog);
  dialog.showModal();
}

/** Asks before `send`. With no field to fill in, the focus starts on the way out. */
export function askFirst({ title, text, field, label, isGrave = false, canRepeat, send }) {
  const content = ({ close, back }) => {
    const wayOut = Object.assign(back(), { autofocus: !field });
    const submit = async (value, key) => {
      await send(value, key);
      close();
    };
    const choices = [{ label, look: isGrave ? ".danger" : ".primary" }];
    return [
      [text].flat().map((line) => line && h("p", line)),
      form({ field, choices, send: submit, beside: wayOut, canRepeat }).element,
    ];
  };
  openDialog(title, content, "Go back");
}
