// One question of the user's, which can be edited in place.

import { element, iconButton, onActions, submitOnEnter } from "../dom.js";
import { thumbnail } from "./attachments.js";

export class QuestionView {
  #turn;
  #onEdit;
  #edit = iconButton("edit", "Edit", "edit");
  node = element("article", { class: "question", "aria-label": "You" });

  constructor(turn, { onEdit }) {
    this.#turn = turn;
    this.#onEdit = onEdit;
    onActions(this.node, { edit: () => this.#showEditor(), cancel: () => this.#cancel() });
    this.#showText();
  }

  #showText() {
    const { text, pictures } = this.#turn;
    const thumbnails = pictures.length > 0 && element("div", { class: "pictures" }, pictures.map(thumbnail));
    this.node.replaceChildren(this.#edit, element("div", { class: "bubble" }, thumbnails, text));
  }

  #showEditor() {
    const field = element("textarea", { "aria-label": "Edited question" }, this.#turn.text);
    const buttons = element(
      "div",
      { class: "actions" },
      element("button", { type: "button", "data-action": "cancel" }, "Cancel"),
      element("button", { class: "primary" }, "Ask again"),
    );
    const form = element("form", {}, field, buttons);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const text = field.value.trim();
      if (text || this.#turn.pictures.length > 0) this.#onEdit(text);
    });
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation(); // it would also stop an answer
      this.#cancel();
    });
    submitOnEnter(field);
    this.node.replaceChildren(form);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }

  #cancel() {
    this.#showText();
    this.#edit.focus();
  }
}
