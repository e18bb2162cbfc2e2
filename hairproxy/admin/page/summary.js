// The top of the page: what is wrong, and a few totals.

import { button, make } from "./dom.js";
import { bytes, counted, duration, number, sum } from "./format.js";

const PROBLEMS_SHOWN = 8;
const WORDS = { bad: "Fault", warn: "Warning" };

export function headline(state) {
  const count = (level) => state.problems.filter((one) => one.level === level).length;
  const counts = [count("bad") && counted(count("bad"), "fault"), count("warn") && counted(count("warn"), "warning")];
  return counts.filter(Boolean).join(" and ") || "No problem found";
}

export function problems(state, expanded) {
  const all = state.problems;
  const shown = expanded.has("problems") ? all : all.slice(0, PROBLEMS_SHOWN);
  const unknown = state.upstreams.filter((one) => one.verdict.level === "unknown").map((one) => one.name);
  return make(
    `section.card.summary.${all[0]?.level ?? (unknown.length === state.upstreams.length ? "unknown" : "good")}`,
    make("h2", headline(state)),
    make("ul", shown.map(problem)),
    shown.length < all.length && button(`Show all ${all.length}`, "expand", "problems", "Show all problems"),
    unknown.length > 0 && make("p.quiet", `Not known, for want of a health check or a recent request: ${unknown.join(", ")}.`),
  );
}

function problem({ level, upstream, worker, text }) {
  const link = upstream && [make("a", { href: `#upstream-${encodeURIComponent(upstream)}` }, upstream), ": "];
  const key = { "data-key": `${upstream} ${worker}` };
  return make("li", key, make(`b.${level}`, WORDS[level]), make("span", link, text));
}

export function tiles(state) {
  const tile = (title, value, note) => make("div.card", make("span.quiet", title), make("b", value), note);
  const { storage, open_jobs: jobs, waiting } = state;
  const workers = state.upstreams.flatMap((one) => one.workers);
  const well = workers.filter((one) => one.takes_work && one.condition !== "failing");
  const oldest = Math.max(0, ...state.upstreams.map((one) => one.oldest_wait_seconds));
  const recent = (key) => sum(state.upstreams.map((one) => one.recent[key]));
  const free = storage.free_bytes === null ? "" : `, ${bytes(storage.free_bytes)} free`;
  return [
    tile("Workers in service", `${number(well.length)} of ${number(workers.length)}`, `${number(workers.filter((one) => one.running).length)} busy`),
    tile("Waiting", number(state.queue.length), waiting.length > 0 && [
      make("a", { href: "#waiting" }, "by caller"), oldest > 0 && `; oldest ${duration(oldest)}`,
    ]),
    tile("Last 5 minutes", counted(recent("requests"), "request"), `${number(recent("failed"))} failed`),
    jobs && tile("Jobs", `${number(jobs.queued + jobs.running)} open`, `${number(jobs.running)} running`),
    tile("Images", bytes(storage.used_bytes), `${counted(storage.images, "file")}${free}`),
    state.redis && tile("Instances", state.redis === "up" ? number(state.instances) : "not known", `Redis is ${state.redis}`),
  ];
}
