// What can be done to a thread. Each asks first, and says what it will and will not do.

import { h } from "../lib/dom.js";
import { keyName, shortId } from "../lib/words.js";
import { answerForm } from "../forms/answer.js";
import { anyField, buildField } from "../forms/build.js";
import { jsonField } from "../forms/scalars.js";
import { inputFieldOf } from "../pages/start.js";
import { askFirst, openDialog } from "../ui/dialog.js";
import { notify } from "../ui/page.js";
import { readQuestion } from "../ui/question.js";
import { describeCheckpoint } from "./history.js";

const FORK_WARNING =
  "Nothing that has been done is undone. Later steps run again as new, so a payment among them is made again.";

export function threadActions(id, api, onDone) {
  const name = `“${shortId(id)}”`;

  const sending =
    (path, done, bodyOf = () => ({})) =>
    async (value, key) => {
      await api.post(path, bodyOf(value), key);
      notify(done);
      onDone();
    };

  const stop = () =>
    askFirst({
      title: `Stop ${name}?`,
      text: "Steps that are under way finish, its questions close, and it gets to undo its work. It cannot be resumed.",
      label: "Stop it",
      isGrave: true,
      send: sending("/stop", "Asked to stop."),
    });

  const cancel = () =>
    askFirst({
      title: `Cancel ${name}?`,
      text: [
        "It is cut off at once and cannot be resumed. Nothing that it has done is undone.",
        "To let it clean up first, stop it instead.",
      ],
      label: "Cancel it",
      isGrave: true,
      send: sending("/cancel", "Cancelled."),
    });

  const recover = () =>
    askFirst({
      title: `Recover ${name}?`,
      text: "It goes on from where it stopped. Steps that are recorded as done are not repeated; one that failed is tried again.",
      label: "Recover it",
      send: sending("/recover", "It will go on from where it stopped."),
    });

  function signal({ mail }) {
    const [signalName, value] = [
      buildField(
        { type: "string", format: "name" },
        { label: "Signal's name", initial: mail.awaited_signals?.[0].name },
      ),
      anyField("Value", true),
    ];
    askFirst({
      title: `Send a signal to ${name}`,
      text: "A signal is a message that the thread takes when it next asks for one of this name. It cannot be taken back.",
      field: {
        element: h("div.stack", signalName.element, value.element),
        read: () => [signalName.read(), value.read() ?? null],
      },
      label: "Send",
      send: ([to, value], key) =>
        sending(`/signals/${encodeURIComponent(to)}`, "Signal sent.", () => ({ value }))(value, key),
    });
  }

  const setStep = ({ task, key, value: initial }) =>
    askFirst({
      title: `Set the result of “${keyName(key)}”`,
      text: "The thread takes this as what the step gave, and does not run it. Check first what really happened.",
      field: jsonField({
        label: "Result",
        initial,
        hint: 'Written as JSON: "text" in double quotes, or null for no result.',
      }),
      label: "Set the result",
      isGrave: true,
      send: sending("/steps/set", "The result is set. It is used when the thread goes on.", (value) => ({
        task,
        key,
        value,
      })),
    });

  const forgetStep = ({ task, key }) =>
    askFirst({
      title: `Forget “${keyName(key)}”?`,
      text: "Its record is removed, and it runs again when the thread goes on. Whatever it did the first time is not undone.",
      label: "Forget it",
      isGrave: true,
      send: sending("/steps/forget", "Forgotten. It runs again when the thread goes on.", () => ({ task, key })),
    });

  function fork(snapshot, graph) {
    const { checkpoint_id, next, pending } = snapshot;
    const forking = (bodyOf) => sending("/fork", "Forked.", (value) => ({ checkpoint_id, ...bodyOf(value) }));
    const text = [`The thread goes back to this point: ${describeCheckpoint(snapshot)}.`, FORK_WARNING];
    if (pending.length) return forkWithAnswer(pending, text, forking);
    const field = next.length ? undefined : inputFieldOf(graph, true);
    askFirst({
      title: `Fork ${name}?`,
      text,
      field,
      label: "Fork it",
      isGrave: true,
      canRepeat: Boolean(field),
      send: forking((input) => ({ input })),
    });
  }

  function forkWithAnswer(pending, text, forking) {
    openDialog(
      `Fork ${name} with another answer?`,
      ({ close, back }) => {
        const slot = h("div");
        const options = pending.map((pause) => h("option", `${readQuestion(pause)[0]} (${keyName(pause.key)})`));
        const chooser = h("select", { "aria-label": "Question" }, options);
        chooser.onchange = () => {
          const pause = pending[chooser.selectedIndex];
          const send = (answer, key) => forking(() => ({ answers: { [pause.id]: answer } }))(answer, key).then(close);
          const beside = Object.assign(back(), { autofocus: true });
          slot.replaceChildren(answerForm(pause.answer_schema, send, { beside }).element);
        };
        chooser.onchange();
        return [text.map((line) => h("p", line)), pending.length > 1 && chooser, slot];
      },
      "Go back",
    );
  }

  return { stop, cancel, recover, signal, setStep, forgetStep, fork };
}
