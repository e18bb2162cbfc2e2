// The buttons that change something in the gateway.

import { counted } from "./format.js";
import { call, NoAnswer } from "./session.js";

// After a click the page changes, so a second one would land on something else.
const PAUSE_MS = 600;

const ACTIONS = {
  drain: { argument: "worker", name: "Draining", done: (url) => `${url} takes no new work.` },
  resume: { argument: "worker", name: "Resuming", done: (url) => `${url} is no longer drained.` },
  free: {
    argument: "worker",
    name: "Freeing",
    question: (url) => `Free the stuck slots of ${url}? If it is still working, it will get more than its cap.`,
    done: (url, answer) => `Freed ${counted(answer.freed, "slot")} of ${url}.`,
  },
  cancel: {
    argument: "job",
    name: "Cancelling job",
    question: (job) => `Cancel job ${job}?`,
    done: (job) => `Job ${job} is cancelled.`,
  },
};

export const isAction = (name) => name in ACTIONS;

// `tell(level, text)` shows how it went.
export async function act(name, target, tell) {
  const action = ACTIONS[name];
  const marks = document.body.classList;
  if (marks.contains("acting") || (action.question && !confirm(action.question(target)))) return;
  marks.add("acting");
  tell("unknown", `${action.name} ${target}…`);
  try {
    tell("good", action.done(target, await call(name, { [action.argument]: target })));
  } catch (error) {
    const doubt = error instanceof NoAnswer ? " Check its state once the gateway is back." : "";
    tell("bad", `${action.name} ${target} failed: ${error.message}.${doubt}`);
  }
  setTimeout(() => marks.remove("acting"), PAUSE_MS);
}
