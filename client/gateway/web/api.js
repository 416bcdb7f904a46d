// The gateway's routes. Every failure is an Error with a message to show.

import { askForKey, storedKey } from "./key.js";

const STATUS_TIMEOUT_MS = 15_000;

export async function fetchStatus() {
  const settings = () => ({ cache: "no-store", signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return (await request("status", settings)).json();
}

/**
 * Resolve to `{ dropped, chunks }` once the answer has begun. `dropped` is how many of the oldest messages did not fit
 * the model's context.
 */
export async function startAnswer(model, messages, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ model, messages, truncate: true, stream: true, stream_options: options });
  const response = await request("v1/chat/completions", () => ({ method: "POST", body, signal }));
  return { dropped: Number(response.headers.get("x-shardctl-dropped-messages")), chunks: answerChunks(response.body) };
}

/** Yield `{ text, thinking, tokens, finishReason }` for each chunk of the answer. `tokens` counts all so far. */
async function* answerChunks(body) {
  for await (const data of serverEvents(body)) {
    if (data === "[DONE]") return;
    const { error, choices, usage } = JSON.parse(data);
    if (error) throw new Error(error.message);
    yield {
      text: choices[0]?.delta.content ?? "",
      thinking: choices[0]?.delta.reasoning_content ?? "",
      tokens: usage?.completion_tokens,
      finishReason: choices[0]?.finish_reason,
    };
  }
  throw new Error("The connection was lost before the answer was complete.");
}

/** `settings` is called for each attempt, so that a time limit does not run while someone looks for the key. */
async function request(path, settings) {
  for (;;) {
    const key = storedKey();
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...settings(), headers }).catch(() => {
      throw new Error("The gateway does not answer. Is shardctl still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await complaint(response));
    await askForKey({ wasRefused: Boolean(key) });
  }
}

async function complaint(response) {
  const body = await response.json().catch(() => null); // a proxy in between may answer in HTML
  return body?.error?.message ?? `The gateway answered with status ${response.status}.`;
}

/** Yield the data of each event, until the stream ends or breaks. */
async function* serverEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}
