// Who is waiting, and the open jobs.

import { button, make, table } from "./dom.js";
import { duration, number, sum } from "./format.js";
import { idButton } from "./lookup.js";

const JOBS_SHOWN = 10;

export function waiting(state, expanded) {
  const unlisted = state.queue.length - sum(state.waiting.map((row) => row.count));
  return make(
    "section.card",
    make("h2", "Who is waiting"),
    make("div", state.waiting.length ? table(["Caller", "Upstream", "Waiting", "Oldest", "Held back"], state.waiting.map(callerRow)) : make("p.quiet", "Nobody.")),
    state.waiting.length >= 50 && unlisted > 0 && make("p.quiet", `Other callers have ${number(unlisted)} more.`),
    state.open_jobs?.oldest.length > 0 && jobs(state.open_jobs, expanded),
  );
}

function callerRow({ caller, address, upstream, count, oldest_seconds: oldest, held, reason }) {
  return [
    `${caller} ${address} ${upstream}`,
    [make("span", caller), address && make("span.quiet", ` at ${address}`)],
    upstream ?? "no route",
    number(count),
    duration(oldest),
    held > 0 && `${number(held)}: ${reason ?? "to be tried again"}`,
  ];
}

function jobs({ oldest, queued, running }, expanded) {
  const shown = expanded.has("jobs") ? oldest : oldest.slice(0, JOBS_SHOWN);
  const rows = shown.map((job) => [
    job.job_id,
    idButton(job.job_id),
    job.caller,
    job.route,
    job.worker ? `running on ${job.worker}` : job.status,
    duration(job.age_seconds),
    button("Cancel", "cancel", job.job_id, `Cancel job ${job.job_id}`),
  ]);
  const unlisted = queued + running - shown.length;
  return make(
    "div", { "data-key": "jobs" },
    make("h3", "Open jobs"),
    table(["Job", "Caller", "Route", "Status", "Age", ""], rows),
    unlisted > 0 && make(
      "p.quiet", `${number(unlisted)} more. Look up a job to cancel it. `,
      shown.length < oldest.length && button(`Show ${oldest.length}`, "expand", "jobs", "Show more jobs"),
    ),
  );
}
