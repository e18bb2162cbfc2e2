// Who used how much: today against their quotas, and the days before.

import { make, table } from "./dom.js";
import { counted, number } from "./format.js";
import { call } from "./session.js";

const DAYS_BEFORE = 6;
const CALLERS_SHOWN = 50;
const DAY_MS = 86400e3;
// Days that are over do not change, and may be long to read.
const EARLIER_KEPT_MS = 600e3;

// `last` is what this returned before.
export async function fetchUsage(last) {
  try {
    const today = await call("usage/today");
    const kept = last?.today?.day === today.day && Date.now() - last.earlier.fetched < EARLIER_KEPT_MS;
    return { today, earlier: kept ? last.earlier : await fetchEarlier(today.day) };
  } catch (error) {
    return { error: error.message };
  }
}

async function fetchEarlier(today) {
  const before = (count) => new Date(Date.parse(today) - count * DAY_MS).toISOString().slice(0, 10);
  const callers = new Map();
  const { usage } = await call(`usage?from=${before(DAYS_BEFORE)}&to=${before(1)}`);
  for (const row of usage) {
    if (!callers.has(row.caller)) callers.set(row.caller, { total: 0 });
    const used = callers.get(row.caller);
    const day = (used[row.day] ??= { gpu_seconds: 0, requests: 0 });
    day.gpu_seconds += row.gpu_seconds;
    day.requests += row.requests;
    used.total += row.gpu_seconds;
  }
  const days = [...new Set(usage.map((row) => row.day))].reverse();
  const heaviest = [...callers.keys()].sort((one, other) => callers.get(other).total - callers.get(one).total);
  return { days, callers, heaviest: heaviest.slice(0, CALLERS_SHOWN), fetched: Date.now() };
}

export function usage({ today, earlier, error }) {
  const content = error ? make("p.bad", `It cannot be read: ${error}.`) : callerTable(today, earlier);
  return make("section.card", make("div.heading", make("h2", "Usage"), make("span.quiet", "GPU seconds, by UTC day")), content);
}

function callerTable(today, { days, callers, heaviest }) {
  const active = new Map(today.callers.map((one) => [one.caller, one]));
  const names = [...new Set([...active.keys(), ...heaviest])].slice(0, CALLERS_SHOWN);
  if (!names.length) return make("p.quiet", "None in the last 7 days.");
  const rows = names.map((name) => [
    name, name, used(active.get(name)), quota(active.get(name)), ...days.map((day) => used(callers.get(name)?.[day])),
  ]);
  return [
    table(["Caller", "Today", "Quota", ...days], rows),
    names.length === CALLERS_SHOWN && make("p.quiet", "These used the most. hairproxy usage lists everyone."),
  ];
}

const gpuSeconds = (value) => `${value < 100 ? value.toFixed(1) : number(value)} s`;

function used(day) {
  const counts = day && [counted(day.requests, "request"), day.images && counted(day.images, "image")];
  return day && [gpuSeconds(day.gpu_seconds), make("div.quiet", counts.filter(Boolean).join(", "))];
}

function quota(today) {
  if (!today) return null;
  const { gpu_seconds: value, gpu_seconds_per_day: max, max_open: open } = today;
  const gauge = { value, max, high: 0.8 * max, optimum: 0, "aria-label": `Quota of ${today.caller}` };
  return [
    max !== null && [
      make("meter", gauge),
      value >= max ? make("b.bad", `${gpuSeconds(max)} used up`) : `${Math.floor((100 * value) / max)}% of ${gpuSeconds(max)}`,
    ],
    open !== null && make("div.quiet", `at most ${number(open)} open`),
  ];
}
