// Keeps the page up to date, and says so when it is not.

import { act, isAction } from "./actions.js";
import { button, byId, make, show } from "./dom.js";
import { failures } from "./failures.js";
import { clock, sum } from "./format.js";
import { lookUp } from "./lookup.js";
import { point } from "./plots.js";
import { call, session, signedIn, signIn, signInFromLink, signOut } from "./session.js";
import { headline, problems, tiles } from "./summary.js";
import { upstreams } from "./upstreams.js";
import { fetchUsage, usage } from "./usage.js";
import { waiting } from "./waiting.js";

const STATE_MS = 1000;
const HISTORY_MS = 5000;
const USAGE_MS = 10000;
// How late an answer may be before the page says that it is not live.
const LATE_MS = 3000;
const NOTICE_MS = 5000;

// All that the page knows. A sign-in or a sign-out starts it afresh.
const blank = () => ({ began: Date.now(), pastAt: 0, usageAt: 0, asked: 0, shown: 0, expanded: new Set() });
let known = blank();

// A long queue and many workers cost the gateway more to describe, so it is asked less often.
function pause() {
  const { queue, upstreams = [] } = known.state ?? {};
  const cost = (queue?.length ?? 0) / 3000 + sum(upstreams.map((one) => one.workers.length)) / 500;
  return STATE_MS * Math.min(Math.max(cost, 1), 10);
}

async function refresh() {
  const into = known;
  const turn = ++into.asked;
  try {
    if (Date.now() - into.pastAt > HISTORY_MS) {
      into.past = await call(`history?seconds=${byId("range").value}`);
      into.pastAt = Date.now();
    }
    const state = await call("state");
    // An answer that was overtaken would bring back what a button has just changed.
    if (turn > into.shown) Object.assign(into, { state, stateAt: Date.now(), shown: turn, trouble: null });
    if (Date.now() - into.usageAt > USAGE_MS) refreshUsage(into);
  } catch (error) {
    into.trouble = error.message;
  }
  draw();
}

async function refreshUsage(into) {
  into.usageAt = Infinity;
  into.usage = await fetchUsage(into.usage);
  into.usageAt = Date.now();
  draw();
}

function draw() {
  const { state, past, expanded } = known;
  byId("login").hidden = signedIn();
  byId("controls").hidden = !signedIn();
  byId("main").hidden = !state;
  show(byId("problems"), state && problems(state, expanded));
  show(byId("tiles"), state && tiles(state));
  show(byId("upstreams"), state && upstreams(state, past, expanded));
  show(byId("waiting"), state && waiting(state, expanded));
  show(byId("usage"), known.usage && usage(known.usage));
  show(byId("failures"), state && failures(state, past, expanded));
  drawBanners();
}

function drawBanners() {
  const { state, stateAt, trouble, notice } = known;
  const age = Date.now() - (stateAt ?? known.began);
  const stale = signedIn() && (Boolean(trouble) || age > pause() + LATE_MS);
  const noticed = notice && (notice.level !== "good" || Date.now() - notice.at < NOTICE_MS);
  show(
    byId("banners"),
    stale && make(
      "p.bad", { "data-key": "stale" }, `Not live: ${trouble ?? "waiting for the gateway"}. `,
      state && make("span", { "aria-live": "off" }, `What you see is ${Math.round(age / 1000)} s old.`),
    ),
    noticed && make(`p.${notice.level}`, notice.text, notice.level === "bad" && button("Dismiss", "dismiss", "", "Dismiss")),
  );
  document.body.classList.toggle("stale", stale);
  byId("status").textContent = state && !stale ? `live, ${clock(stateAt / 1000)}` : "";
  const news = stale ? "Not live" : state?.problems.length && headline(state);
  // A hidden tab is not kept up to date.
  document.title = news && !document.hidden ? `${news} · hairproxy` : "hairproxy";
}

function tell(level, text) {
  known.notice = { level, text, at: Date.now() };
  drawBanners();
}

async function find(id) {
  const into = known;
  into.wanted = id;
  const found = await lookUp(id);
  if (into === known && into.wanted === id) show(byId("found"), found);
}

async function clicked(event) {
  const { action, target } = event.target.closest("[data-action]")?.dataset ?? {};
  if (!action || event.detail > 1) return;
  if (isAction(action)) {
    await act(action, target, tell);
    if (known.wanted) find(known.wanted);
    if (signedIn()) refresh();
  } else if (action === "lookup") {
    byId("wanted").value = target;
    byId("wanted").focus();
    find(target);
  } else {
    if (action === "expand") known.expanded.add(target);
    if (action === "dismiss") known.notice = null;
    draw();
  }
}

async function poll() {
  try {
    if (signedIn() && !document.hidden) await refresh();
  } finally {
    setTimeout(poll, pause());
  }
}

let drawing = 0;
function pointed(event) {
  if (!point(event)) return;
  cancelAnimationFrame(drawing);
  drawing = requestAnimationFrame(draw);
}

session.addEventListener("change", (event) => {
  known = blank();
  byId("refusal").textContent = event.detail;
  byId("token").value = byId("wanted").value = "";
  show(byId("found"));
  draw();
  if (signedIn()) refresh();
});
byId("login").onsubmit = (event) => {
  event.preventDefault();
  signIn(byId("token").value.trim());
};
byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  find(byId("wanted").value.trim());
};
byId("sign-out").onclick = () => signOut("");
byId("range").onchange = () => {
  known.pastAt = 0;
  refresh();
};
document.addEventListener("click", clicked);
for (const kind of ["pointermove", "pointerdown", "pointerout"]) document.addEventListener(kind, pointed);
document.addEventListener("visibilitychange", () => (signedIn() && !document.hidden ? refresh() : drawBanners()));
window.addEventListener("hashchange", signInFromLink);
setInterval(drawBanners, STATE_MS);
signInFromLink();
draw();
poll();
