// One answer of the model, drawn as it arrives.

import { element, update, withCommands } from "./dom.js";
import { count, facts } from "./format.js";
import { markdown } from "./markdown.js";

export class Answer {
  text = "";
  #thinking = "";
  #finishReason = null;
  // `{ time, tokens }` of the first and the latest chunk that brought any
  #first = null;
  #latest = null;
  #started = performance.now();
  #frame = null;

  #thoughts = element("div", { class: "prose" });
  #fold = element("details", { hidden: "" }, element("summary", {}, "Thinking"), this.#thoughts);
  #body = element("div", { class: "prose" });
  #footer = element("footer");
  node = element("article", { class: "answer", "aria-label": "Answer", "aria-busy": "true" });

  constructor() {
    this.node.append(this.#fold, this.#body, this.#footer);
  }

  noteDropped(messages) {
    const note = `The chat outgrew the model's context, so its oldest ${count(messages, "message")} were dropped.`;
    this.node.prepend(element("p", { class: "dropped", role: "note" }, note));
  }

  add({ text, thinking, tokens, finishReason }) {
    this.text += text;
    this.#thinking += thinking;
    this.#finishReason ??= finishReason;
    if (tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { time: performance.now(), tokens };
      this.#first ??= this.#latest;
    }
    // Chunks can come faster than the screen shows them.
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  end({ wasStopped, problem } = {}) {
    cancelAnimationFrame(this.#frame);
    this.#draw(wasStopped ? "stopped" : this.#finishReason === "length" && "cut off at the length limit");
    if (problem) this.#footer.before(element("p", { class: "problem", role: "alert" }, withCommands(problem)));
    this.node.removeAttribute("aria-busy");
  }

  /** For a screen reader, which is told the whole answer once and not each token. */
  get spoken() {
    return this.#body.innerText;
  }

  #draw(ending) {
    this.#frame = null;
    this.#fold.hidden = !this.#thinking.trim();
    update(this.#thoughts, markdown(this.#thinking));
    update(this.#body, markdown(this.text));
    update(this.#footer, facts(...this.#figures(), ending));
  }

  #figures() {
    const [first, latest] = [this.#first, this.#latest];
    if (!first) return [];
    const speed = (1000 * (latest.tokens - first.tokens)) / (latest.time - first.time);
    return [
      Number.isFinite(speed) && `${speed.toFixed(1)} tokens/s`,
      count(latest.tokens, "token"),
      `first after ${((first.time - this.#started) / 1000).toFixed(2)} s`,
    ];
  }
}
