// A card for each board, and for each that has gone within the last ten minutes.

import { boardColour, byId, dot, duration, figure, fill, html, percent, styled } from "./dom.js";

// The bar for temperature runs from a room's to this far past the limit.
const COOL_C = 20;
const PAST_LIMIT_C = 10;
const WARM_WITHIN_C = 3;
const GUARD_NOTES = {
  heat: "Slowed down to stay under its limit",
  no_temperature: "Slowed down, since its temperature is unknown",
};

export function showBoards({ status, now_s: nowS }, samples) {
  fill(
    byId("boards"),
    [status, ...status.peers].map((board) => card(board, status)),
    [...goneBoards(status, samples)].map(([name, atS]) => goneCard(name, nowS - atS)),
  );
}

/** By name, when each was last heard. */
export function goneBoards(status, samples) {
  const heardS = new Map();
  for (const sample of samples) {
    for (const name of Object.keys(sample.boards)) heardS.set(name, sample.at_s);
  }
  for (const board of [status, ...status.peers]) heardS.delete(board.node);
  return heardS;
}

const title = (name) => html("h3", dot(boardColour(name)), name);

function card(board, status) {
  const clocks = board.frequency_domains.map((domain) => domain.actual_mhz).filter(Boolean);
  const about = board.power_source === "estimated" ? "≈ " : "";
  return html(
    "article.card.board",
    html("div.heading", title(board.node), html("p.quiet", role(board, status))),
    thermometer(board),
    html(
      "dl",
      reading("Clock", clocks.length ? `${figure(Math.max(...clocks))} MHz` : "–"),
      reading("Power", `${about}${figure(board.power_w)} W`),
      reading("Load", `${Math.round(100 * board.load_ratio)}%`),
    ),
    notes(board).map((note) => html("p.warn", note)),
  );
}

function goneCard(name, ageS) {
  return html(
    "article.card.board.gone",
    html("div.heading", title(name), html("p.pill.bad", "Gone")),
    html("p.quiet", `Last heard ${duration(ageS)} ago. Check its power and its network.`),
  );
}

function role(board, status) {
  const heads = board.guests.filter((guest) => guest.demand_ratio > 0).map((guest) => guest.head);
  const work = heads.length > 0 && `works for ${heads.join(", ")}`;
  if (board === status) return work ? `this node · ${work}` : "this node";
  return work || (board.usable ? "ready to help" : "not in use");
}

const reading = (name, value) => html("div", html("dt", name), html("dd", value));

function thermometer({ temperature_c: nowC, temperature_limit_c: limitC }) {
  if (nowC === null) return html("p.temperature.quiet", "No temperature sensor");
  const rangeC = limitC + PAST_LIMIT_C - COOL_C;
  const place = (c) => percent(Math.min(1, Math.max(0, (c - COOL_C) / rangeC)));
  const tone = nowC > limitC ? "bad" : nowC > limitC - WARM_WITHIN_C ? "warn" : "";
  return html(
    `div.temperature.${tone}`,
    html("p", html("b", `${figure(nowC)} °C`), html("span.quiet", `limit ${limitC} °C`)),
    styled(html("div.meter"), { "--level": place(nowC), "--limit": place(limitC) }),
  );
}

function notes({ guard, capped_by: caps, shedding, throttled }) {
  return [
    GUARD_NOTES[guard],
    ...caps.map((cap) => `Held back by its ${cap} cap`),
    shedding && "Takes no work until it has cooled",
    ...throttled.map((reason) => `Its firmware reports: ${reason.replaceAll("_", " ")}`),
  ].filter(Boolean);
}
