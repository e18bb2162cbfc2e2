"use strict";

const STATE_MS = 1000;
const VERDICT_SECONDS = 300;
const ERROR_COLOURS = ["#c42b2b", "#d9822b", "#7b4bc4", "#2f8f9d", "#b5488f", "#7a7f2a", "#6b7280"];
const MARKS = { x: "--bad", "?": "--warn", "-": "--quiet" };
const PLOTS = [
  ["queue", "Queue length", (value) => String(Math.round(value))],
  ["wait_seconds", "Wait", seconds],
  ["job_seconds", "Job time", seconds],
  ["per_minute", "Throughput", (value) => `${Math.round(value)}/min`],
];

const byId = (id) => document.getElementById(id);
let past = null;
let pastFetched = 0;
let notice = { text: "", until: 0 };

// Strings become text nodes, so nothing that a client sent is ever read as markup.
function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Keeps each item's node between updates, so that a click is not lost to a redraw.
function reconcile(parent, items, keyOf, create, update) {
  const known = new Map([...parent.children].map((node) => [node.dataset.key, node]));
  const nodes = items.map((item) => known.get(keyOf(item)) || create(item));
  if (nodes.length !== known.size || nodes.some((node, at) => parent.children[at] !== node)) {
    parent.replaceChildren(...nodes);
  }
  items.forEach((item, at) => {
    nodes[at].dataset.key = keyOf(item);
    update(nodes[at], item);
  });
}

function seconds(value) {
  return value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`;
}

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
const samplesIn = (span) => span / past.sample_seconds;
const shown = (series) => series.slice(-samplesIn(byId("range").value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : 0);

function swatch(fill, label) {
  const square = make("i");
  square.style.background = fill;
  return make("span", "", square, label);
}

// Calls paint(value, bar) for each sample, the newest at the right edge.
// bar(from, to, fill) takes heights between 0 and 1.
function draw(canvas, values, paint) {
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const step = width / samplesIn(byId("range").value);
  pen.fillStyle = colour("--page");
  pen.fillRect(0, 0, width, height);
  values.forEach((value, at) => {
    const left = Math.floor(width - (values.length - at) * step);
    paint(value, (from, to, fill) => {
      pen.fillStyle = fill;
      pen.fillRect(left, height * (1 - to), Math.ceil(step), height * (to - from));
    });
  });
}

function drawTimeline(canvas, marks) {
  const [idle, busy] = [colour("--idle"), colour("--busy")];
  draw(canvas, shown([...marks]), (mark, bar) => {
    bar(0, 1, mark in MARKS ? colour(MARKS[mark]) : idle);
    if (!(mark in MARKS)) bar(0, mark / 9, busy);
  });
}

function drawPlot(figure, series, title, format) {
  const values = shown(series);
  const peak = Math.max(0, ...values);
  const fill = colour("--busy");
  figure.firstChild.replaceChildren(title, make("b", "", `peak ${format(peak)}`));
  draw(figure.lastChild, values, (value, bar) => value && bar(0, (0.95 * value) / peak, fill));
}

function drawErrors() {
  const samples = shown(past.errors);
  const totals = {};
  for (const [cause, count] of samples.flatMap(Object.entries)) {
    totals[cause] = (totals[cause] || 0) + count;
  }
  const causes = Object.keys(totals).sort();
  const fill = (cause) => ERROR_COLOURS[causes.indexOf(cause) % ERROR_COLOURS.length];
  const peak = Math.max(1, ...samples.map((sample) => sum(Object.values(sample))));
  const legend = causes.flatMap((cause) => [swatch(fill(cause), `${cause} ${totals[cause]}`), " "]);
  const canvas = make("canvas");
  const caption = make("figcaption", "legend", ...(legend.length ? legend : ["None"]));
  byId("errors").replaceChildren(make("figure", "", canvas, caption));
  draw(canvas, samples, (sample, bar) => {
    let level = 0;
    for (const cause of causes.filter((one) => one in sample)) {
      bar(level, (level += sample[cause] / peak), fill(cause));
    }
  });
}

function verdict(upstream, series) {
  const sick = upstream.workers.filter((worker) => ["down", "blamed", "stuck"].includes(worker.state));
  const recent = (values) => (values || []).slice(-samplesIn(VERDICT_SECONDS));
  const marks = Object.values(series.workers || {}).flatMap((line) => [...recent(line)]);
  const load = mean(marks.filter((mark) => !(mark in MARKS)).map((mark) => mark / 9));
  const wait = mean(recent(series.wait_seconds).filter((value) => value !== null));
  const figures = `${Math.round(load * 100)}% busy, mean wait ${seconds(wait)} in the last 5 minutes`;
  if (sick.length) {
    return ["bad", `${sick.length} of ${upstream.workers.length} workers out; ${figures}.`];
  }
  if (upstream.per_worker_concurrency === null) return ["good", "No worker is out."];
  if (load > 0.8 && wait > (upstream.job_seconds || 0) / 2) {
    return ["warn", `Another GPU is needed: ${figures}.`];
  }
  return ["good", `Enough capacity: ${figures}.`];
}

function createWorker(worker) {
  const button = make("button");
  button.onclick = () =>
    call(`api/${button.value}`, { worker: worker.url }).then(refresh, (error) => {
      notice = { text: error.message, until: Date.now() + 5000 };
    });
  return make("div", "worker", make("div"), make("canvas"), button);
}

function updateWorker(node, worker, marks) {
  const [about, canvas, button] = node.children;
  const jobs = worker.jobs.map((job) => `${job.request_id} for ${seconds(job.age_seconds)}`);
  const notes = [worker.reason, ...jobs].filter(Boolean).join("; ") || "no job";
  about.replaceChildren(make("b", worker.state, worker.state), worker.url, make("div", "quiet", notes));
  button.value = worker.drained ? "resume" : "drain";
  button.textContent = worker.drained ? "Resume" : "Drain";
  drawTimeline(canvas, marks || "");
}

function createUpstream(upstream) {
  const key = Object.entries({ busy: "--busy", idle: "--idle", down: "--bad", checking: "--warn", drained: "--quiet" });
  const figures = PLOTS.map(() => make("figure", "", make("figcaption"), make("canvas")));
  return make(
    "section", "card",
    make("h2", "", upstream.name), make("p"), make("div"),
    make("p", "key quiet", ...key.map(([label, name]) => swatch(`var(${name})`, label))),
    make("div", "plots", ...figures),
  );
}

function updateUpstream(node, upstream) {
  const [, summary, workers, , plots] = node.children;
  const series = past.upstreams[upstream.name] || {};
  const [level, text] = verdict(upstream, series);
  summary.className = `verdict ${level}`;
  summary.textContent = text;
  reconcile(workers, upstream.workers, (worker) => worker.url, createWorker, (row, worker) =>
    updateWorker(row, worker, series.workers?.[worker.url]));
  PLOTS.forEach(([key, ...rest], at) => drawPlot(plots.children[at], series[key] || [], ...rest));
}

function tiles(state) {
  const tile = (title, value, note, bad) =>
    make("div", "card", make("span", "quiet", title), make("b", bad ? "bad" : "", value), note);
  const { storage, jobs } = state;
  const open = Object.keys(state.breakers).filter((name) => state.breakers[name] !== "closed");
  const free = storage.trouble || `${storage.images} images, ${bytes(storage.free_bytes || 0)} free`;
  return [
    tile("Waiting", String(state.queue.length), `${bytes(storage.upload_bytes)} of uploads`),
    jobs && tile("Jobs", `${jobs.queued + jobs.running} open`, `${jobs.done} done, ${jobs.failed} failed`),
    tile("Disk", bytes(storage.used_bytes), free, storage.trouble),
    tile("Breakers", `${open.length} open`, open.join(", "), open.length),
    state.redis && tile("Instances", String(state.instances), `Redis is ${state.redis}`, state.redis !== "up"),
  ].filter(Boolean);
}

function failureRow(failure) {
  return make(
    "div", "failure",
    make("span", "quiet", new Date(failure.time * 1000).toLocaleTimeString()),
    make("span", failure.status >= 500 ? "bad" : "warn", `${failure.status} ${failure.outcome}`),
    make("span", "", `${failure.method} ${failure.path}`, make("div", "quiet", failure.detail || "")),
    make("code", "", failure.request_id),
  );
}

async function call(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${sessionStorage.token}` },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(5000),
  });
  if (response.status === 401) delete sessionStorage.token;
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

function showStatus(text, bad) {
  byId("status").textContent = text;
  byId("status").className = bad ? "bad" : "";
  byId("login").hidden = Boolean(sessionStorage.token);
  byId("main").hidden = !sessionStorage.token || !past;
}

async function refresh() {
  if (!sessionStorage.token) return showStatus(byId("status").textContent, true);
  try {
    if (!past || Date.now() - pastFetched > past.sample_seconds * 1000) {
      past = await call("api/history");
      pastFetched = Date.now();
    }
    const state = await call("api/state");
    const noticed = Date.now() < notice.until;
    showStatus(noticed ? notice.text : `live, ${new Date().toLocaleTimeString()}`, noticed);
    byId("tiles").replaceChildren(...tiles(state));
    const capped = (upstream) => upstream.per_worker_concurrency !== null;
    state.upstreams.sort((one, other) => capped(other) - capped(one));
    reconcile(byId("upstreams"), state.upstreams, (one) => one.name, createUpstream, updateUpstream);
    drawErrors();
    reconcile(byId("failures"), state.failures, (one) => `${one.time} ${one.request_id}`, failureRow, () => {});
  } catch (error) {
    showStatus(`not live: ${error.message}`, true);
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, STATE_MS);
}

// A fragment is never sent to a server, so a link may carry the token in one.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  sessionStorage.token = linked;
  history.replaceState(null, "", location.pathname);
}
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = byId("token").value.trim();
  byId("token").value = "";
  refresh();
};
byId("range").onchange = refresh;
poll();
