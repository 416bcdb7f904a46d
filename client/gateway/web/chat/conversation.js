// One chat: its turns, its draft, and the answer that is being written.

import { startAnswer } from "../api.js";
import { newId } from "./store.js";

/** A turn is `{ text, pictures, answers, chosen }`: a question, each try at an answer, and which of them counts. */
export const answerOf = (turn) => turn.answers[turn.chosen];

export class Conversation {
  id = newId();
  revision = 0; // of its stored copy
  updatedAt = Date.now();
  turns = [];
  draft = { text: "", pictures: [], model: null, settings: {} }; // all that goes into the next request
  isRemoved = false;
  #writing = null; // the AbortController of the answer that is being written
  #wasPaused = false;

  get isWriting() {
    return this.#writing !== null;
  }

  /** A new chat that has these turns, and this one's model and settings. */
  branch(turns) {
    const branch = new Conversation();
    branch.turns = structuredClone(turns);
    branch.draft = { ...this.draft, text: "", pictures: [] };
    return branch;
  }

  addQuestion(text, pictures) {
    const last = this.turns.at(-1);
    if (last?.text === text && !answerOf(last).text) this.turns.pop(); // it failed, and is being asked again
    this.turns.push({ text, pictures, answers: [], chosen: 0 });
  }

  stop() {
    this.#writing?.abort();
  }

  /** The time until the next token is not the model's, and is left out of its speed. */
  notePause() {
    this.#wasPaused = true;
  }

  /** Try an answer to the last question, and resolve to it. `onChange` is called after each chunk. */
  async answer(onChange) {
    const turn = this.turns.at(-1);
    const { model, settings } = this.draft;
    const { system, ...sampling } = settings;
    const { history, skipped } = this.#history(model);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, questionMessage(turn)];
    // `ending` stays null if the page is closed meanwhile. `dropped` messages did not fit, after `skipped` earlier ones.
    const answer = { model, text: "", thinking: "", tokens: 0, ending: null, skipped, dropped: 0 };
    turn.answers = [...turn.answers.filter(({ text }) => text), answer];
    turn.chosen = turn.answers.length - 1;
    this.updatedAt = Date.now();
    this.#writing = new AbortController();
    const { signal } = this.#writing;
    try {
      await this.#receive(answer, { ...sampling, model: model ?? undefined, messages }, signal, onChange);
    } catch (error) {
      Object.assign(answer, signal.aborted ? { ending: "stopped" } : { ending: "failed", problem: error.message });
    }
    this.#writing = null;
    return answer;
  }

  async #receive(answer, request, signal, onChange) {
    const meter = new Meter();
    const { dropped, chunks } = await startAnswer(request, signal);
    answer.dropped = dropped;
    for await (const { model, text, thinking, tokens, finishReason } of chunks) {
      answer.model = model ?? answer.model;
      answer.text += text;
      answer.thinking += thinking;
      answer.ending ??= finishReason ?? null;
      if (tokens > answer.tokens) {
        Object.assign(answer, meter.count(tokens, this.#wasPaused));
        this.#wasPaused = false;
      }
      onChange();
    }
    answer.ending ??= "stop";
  }

  /** The messages before the last question, less the oldest if this model has already had no room for them. */
  #history(model) {
    // Many chat templates insist that turns alternate, so a question without an answer is not sent again.
    const answered = this.turns.slice(0, -1).filter((turn) => answerOf(turn).text);
    const latest = answered.length > 0 ? answerOf(answered.at(-1)) : null;
    const skipped = latest && latest.model === model ? latest.skipped + latest.dropped : 0;
    const pair = (turn) => [questionMessage(turn), { role: "assistant", content: answerOf(turn).text }];
    return { history: answered.flatMap(pair).slice(skipped), skipped };
  }
}

/** Times one answer. */
class Meter {
  #time = performance.now(); // of the latest token, or of the request
  #tokens = 0;
  #firstSeconds = null;
  #timed = { tokens: 0, seconds: 0 };

  count(tokens, wasPaused) {
    const now = performance.now();
    const seconds = (now - this.#time) / 1000;
    if (this.#tokens === 0) {
      this.#firstSeconds = seconds;
    } else if (!wasPaused) {
      this.#timed.tokens += tokens - this.#tokens;
      this.#timed.seconds += seconds;
    }
    this.#time = now;
    this.#tokens = tokens;
    const speed = this.#timed.seconds > 0 ? this.#timed.tokens / this.#timed.seconds : null;
    return { tokens, speed, firstSeconds: this.#firstSeconds };
  }
}

function questionMessage({ text, pictures }) {
  if (!pictures.length) return { role: "user", content: text };
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
