// Series over time, as bars. The newest sample is at the right edge.

import { make } from "./dom.js";
import { clock, percent, sum } from "./format.js";

const FEWEST_SAMPLES = 12;
// With more samples than this, a bar stands for several.
const MOST_BARS = 120;
const MARKS = { x: "out", "?": "checking", "-": "drained" };

// The name of the plot under the pointer, and how far along it the pointer is.
let pointed = null;

// Returns whether that changes anything.
export function point(event) {
  const plot = event.type === "pointerout" ? null : event.target.closest("[data-plot]");
  if (event.type === "pointerout" && event.pointerType === "touch") return false;
  const [before, box] = [pointed, plot?.getBoundingClientRect()];
  pointed = plot && { name: plot.dataset.plot, along: (event.clientX - box.left) / box.width };
  return Boolean(before || pointed);
}

// The stretch of time that every plot covers: as much as there is, so that a young one is legible.
export class Span {
  constructor(past) {
    const samples = Math.max(past.times.length, FEWEST_SAMPLES);
    this.perBar = Math.ceil(samples / MOST_BARS);
    this.bars = Math.ceil(samples / this.perBar);
    this.barSeconds = this.perBar * past.sample_seconds;
    this.end = past.times.at(-1) ?? Date.now() / 1000;
  }

  // The samples of each bar.
  split(series = []) {
    return Array.from({ length: this.bars }, (_, at) => {
      const end = series.length - (this.bars - 1 - at) * this.perBar;
      return [...series.slice(Math.max(end - this.perBar, 0), Math.max(end, 0))];
    });
  }

  timeAt(edge) {
    return clock(this.end - (this.bars - edge) * this.barSeconds);
  }

  axis() {
    return make("div.axis", [0, 0.5, 1].map((part) => make("span", this.timeAt(part * this.bars))));
  }

  // Each layer is a class, and for each bar its bottom and top between 0 and 1.
  draw(name, layers, describe) {
    const bar = ([from, to], at) => (to > from ? `M${at} ${1 - from}h1V${1 - to}h-1z` : "");
    const paths = layers.map(([kind, bars]) => make(`path.${kind}`, { d: bars.map(bar).join("") }));
    let tip = null;
    if (pointed?.name === name) {
      const at = Math.min(Math.max(Math.floor(pointed.along * this.bars), 0), this.bars - 1);
      paths.push(make("path.cursor", { d: bar([0, 1], at) }));
      const side = at < this.bars / 2 ? "right" : "left";
      tip = make(`span.tip.${side}`, `${this.timeAt(at + 1)} · ${describe(at) ?? "no data"}`);
    }
    const frame = { viewBox: `0 0 ${this.bars} 1`, preserveAspectRatio: "none", "aria-hidden": true };
    return make("div.plot", { "data-plot": name }, make("svg", frame, paths), tip);
  }
}

// `values` has one for each bar, or null. The scale reaches `least`, so that noise stays small.
export function figure(span, name, title, values, format, least = 0) {
  const peak = Math.max(0, ...values);
  const bars = values.map((value) => [0, peak && (0.95 * value) / Math.max(peak, least)]);
  const plot = span.draw(name, [["busy", bars]], (at) => (values[at] === null ? null : format(values[at])));
  const known = values.some((value) => value !== null);
  const caption = make("figcaption", title, make("b", known ? `peak ${format(peak)}` : "no data"));
  return make("figure", caption, plot, span.axis());
}

// `marks` has a character for each sample: one of MARKS, or a digit for how busy the worker was.
export function timeline(span, name, marks) {
  const bars = span.split(marks).map((some) => {
    const mark = Object.keys(MARKS).find((one) => some.includes(one));
    if (mark || !some.length) return { kind: MARKS[mark] };
    return { kind: "idle", busy: sum(some.map(Number)) / some.length / 9 };
  });
  const whole = (kind) => [kind, bars.map((bar) => [0, Number(bar.kind === kind)])];
  const layers = [...["idle", ...Object.values(MARKS)].map(whole), ["busy", bars.map((bar) => [0, bar.busy])]];
  const describe = (at) => (bars[at].kind === "idle" ? `${percent(bars[at].busy)} busy` : bars[at].kind);
  return span.draw(name, layers, describe);
}

// Each item is a class and its label.
export function legend(items) {
  return make("p.legend", items.map(([kind, label]) => make("span", make(`i.${kind}`), label)));
}
