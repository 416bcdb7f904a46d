// The turns of the conversation that is open.

import { byId } from "../dom.js";
import { AnswerView } from "./answer.js";
import { QuestionView } from "./question.js";

const NEAR_THE_END_PX = 48;

export class Transcript {
  #handlers;
  #views = []; // `{ turn, question, answer }`
  #scroller = byId("transcript");
  #isFollowing = true;

  constructor(handlers) {
    this.#handlers = handlers;
    this.#followTheEnd();
  }

  get lastAnswer() {
    return this.#views.at(-1).answer;
  }

  draw({ turns, isWriting }, holdUp) {
    const firstChanged = this.#views.findIndex(({ turn }, index) => turn !== turns[index]);
    for (const { question, answer } of firstChanged < 0 ? [] : this.#views.splice(firstChanged)) {
      question.node.remove();
      answer.node.remove();
    }
    for (const turn of turns.slice(this.#views.length)) this.#add(turn);
    for (const { turn, answer } of this.#views) {
      const isLast = turn === turns.at(-1);
      answer.draw(isLast ? { isLast, isWriting, holdUp } : {});
    }
  }

  scrollToTheEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTo(0, this.#scroller.scrollHeight);
  }

  #add(turn) {
    const question = new QuestionView(turn, { onEdit: (text) => this.#handlers.onEdit(turn, text) });
    const answer = new AnswerView(turn, this.#handlers);
    this.#views.push({ turn, question, answer });
    byId("turns").append(question.node, answer.node);
  }

  /** Keep the newest text in view, unless the reader has scrolled up. */
  #followTheEnd() {
    const scroller = this.#scroller;
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const isNearTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
      this.#isFollowing = isNearTheEnd || (this.#isFollowing && scroller.scrollTop >= top);
      top = scroller.scrollTop;
    });
    const observer = new ResizeObserver(() => this.#isFollowing && this.scrollToTheEnd());
    observer.observe(byId("turns"));
    observer.observe(scroller); // it shrinks when the composer grows, or a keyboard opens
  }
}
