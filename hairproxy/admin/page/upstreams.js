// A card for each upstream: its verdict, its workers, its GPU time and its plots.

import { button, make } from "./dom.js";
import { counted, duration, number, percent, sum } from "./format.js";
import { figure, legend, Span, timeline } from "./plots.js";

const WORKERS_SHOWN = 12;
const LEVELS = ["bad", "warn", "good"];
const CAUSES = {
  computing: "computing", running: "still running", loading: "loading models", transfer: "transfer", idle: "idle",
};

export function upstreams(state, past, expanded) {
  const span = new Span(past);
  // The order is fixed, so that no button moves away from under the pointer.
  const ordered = state.upstreams.toSorted((one, other) => !one.gpu_time - !other.gpu_time);
  return ordered.map((one) => card(one, past.upstreams[one.name] ?? {}, span, expanded));
}

function card(upstream, series, span, expanded) {
  const { name, verdict, workers, recent } = upstream;
  const shown = expanded.has(`workers ${name}`) ? workers : fewWorkers(workers);
  const wait = upstream.gpu_time && recent.mean_wait_seconds !== null && `, mean wait ${duration(recent.mean_wait_seconds)}`;
  const figures = `Last 5 minutes: ${counted(recent.requests, "request")}, ${number(recent.failed)} failed${wait || ""}`;
  const key = ["busy", "idle", "out", "checking", "drained"].map((kind) => [kind, kind]);
  return make(
    "section.card.upstream", { "data-key": name, id: `upstream-${name}` },
    make("div.heading", make("h2", name), make("span.quiet", figures)),
    make(`p.verdict.${verdict.level}`, verdict.text),
    make("div", shown.map((one) => workerRow(one, timeline(span, `${name} ${one.url}`, series.workers?.[one.url])))),
    workers.length > 0 && make("div.worker.key", legend(key), span.axis()),
    shown.length < workers.length &&
      button(`Show all ${number(workers.length)}`, "expand", `workers ${name}`, `Show all workers of ${name}`),
    upstream.gpu_time && gpuTime(upstream.gpu_time),
    make("div.plots", plots(upstream, series, span)),
  );
}

// Of many workers, those in trouble.
function fewWorkers(workers) {
  if (workers.length <= WORKERS_SHOWN) return workers;
  const rank = (worker) => LEVELS.indexOf(worker.level);
  return workers.toSorted((one, other) => rank(one) - rank(other)).slice(0, WORKERS_SHOWN);
}

function workerRow(worker, plot) {
  const { url, condition, level, loaded, models, slots } = worker;
  const jobs = worker.jobs.map((job) =>
    make("span", { "data-key": job.request_id }, make("code", job.request_id), ` for ${duration(job.age_seconds)}`));
  const notes = [
    worker.reason,
    slots > 1 && `${worker.running} of ${slots} slots`,
    loaded.length > 0 && `model ${loaded.join(" + ")}`,
    models && `has ${models.toSorted().slice(0, 4).join(", ")}${models.length > 4 ? ", …" : ""}`,
  ].filter(Boolean).join(" · ");
  return make(
    "div.worker", { "data-key": url },
    make(
      "div",
      make(`b.${condition === "busy" ? "busy" : level}`, condition), make("span.url", url),
      make("div.notes.quiet", make("span", notes), jobs),
    ),
    plot,
    make(
      "div.buttons",
      worker.drained ? button("Resume", "resume", url) : button("Drain", "drain", url),
      worker.state === "stuck" && button("Free", "free", url, `Free the stuck slots of ${url}`),
    ),
  );
}

function gpuTime({ seconds, advice }) {
  const whole = sum(Object.values(seconds));
  if (!whole) return null;
  const causes = Object.keys(CAUSES).filter((cause) => cause !== "running" || seconds.running);
  let edge = 0;
  const parts = causes.map((cause) => make(`path.${cause}`, { d: `M${edge} 0V1H${(edge += seconds[cause] / whole)}V0z` }));
  return make(
    "div.gpu-time",
    make("h3", "GPU time, last 5 minutes"),
    make("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true }, parts),
    legend(causes.map((cause) => [cause, `${CAUSES[cause]} ${percent(seconds[cause] / whole)}`])),
    advice.map((text) => make("p", text)),
  );
}

function plots({ name, gpu_time: capped }, series, span) {
  const bars = (key, join) => span.split(series[key]).map((some, at) => (some.length ? join(some, at) : null));
  // A sample counts for as many requests as it had.
  const means = (key, weightKey) => {
    const weights = span.split(series[weightKey]);
    return bars(key, (some, at) =>
      (sum(weights[at]) ? sum(some.map((value, n) => value * weights[at][n])) / sum(weights[at]) : null));
  };
  const plot = (title, ...rest) => figure(span, `${name} ${title}`, title, ...rest);
  return [
    capped && plot("Queue length", bars("queue", (some) => Math.max(...some)), number),
    capped && plot("Mean wait", means("wait_seconds", "waits"), duration, 0.5),
    plot("Time on a worker", means("job_seconds", "per_minute"), duration),
    plot("Throughput", bars("per_minute", (some) => sum(some) / some.length), (value) => `${number(value)}/min`),
  ];
}
