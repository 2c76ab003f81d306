// Requests to the node, with the token that this browser keeps.

const KEY = "placerd-token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A browser may be set to allow no storage, and then throws.
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

let token = stored((storage) => storage.getItem(KEY));

export const hasToken = () => Boolean(token);

export function setToken(value) {
  token = value;
  stored((storage) => (value ? storage.setItem(KEY, value) : storage.removeItem(KEY)));
}

export async function ask(path, timeoutMs, options = {}) {
  // A header cannot hold other characters, and neither can a token.
  if (token && !/^[!-~]+$/.test(token)) throw new Refusal(401, "the token is wrong");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) });
  const content = await reply.json();
  if (!reply.ok) throw new Refusal(reply.status, content.error);
  return content;
}
