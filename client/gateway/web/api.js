// The gateway's routes. Every failure is an Error with a message to show.

import { askForKey, storedKey } from "./key.js";

const STATUS_TIMEOUT_MS = 15_000;

export const fetchStatus = () => get("status");

/** Resolve to `{ is_operator, default_model, needs_key }`. */
export const fetchRole = () => get("operator");

export const fetchRequests = async () => (await get("operator/requests")).requests;

export const loadModel = (options) => post("operator/load", options);

export const unloadModel = (model) => post("operator/unload", { model });

export const cancelRequest = (id) => post("operator/cancel", { id });

/** Resolve to whether a key is an operator's, without making it this tab's. */
export async function isOperatorKey(key) {
  const response = await send("operator", { cache: "no-store" }, key);
  if (!response.ok) throw new Error(await complaint(response));
  return (await response.json()).is_operator;
}

/**
 * Resolve to `{ dropped, chunks }` once the answer has begun. `dropped` is how many of the oldest messages did not fit
 * the model's context.
 */
export async function startAnswer(chat, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...chat, truncate: true, stream: true, stream_options: options });
  const response = await request("v1/chat/completions", () => ({ method: "POST", body, signal }));
  return { dropped: Number(response.headers.get("x-shardctl-dropped-messages")), chunks: answerChunks(response.body) };
}

/** Yield `{ model, text, thinking, tokens, finishReason }` for each chunk. `tokens` counts all so far. */
async function* answerChunks(body) {
  for await (const data of serverEvents(body)) {
    if (data === "[DONE]") return;
    const { error, model, choices, usage } = JSON.parse(data);
    if (error) throw new Error(error.message);
    yield {
      model,
      text: choices[0]?.delta.content ?? "",
      thinking: choices[0]?.delta.reasoning_content ?? "",
      tokens: usage?.completion_tokens,
      finishReason: choices[0]?.finish_reason,
    };
  }
  throw new Error("The connection was lost before the answer was complete.");
}

async function get(path) {
  const settings = () => ({ cache: "no-store", signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return (await request(path, settings)).json();
}

async function post(path, body) {
  return (await request(path, () => ({ method: "POST", body: JSON.stringify(body) }))).json();
}

/** `settings` is called for each attempt, so that a time limit does not run while someone looks for the key. */
async function request(path, settings) {
  for (;;) {
    const key = storedKey();
    const response = await send(path, settings(), key);
    if (response.ok) return response;
    const reason = await complaint(response);
    if (response.status !== 401) throw new Error(reason);
    await askForKey(key && reason);
  }
}

function send(path, settings, key) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...settings, headers }).catch(() => {
    throw new Error("The gateway does not answer. Is shardctl still running?");
  });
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
