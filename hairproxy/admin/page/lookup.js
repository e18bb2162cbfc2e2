// What happened to one request or job.

import { button, make } from "./dom.js";
import { clock, duration } from "./format.js";
import { call } from "./session.js";

// An id stays text that can be selected, with a button beside it.
export const idButton = (id) => make("span.id", make("code", id), button("Look up", "lookup", id));

export async function lookUp(id) {
  try {
    const { found, complete } = await call("lookup", { id });
    return [
      found.map(described),
      !found.length && make("p", "No recent request or job has that id. The log goes back further."),
      !complete && make("p.warn", "Not every instance could be asked."),
      make("p.quiet", `As of ${clock(Date.now() / 1000)}.`),
    ];
  } catch (error) {
    return make("p.bad", `The look-up failed: ${error.message}.`);
  }
}

function outcome({ outcome, status, job, time }) {
  if (!time || job === "cancelled") return ["unknown", outcome];
  if (outcome === "ok" && found.worker_code) return ["warn", `${status}, with the worker's code ${found.worker_code}`];
  if (outcome === "ok" && status >= 400) return ["warn", `${status}, the worker's own answer`];
  return [["ok", "accepted", "preflight"].includes(outcome) ? "good" : "bad", `${status} ${outcome}`];
}

function described(found) {
  const [level, text] = outcome(found);
  const millis = (value) => (value === null ? null : duration(value / 1000));
  const facts = {
    "Request id": found.request_id,
    Job: found.job_id && `${found.job_id}, ${found.job}`,
    Ended: found.time && new Date(found.time).toLocaleString([], { hourCycle: "h23" }),
    Caller: found.caller,
    Address: found.client,
    Upstream: found.upstream,
    Worker: found.worker,
    Attempts: found.attempts,
    Wait: millis(found.queue_wait_ms),
    [found.time ? "Duration" : "So far"]: millis(found.duration_ms),
    Trace: found.trace_id,
    Detail: found.detail,
  };
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  return make(
    "div.found",
    make("p", make(`b.${level}`, text), found.path ? `${found.method} ${found.path}` : found.route),
    make("dl", known.map(([name, value]) => make("div", make("dt", name), make("dd", value)))),
    found.job_id && !found.time && button("Cancel", "cancel", found.job_id, `Cancel job ${found.job_id}`),
  );
}
