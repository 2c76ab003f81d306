// The place to drop a picture and try a model on it.

import { ask } from "./api.js";
import { byId, figure, fill, html, sentence } from "./dom.js";
import { describeResult, drawPicture } from "./picture.js";

const TIMEOUT_MS = 90_000;

const choice = byId("try-model");
const invitation = byId("try-picture");
let shown = invitation;
let file = null;
let attempts = 0;

export function offerModels(names) {
  const offered = [...choice.options].map((option) => option.value);
  if (JSON.stringify(offered) === JSON.stringify(names)) return;
  const chosen = choice.value;
  choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  choice.hidden = names.length < 2;
}

async function tryFile(chosen) {
  file = chosen ?? file;
  if (!file || !choice.value) return;
  const attempt = ++attempts;
  fill(byId("try-result"), html("p.quiet", `Running ${file.name}…`));
  const [picture, ...words] = await outcome(file, choice.value);
  if (attempt !== attempts) return;
  shown.replaceWith(picture);
  shown = picture;
  fill(byId("try-result"), words);
}

async function outcome(body, model) {
  try {
    const path = `page/try/${encodeURIComponent(model)}`;
    const answer = await ask(path, TIMEOUT_MS, { method: "POST", body });
    const about = html("p.file.quiet", `${figure(1000 * answer.run_s)} ms · `, body.name);
    return [await drawPicture(answer, body.name), describeResult(answer), about];
  } catch (error) {
    const reason = error.status ? sentence(error.message) : "The node did not answer";
    return [invitation, html("p.bad", `${reason}.`), html("p.file.quiet", body.name)];
  }
}

choice.addEventListener("change", () => tryFile());
byId("try-file").addEventListener("change", ({ target }) => {
  if (target.files.length) tryFile(target.files[0]);
  target.value = "";
});

// Anywhere on the page, or the browser would leave it to show a picture that narrowly missed.
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    byId("try").classList.toggle("inviting", kind === "dragover");
    if (kind === "drop" && event.dataTransfer.files.length) tryFile(event.dataTransfer.files[0]);
  });
}
