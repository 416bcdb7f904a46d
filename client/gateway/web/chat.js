// The conversation, and the form that adds to it.

import { Answer } from "./answer.js";
import { startAnswer } from "./api.js";
import { offerAttachments, putBack, startAttachments, takePictures, thumbnail } from "./attachments.js";
import { byId, element, update } from "./dom.js";
import { shortName } from "./format.js";

const NEAR_THE_END_PX = 48;

const field = byId("message");
const picker = byId("model");

let models = []; // those that can chat
let messages = [];
let running = null; // the AbortController of the answer that is being written

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", clear);
  picker.addEventListener("change", followPicker);
  startAttachments();
  followTheEnd(byId("transcript"), byId("turns"));
}

export function offerModels(served) {
  models = served.filter(({ task }) => task === "generate");
  const chosen = picker.value;
  update(picker, models.map(({ id }) => element("option", { value: id, title: id }, shortName(id))));
  if (picker.value !== chosen && models.some(({ id }) => id === chosen)) picker.value = chosen;
  picker.hidden = models.length < 2;
  followPicker();
}

function followPicker() {
  offerAttachments(models.find(({ id }) => id === picker.value));
}

async function send() {
  if (running) return;
  const pictures = await takePictures();
  const text = field.value.trim();
  if (!text && !pictures.length) return;
  field.value = "";
  const question = { role: "user", content: contentOf(text, pictures) };
  const answer = new Answer();
  const thumbnails = pictures.length > 0 && element("div", { class: "pictures" }, pictures.map(thumbnail));
  byId("turns").append(element("article", { class: "question", "aria-label": "You" }, thumbnails, text), answer.node);
  answer.node.scrollIntoView();
  setRunning(new AbortController());
  const dropped = await receive(answer, [...messages, question], running.signal);
  setRunning(null);
  byId("spoken").textContent = answer.spoken;
  // Many chat templates insist that turns alternate, so a question without an answer is not sent again.
  if (answer.text) {
    messages = [...messages.slice(dropped), question, { role: "assistant", content: answer.text }];
  } else {
    field.value ||= text;
    putBack(pictures);
  }
}

function contentOf(text, pictures) {
  if (!pictures.length) return text;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Draw the answer as it comes, and return how many of the oldest messages it went without. */
async function receive(answer, conversation, signal) {
  let dropped = 0;
  try {
    const started = await startAnswer(picker.value || undefined, conversation, signal);
    dropped = started.dropped;
    if (dropped) answer.noteDropped(dropped);
    for await (const chunk of started.chunks) answer.add(chunk);
    answer.end();
  } catch (error) {
    answer.end(signal.aborted ? { wasStopped: true } : { problem: error.message });
  }
  return dropped;
}

function setRunning(controller) {
  const focused = document.activeElement;
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = byId("clear").hidden = Boolean(running);
  if (focused.hidden) (running ? byId("stop") : field).focus();
}

function clear() {
  messages = [];
  byId("turns").replaceChildren();
  byId("clear").hidden = true;
  field.focus();
}

/** Keep the newest text in view, unless the reader has scrolled up. */
function followTheEnd(view, content) {
  let isFollowing = true;
  let top = 0;
  view.addEventListener("scroll", () => {
    const isNearTheEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_THE_END_PX;
    isFollowing = isNearTheEnd || (isFollowing && view.scrollTop >= top);
    top = view.scrollTop;
  });
  new ResizeObserver(() => isFollowing && view.scrollTo(0, view.scrollHeight)).observe(content);
}
