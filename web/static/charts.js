// The last ten minutes as charts, with a mark wherever a plan changed.

import { boardColour, byId, dot, duration, fill, html, modelColour, percent, svg } from "./dom.js";

export const SPAN_S = 600;

// A node that has only just started gets a shorter span, which grows in these steps.
const SPAN_STEP_S = 60;
// A line is broken where samples are missing for longer than this.
const MAX_GAP_S = 7;
const MAX_LISTED_CHANGES = 4;
const CHARTS = [
  { title: "Rate", unit: "frames/s", of: "models", key: "fps" },
  { title: "Latency", unit: "ms", of: "models", key: "latency_ms" },
  { title: "Link", unit: "Mbit/s", of: "boards", key: "link_mbps" },
  { title: "Temperature", unit: "°C", of: "boards", key: "temperature_c", lowest: 20 },
  { title: "Clock", unit: "MHz", of: "boards", key: "clock_mhz" },
  { title: "Power", unit: "W", of: "boards", key: "power_w" },
];

let drawn = null;

export function showHistory({ status, changes }, samples) {
  if (!samples.length || drawn === samples.at(-1)) return;
  drawn = samples.at(-1);
  const endS = drawn.at_s;
  const spanS = SPAN_STEP_S * Math.max(1, Math.ceil((endS - samples[0].at_s) / SPAN_STEP_S));
  const frame = { status, changes, spanS, x: (atS) => Math.min(1, 1 - (endS - atS) / spanS) };
  fill(byId("charts"), CHARTS.map((chart) => card(chart, seriesOf(chart, samples), frame)));
  fill(byId("changes"), changes.length > 0 && changeList(changes, endS, status));
}

/** By the name of a board or model, its [time, value] pairs. */
function seriesOf({ of, key }, samples) {
  const series = new Map();
  for (const sample of samples) {
    for (const [name, values] of Object.entries(sample[of])) {
      if (values[key] === null) continue;
      if (!series.has(name)) series.set(name, []);
      series.get(name).push([sample.at_s, values[key]]);
    }
  }
  return series;
}

function card(chart, series, { status, changes, spanS, x }) {
  if (!series.size) return null;
  const limit = chart.key === "temperature_c" ? status.temperature_limit_c : null;
  const values = [...series.values()].flat().map(([, value]) => value);
  const ticks = ticksFor(chart.lowest ?? 0, Math.max(limit ?? 0, ...values));
  const y = (value) => 1 - (Math.max(value, ticks[0]) - ticks[0]) / (ticks.at(-1) - ticks[0]);
  const colour = chart.of === "boards" ? boardColour : modelColour;
  const across = (kind, at) => svg("line", { class: kind, x1: 0, x2: "100%", y1: at, y2: at });
  const mark = (at) => svg("line", { class: "change", x1: at, x2: at, y1: "100%", y2: "107%" });
  const lines = [...series].map(([name, points]) =>
    svg("path", { d: trace(points, x, y), stroke: colour(name) }),
  );
  const plot = svg(
    "svg",
    { class: "plot", role: "img", "aria-label": `${chart.title} over time` },
    ticks.map((tick) => across("grid", percent(y(tick)))),
    ticks.map((tick) => svg("text", { x: -8, y: percent(y(tick)) }, String(tick))),
    changes.filter(({ at_s }) => x(at_s) >= 0).map(({ at_s }) => mark(percent(x(at_s)))),
    limit && across("limit", percent(y(limit))),
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, lines),
  );
  const isNamed = chart.of === "boards" || series.size > 1;
  const legend = isNamed ? [...series.keys()].map((name) => html("li", dot(colour(name)), name)) : [];
  return html(
    "article.card.chart",
    html(
      "div.heading",
      html("h3", chart.title, " ", html("span.quiet", chart.unit)),
      html("ul.legend", legend),
    ),
    plot,
    html("p.axis", html("span", `${duration(spanS)} ago`), html("span", "now")),
  );
}

/** Round values, evenly spaced, from `lowest` to at least `highest`. */
function ticksFor(lowest, highest) {
  const least = Math.max(highest - lowest, 1) / 4;
  const magnitude = 10 ** Math.floor(Math.log10(least));
  const step = magnitude * [1, 2, 5, 10].find((multiple) => multiple * magnitude >= least);
  const count = Math.max(2, Math.ceil((highest - lowest) / step));
  return Array.from({ length: count + 1 }, (_, i) => Number((lowest + i * step).toFixed(1)));
}

function trace(points, x, y) {
  const steps = points.map(([atS, value], index) => {
    const place = `${x(atS).toFixed(4)} ${y(value).toFixed(4)}`;
    return index && atS - points[index - 1][0] <= MAX_GAP_S ? `L${place}` : `M${place}h0`;
  });
  return steps.join("");
}

function changeList(changes, nowS, { models }) {
  const hasSeveral = Object.keys(models).length > 1;
  const item = ({ at_s: atS, model, text }) =>
    html(
      "li",
      html("span.quiet", `${duration(Math.max(0, nowS - atS))} ago`),
      html("span", hasSeveral && `${model}: `, text),
    );
  return html(
    "article.card.changes",
    html("h3", "Changes of plan ", html("span.quiet", "the ticks under each chart")),
    html("ol", changes.slice(-MAX_LISTED_CHANGES).reverse().map(item)),
  );
}
