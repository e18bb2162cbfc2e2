// Errors by cause, and the latest requests that failed.

import { button, make, table } from "./dom.js";
import { clock, number, sum } from "./format.js";
import { idButton } from "./lookup.js";
import { legend, Span } from "./plots.js";

const COLOURS = 7;
const FAILURES_SHOWN = 10;

export function failures(state, past, expanded) {
  const all = state.failures;
  const shown = expanded.has("failures") ? all : all.slice(0, FAILURES_SHOWN);
  return make(
    "section.card",
    make("h2", "Errors"),
    past.errors.some((sample) => Object.keys(sample).length) && plot(past),
    all.length ? table(["Time", "Outcome", "Request", "Id"], shown.map(row)) : make("p.quiet", "None."),
    shown.length < all.length && button(`Show ${all.length}`, "expand", "failures", "Show more errors"),
  );
}

function plot(past) {
  const span = new Span(past);
  const bars = span.split(past.errors);
  const causes = [...new Set(past.errors.flatMap(Object.keys))].sort();
  const counts = causes.map((cause) => bars.map((some) => sum(some.map((sample) => sample[cause] ?? 0))));
  const below = (level, at) => sum(counts.slice(0, level).map((one) => one[at]));
  const peak = Math.max(...bars.map((_, at) => below(causes.length, at)));
  const colour = (level) => `cause-${level % COLOURS}`;
  const layers = causes.map((_, level) => [
    colour(level), bars.map((_, at) => [below(level, at) / peak, below(level + 1, at) / peak]),
  ]);
  const describe = (at) =>
    causes.flatMap((cause, level) => (counts[level][at] ? `${cause} ${number(counts[level][at])}` : [])).join(", ") || "none";
  const key = causes.map((cause, level) => [colour(level), `${cause} ${number(sum(counts[level]))}`]);
  return make("figure", span.draw("errors", layers, describe), span.axis(), legend(key));
}

function row(failure) {
  return [
    `${failure.time} ${failure.request_id}`,
    clock(failure.time),
    make(failure.status >= 500 ? "span.bad" : "span.warn", `${failure.status} ${failure.outcome}`),
    [`${failure.method} ${failure.path}`, make("div.quiet", failure.detail)],
    idButton(failure.request_id),
  ];
}
