// A card for each source, with its latest picture.

import { byId, duration, figure, fill, html } from "./dom.js";
import { describeResult, drawPicture } from "./picture.js";

const OLD_AFTER_S = 10;
const RATE_SAMPLES = 6;

/** By the source's name: its elements, and the picture that they show. */
const cards = new Map();

export const knownSerials = () => [...cards.values()].map((card) => card.picture?.serial).join(",");

export function showSources({ status, pictures, time }, samples) {
  const sources = new Map(Object.entries(status.sources));
  byId("no-sources").hidden = sources.size > 0;
  for (const [name, card] of cards) {
    if (!sources.has(name)) {
      card.element.remove();
      cards.delete(name);
    }
  }
  for (const [name, source] of sources) {
    const card = cards.get(name) ?? addCard(name);
    if (Object.hasOwn(pictures, name)) replacePicture(card, pictures[name], name);
    const ageS = card.picture ? time - card.picture.time : null;
    const note = noteOn(source, ageS);
    card.element.classList.toggle("down", source.stopped || !source.up);
    fill(card.note, note && html("span", note));
    fill(card.heading, html("h3", name), condition(source, resultsPerS(name, samples)));
  }
}

function addCard(name) {
  const card = { holder: html("div"), note: html("div.note"), heading: html("div.heading") };
  card.result = html("div");
  card.element = html(
    "article.card.picture-card.source",
    html("div.screen", card.holder, card.note),
    html("div.caption", card.heading, card.result),
  );
  byId("sources").append(card.element);
  cards.set(name, card);
  return card;
}

async function replacePicture(card, picture, name) {
  card.picture = picture;
  const drawn = await drawPicture(picture, `The latest picture from ${name}`);
  if (card.picture !== picture) return;
  card.holder.replaceChildren(drawn);
  fill(card.result, describeResult(picture), picture.name && html("p.file.quiet", picture.name));
}

function noteOn(source, ageS) {
  if (ageS === null) return source.up && !source.stopped ? "Waiting for a picture…" : "No picture";
  const isOld = ageS > OLD_AFTER_S || source.stopped || !source.up;
  return isOld ? `Picture from ${duration(Math.max(0, ageS))} ago` : null;
}

function resultsPerS(name, samples) {
  const recent = samples.slice(-RATE_SAMPLES).filter(({ results }) => Object.hasOwn(results, name));
  if (recent.length < 2) return null;
  const [first, last] = [recent[0], recent.at(-1)];
  return Math.max(0, last.results[name] - first.results[name]) / (last.at_s - first.at_s);
}

function condition(source, fps) {
  if (source.stopped) return html("p.pill.idle", "Stopped");
  if (!source.up) return html("p.pill.bad", "Down");
  const rate = source.motion === false ? "no motion" : `${figure(fps)} frames/s`;
  return html("p.quiet", source.model !== "default" && `${source.model} · `, rate);
}
