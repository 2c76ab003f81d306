// A card for each model: its path across the boards, and why that plan was chosen.

import { boardColour, byId, figure, fill, html, styled } from "./dom.js";

export function showModels({ status, reasons }) {
  const cards = Object.entries(status.models).map(([name, model]) =>
    card(name, model, reasons[name], status),
  );
  fill(byId("models"), cards.length ? cards : withoutModel(status));
}

function withoutModel({ guests, role }) {
  const work = `It lends its time to ${guests.map(({ head }) => head).join(", ") || "any head"}.`;
  return html(
    "article.card.empty",
    html("h3", "This node has no model of its own"),
    html("p.quiet", role === "peer" ? work : "It keeps its board under the temperature limit."),
    html("p.quiet", "To give it one, set ", html("code", "pipeline.model"), " in its config."),
  );
}

function card(name, model, reasons, status) {
  const { fps, arrival_latency_ms: latencyMs } = model.frames;
  const routes = [...(model.plan?.routes ?? [])].sort((a, b) => b.share - a.share);
  const title = name === "default" ? model.name : name;
  const details = [title !== model.name && model.name, model.blocks && `${model.blocks} blocks`];
  const pace = fps > 0 ? `${figure(fps)} frames/s · ${figure(latencyMs)} ms each` : "no frames now";
  return html(
    "article.card.model",
    html(
      "div",
      html(
        "div.heading",
        html("h3", title, " ", html("span.quiet", details.filter(Boolean).join(" · "))),
        model.plan && html("p.quiet", pace),
      ),
      routes.map((route) => path(route, routes.length > 1, status)),
      model.error && html("p.bad", model.error),
    ),
    reasons.length > 0 && html("div.why", html("h4", "Why this plan"), html("p", reasons.join(" "))),
  );
}

function path({ stages, share }, showsShare, status) {
  const parts = stages.flatMap((each, index) => {
    const sender = stages[index - 1]?.node ?? status.node;
    return [sender !== each.node && hop(sender, each, status), stage(each)];
  });
  const portion = `${Math.max(1, Math.round(100 * share))}%`;
  return html("div.path", showsShare && html("span.share", portion), parts);
}

function stage({ node, start, end }) {
  const blocks = end - start > 1 ? `blocks ${start + 1}–${end}` : `block ${end}`;
  const element = html("div.stage", html("b", node), html("span", blocks));
  return styled(element, { "--colour": boardColour(node), "flex-grow": end - start });
}

/** A node knows the rate of its own links only. */
function hop(sender, { node, codec }, status) {
  const link = sender === status.node && status.peers.find((peer) => peer.node === node);
  const rate = link?.bandwidth_mbps ? `${figure(link.bandwidth_mbps)} Mbit/s` : "";
  const packing = codec === "raw" ? "" : codec.replace("_", " + ");
  return html("div.hop", html("span", rate), html("i"), html("span", packing));
}
