// Asks the node for its state while the page is visible, and says when that state is stale.

import { ask, hasToken, setToken } from "./api.js";
import { goneBoards, showBoards } from "./boards.js";
import { SPAN_S, showHistory } from "./charts.js";
import { boardColour, byId, duration, fill, html, sentence, setText, withCode } from "./dom.js";
import { showModels } from "./models.js";
import { knownSerials, showSources } from "./sources.js";
import { offerModels } from "./try.js";

const POLL_MS = 500;
const RETRY_MS = 2000;
const TIMEOUT_MS = 5000;
const STALE_AFTER_S = 4;

const main = document.querySelector("main");
let state = null;
let samples = [];
let heardMs = 0;
let resume = () => {};

async function watch() {
  for (;;) {
    const delayMs = await refresh().catch(showFault);
    await new Promise((resolve) => {
      resume = resolve;
      if (delayMs !== null) setTimeout(resolve, delayMs);
    });
  }
}

/** Returns the time until the next request, or null to wait for the visitor. */
async function refresh() {
  if (document.hidden) return null;
  const overdue = setTimeout(showStale, 1000 * STALE_AFTER_S);
  let news;
  try {
    const query = new URLSearchParams({ since_s: samples.at(-1)?.at_s ?? -1, have: knownSerials() });
    news = await ask(`page/state?${query}`, TIMEOUT_MS);
  } catch (error) {
    if (error.status === 401) return askForToken();
    showStale(error.status && error.message);
    return RETRY_MS;
  } finally {
    clearTimeout(overdue);
  }
  const hasRestarted = samples.length > 0 && news.started !== state.started;
  samples = hasRestarted ? [] : [...samples, ...news.samples];
  samples = samples.filter((sample) => sample.at_s > news.now_s - SPAN_S);
  state = news;
  heardMs = Date.now() - 1000 * news.status_age_s;
  show();
  return POLL_MS;
}

function show() {
  const { status } = state;
  boardColour(status.node);
  main.hidden = false;
  byId("login").hidden = true;
  byId("logout").hidden = !hasToken();
  document.title = `${status.node} · placerd`;
  setText(byId("node"), status.node);
  setText(byId("about"), `${sentence(status.role)} in the cluster ${status.cluster}`);
  setText(byId("software"), `placerd ${status.software}`);
  showProblems(status.problems);
  byId("pictures-section").hidden = Object.keys(status.models).length === 0;
  offerModels(Object.keys(status.models));
  showSources(state, samples);
  showModels(state);
  showBoards(state, samples);
  showHistory(state, samples);
  if (state.status_age_s > STALE_AFTER_S) showStale("its control loop has stalled");
  else showVerdict(...verdict(status), "");
}

function verdict({ problems, paused, ready }) {
  if (problems.length) {
    const count = `${problems.length} problem${problems.length > 1 ? "s" : ""}`;
    return [count, ready === false ? "bad" : "warn"];
  }
  const gone = [...goneBoards(state.status, samples).keys()];
  if (gone.length) return [gone.length > 1 ? `${gone.length} boards gone` : "1 board gone", "warn"];
  if (paused) return ["Paused", "warn"];
  return ready === false ? ["Starting", "idle"] : ["All is well", "good"];
}

function showVerdict(text, tone, notice) {
  setText(byId("verdict"), text);
  byId("verdict").className = `pill ${tone}`;
  setText(byId("notice"), notice);
  byId("notice").hidden = !notice;
  main.classList.toggle("stale", Boolean(notice));
}

function showStale(reason) {
  const cause = reason ? `${sentence(reason)}.` : "The node does not answer.";
  const age = main.hidden ? "" : ` What you see is ${duration((Date.now() - heardMs) / 1000)} old.`;
  showVerdict(main.hidden ? "No data" : "Stale", "bad", `${cause}${age} This page keeps trying.`);
}

/** Without this the page would stop, and go on showing its last verdict. Returns as `refresh`. */
function showFault(error) {
  reportError(error);
  showVerdict("Stale", "bad", "This page cannot show what the node has sent. Try reloading it.");
  return RETRY_MS;
}

function showProblems(problems) {
  byId("problems-section").hidden = problems.length === 0;
  const item = ({ message, fix }) =>
    html("li", html("p", withCode(sentence(message))), fix && html("p.quiet", withCode(fix)));
  fill(byId("problems"), problems.map(item));
}

function askForToken() {
  setText(byId("login-error"), hasToken() ? "That token is wrong." : "");
  setToken(null);
  showVerdict("Locked", "idle", "");
  main.hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
  return null;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value.trim());
  byId("token").value = "";
  resume();
});
byId("logout").addEventListener("click", () => {
  setToken(null);
  location.reload();
});
document.addEventListener("visibilitychange", () => resume());

watch();
