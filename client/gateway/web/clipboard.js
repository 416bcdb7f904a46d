// Copies text, and shows on a button that it did.

import { element, icon } from "./dom.js";

const CONFIRMED_MS = 1500;

export async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else copyBySelection(text, button);
  button.replaceChildren(icon("done"));
  setTimeout(() => button.replaceChildren(icon("copy")), CONFIRMED_MS);
}

/** Browsers keep their clipboard API from a page that comes over plain HTTP, as one on a home network does. */
function copyBySelection(text, button) {
  const field = element("textarea", { class: "unseen", readonly: "" }, text);
  button.after(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  button.focus();
}
