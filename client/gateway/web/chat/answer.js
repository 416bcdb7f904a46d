// The answer to one question, with its figures and its buttons.

import { copy } from "../clipboard.js";
import { element, iconButton, onActions, showMessage, unbroken, update } from "../dom.js";
import { count, facts, shortName } from "../format.js";
import { answerOf } from "./conversation.js";
import { markdown, rawText } from "./markdown.js";

const ENDINGS = { stopped: "stopped", length: "cut off at the length limit" };

export class AnswerView {
  #turn;
  #isRaw = false;
  #state = {};
  #drawn = null; // all that the last drawing depended on

  #note = element("p", { class: "dropped", role: "note" });
  #thoughts = element("div", { class: "prose" });
  #fold = element("details", {}, element("summary", {}, "Thinking"), this.#thoughts);
  #body = element("div", { class: "prose" });
  #problem = element("p", { class: "problem", role: "alert" });
  #figures = element("span", { class: "figures" });
  #buttons = element("span", { class: "buttons" });
  node = element("article", { class: "answer", "aria-label": "Answer" });

  constructor(turn, { onRetry, onChoose }) {
    this.#turn = turn;
    const footer = element("footer", {}, this.#buttons, this.#figures);
    this.node.append(this.#note, this.#fold, this.#body, this.#problem, footer);
    onActions(this.node, {
      copy: (button) => copy(answerOf(turn).text, button),
      "copy-code": (button) => copy(button.closest(".code").querySelector("code").textContent, button),
      raw: () => {
        this.#isRaw = !this.#isRaw;
        this.draw(this.#state);
      },
      retry: onRetry,
      previous: () => onChoose(turn.chosen - 1),
      next: () => onChoose(turn.chosen + 1),
    });
  }

  /** For a screen reader, which is told the whole answer once and not each token. */
  get spoken() {
    return this.#body.innerText;
  }

  /** `holdUp` says why an answer that is being written gets no tokens. */
  draw(state) {
    const { isLast, isWriting, holdUp } = state;
    const answer = answerOf(this.#turn);
    const inputs = [answer, ...Object.values(answer), isLast, isWriting, holdUp, this.#isRaw];
    if (this.#drawn?.every((input, index) => input === inputs[index])) return;
    this.#drawn = inputs;
    this.#state = state;
    this.node.ariaBusy = isWriting ? "true" : null;
    this.#drawText(answer);
    showMessage(this.#note, answer.dropped > 0 && droppedNote(answer.dropped));
    showMessage(this.#problem, answer.problem);
    update(this.#figures, unbroken(isWriting && holdUp ? waitOf(answer, holdUp) : figuresOf(answer, isWriting)));
    update(this.#buttons, !isWriting && this.#drawButtons(answer, isLast));
  }

  #drawText({ text, thinking }) {
    const draw = this.#isRaw ? rawText : markdown;
    this.#fold.hidden = !thinking.trim();
    update(this.#thoughts, thinking && draw(thinking));
    update(this.#body, draw(text));
  }

  #drawButtons({ text }, isLast) {
    const { answers, chosen } = this.#turn;
    const hasChoice = isLast && answers.length > 1;
    return [
      text && iconButton("copy", "Copy answer", "copy"),
      text && iconButton("raw", "Raw text", "raw", { "aria-pressed": String(this.#isRaw) }),
      isLast && iconButton("retry", "Retry", "retry"),
      hasChoice && [
        iconButton("previous", "Previous try", "previous", { disabled: chosen === 0 && "" }),
        element("span", {}, `${chosen + 1}/${answers.length}`),
        iconButton("next", "Next try", "next", { disabled: chosen === answers.length - 1 && "" }),
      ],
    ].filter(Boolean);
  }
}

function droppedNote(messages) {
  return `The chat outgrew the model's context, so its oldest ${count(messages, "message")} were dropped.`;
}

function waitOf({ model, tokens }, holdUp) {
  if (tokens === 0) return facts(model && shortName(model), `waiting for ${holdUp}`);
  return facts(shortName(model), count(tokens, "token"), `paused, waiting for ${holdUp}`);
}

function figuresOf({ model, tokens, speed, firstSeconds, ending }, isWriting) {
  return facts(
    model && shortName(model),
    speed && `${speed.toFixed(1)} tokens/s`,
    tokens > 0 && count(tokens, "token"),
    tokens > 0 && `first after ${firstSeconds.toFixed(2)} s`,
    ending ? ENDINGS[ending] : !isWriting && "unfinished",
  );
}
