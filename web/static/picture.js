// Draws a picture with what a model found in it.

import { html, percent, styled, svg } from "./dom.js";

const BOX_COLOURS = 8;
const MAX_LABELS = 20;
const MAX_LISTED = 6;
const MIN_KEYPOINT_SCORE = 0.5;

const isListOf = (result, key) =>
  Array.isArray(result) && result.every((each) => each?.[key] != null && each.label != null);
const isBoxed = (result) =>
  isListOf(result, "box") && result.every(({ box }) => Array.isArray(box));
// A user's own task may put anything where points are expected.
const pointsIn = (value) => (Array.isArray(value) ? value.filter(Array.isArray) : []);
const colourOf = (found) => `var(--box-${(Number(found.class) || 0) % BOX_COLOURS})`;
const score = (found) => (found.score == null ? "" : `${Math.round(100 * found.score)}%`);

/** Resolves once the picture is decoded, so that it and its boxes appear together. */
export async function drawPicture({ jpeg, size, result }, description) {
  const image = Object.assign(new Image(), { alt: description });
  if (jpeg) image.src = `data:image/jpeg;base64,${jpeg}`;
  const isShown = await image.decode().then(() => true, () => false);
  const objects = isBoxed(result) ? result : [];
  const picture = html(
    "div.picture",
    isShown ? image : html("span.invitation", "This picture cannot be shown here"),
    svg("svg", { viewBox: `0 0 ${size.join(" ")}` }, objects.flatMap((o) => shapes(o, size))),
    // The best last, so that it lies on top.
    objects.map((found, rank) => box(found, size, rank < MAX_LABELS)).reverse(),
  );
  return styled(picture, { "--ratio": size[0] && size[1] ? size[0] / size[1] : 1.5 });
}

function box(found, [width, height], isLabelled) {
  const [left, top, right, bottom] = found.box;
  const places = `${top < 0.1 * height ? ".inside" : ""}${left > 0.7 * width ? ".leftward" : ""}`;
  const label = isLabelled && html(`span${places}`, `${found.label} ${score(found)}`);
  return styled(html("div.box", label), {
    left: percent(left / width),
    top: percent(top / height),
    width: percent((right - left) / width),
    height: percent((bottom - top) / height),
    "--colour": colourOf(found),
  });
}

function shapes(found, size) {
  const corners = pointsIn(found.outline);
  const outline = corners.length ? [svg("polygon", { points: corners.join(" ") })] : [];
  const points = pointsIn(found.keypoints)
    .filter((point) => point[2] >= MIN_KEYPOINT_SCORE)
    .map(([cx, cy]) => svg("circle", { cx, cy, r: Math.max(...size) / 160 }));
  return [...outline, ...points].map((shape) => styled(shape, { "--colour": colourOf(found) }));
}

/** The result in words: counts of objects, the likeliest classes, or a task's own JSON. */
export function describeResult({ result, error }) {
  if (error) return html("p.bad", error);
  if (isBoxed(result)) {
    if (!result.length) return html("p.quiet", "Nothing found");
    const counts = new Map();
    for (const { label } of result) counts.set(label, (counts.get(label) ?? 0) + 1);
    const chips = [...counts].map(([label, count]) => chip(label, `× ${count}`));
    const more = chips.splice(MAX_LISTED).length;
    return html("ul.chips", chips, more && html("li.quiet", `${more} more`));
  }
  if (isListOf(result, "score")) {
    const likely = result.slice(0, 3).filter((found, rank) => !rank || found.score >= 0.02);
    return html("ul.chips", likely.map((found) => chip(found.label, score(found))));
  }
  return html("pre", JSON.stringify(result).slice(0, 300));
}

const chip = (label, amount) => html("li", html("bdi", String(label)), " ", html("span.quiet", amount));
