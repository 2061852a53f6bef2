// Calls the server. Addresses are relative, so the page works under any prefix.

import { askForKey, keyHeaders } from "./key.js";

/** Its message is written for the user. */
export class Failure extends Error {}

async function call(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...keyHeaders() };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Failure("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null); // a proxy answers in HTML
    throw new Failure(body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`.trim());
  }
}

export async function get(path) {
  return (await call(path)).json();
}

/** Yields the chunks of a streamed chat completion. */
export async function* chat(request, maxBytes, signal) {
  const options = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const body = new TextEncoder().encode(JSON.stringify({ ...request, ...options }));
  if (body.length > maxBytes) {
    // The server would refuse it in mid-upload, which a browser reports as a lost connection.
    const limit = `the server's limit of ${maxBytes >> 20} MiB`;
    throw new Failure(`The chat is larger than ${limit}. Use smaller pictures, or start a new chat.`);
  }
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("The connection to the server was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((item) => item.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Failure(chunk.error.message);
      yield chunk;
    }
  }
}
