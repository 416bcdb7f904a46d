// The chat's half of the page: which conversation is open, and what its controls do to it.

import { byId, isRepeatedClick, showMessage, submitOnEnter } from "../dom.js";
import { attachmentsRead, offerAttachments, showAttachments, startAttachments } from "./attachments.js";
import { answerOf, Conversation } from "./conversation.js";
import { showHistory, startHistory } from "./history.js";
import { Library } from "./library.js";
import { showPicker } from "./picker.js";
import { markSettings, startSettings } from "./settings.js";
import { Transcript } from "./transcript.js";

const SAVE_EVERY_MS = 1000; // while an answer is being written

const field = byId("message");
const library = new Library();
const transcript = new Transcript({ onEdit: edit, onRetry: retry, onChoose: choose });

let current = new Conversation();
let watch = null;
let offer = null; // `{ models, defaultModel }`, once the cluster has answered
let model = null; // the status of the one that the picker shows
let frame = null;

export async function startChat(clusterWatch) {
  watch = clusterWatch;
  startComposer();
  startSettings({ current: () => current.draft.settings, onChange: (settings) => changeDraft({ settings }) });
  startHistory(library, { onOpen: openById, onRemove: remove });
  byId("new-chat").addEventListener("click", startAnew);
  addEventListener("hashchange", () => openById(location.hash.slice(1)));
  library.addEventListener("change", () => showHistory(library, current.id));
  library.addEventListener("replace", ({ detail }) => detail === current && showAll());
  library.addEventListener("fork", ({ detail }) => {
    if (detail === current) open(current, "Another tab changed this chat too, so this version is now a separate chat.");
  });
  await library.start();
  current.draft.settings = library.latestSettings;
  await openById(location.hash.slice(1));
}

/** Called after each poll, with nothing if the cluster did not answer. */
export function followCluster(served = offer) {
  offer = served;
  showModel();
  showTurns();
}

function startComposer() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  submitOnEnter(field);
  field.addEventListener("input", () => changeDraft({ text: field.value }));
  byId("model").addEventListener("change", ({ target }) => changeDraft({ model: target.value }));
  byId("send").addEventListener("click", (event) => isRepeatedClick(event) && event.preventDefault());
  byId("stop").addEventListener("click", (event) => isRepeatedClick(event) || current.stop());
  byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && current.stop());
  startAttachments((pictures) => changeDraft({ pictures }));
}

// Moving between conversations

async function openById(id) {
  open((await library.open(id)) ?? current.branch([]));
}

/** The address names the chat, so that each tab comes back to its own after a reload. */
function open(conversation, notice) {
  current = conversation;
  history.replaceState(null, "", `#${current.id}`);
  showMessage(byId("notice"), notice);
  showAll();
  transcript.scrollToTheEnd();
}

function startAnew() {
  const fresh = current.branch([]);
  if (model?.state === "unloaded") fresh.draft.model = null;
  open(fresh);
  field.focus();
}

function remove(id) {
  library.remove(id);
  if (id === current.id) startAnew();
}

// Asking

function changeDraft(changes, conversation = current) {
  Object.assign(conversation.draft, changes);
  library.saveDraft(conversation);
  if (conversation === current) showDraft();
}

async function send() {
  await attachmentsRead();
  const conversation = current;
  const text = conversation.draft.text.trim();
  const { pictures } = conversation.draft;
  if (conversation.isWriting || (!text && pictures.length === 0)) return;
  conversation.addQuestion(text, pictures);
  const answering = write(conversation);
  changeDraft({ text: "", pictures: [] });
  if ((await answering).text) return;
  const { draft } = conversation;
  changeDraft({ text: draft.text || text, pictures: [...pictures, ...draft.pictures] }, conversation);
}

function retry() {
  if (current.isWriting) return;
  takeBackFailedQuestion(current.turns.at(-1));
  write(current);
}

/** What came after the question is never thrown away: the edit then starts a chat of its own. */
function edit(turn, text) {
  const index = current.turns.indexOf(turn);
  takeBackFailedQuestion(turn);
  if (index < current.turns.length - 1 || current.isWriting) {
    open(current.branch(current.turns.slice(0, index)), "The edit began a new chat. The old one is still in the list.");
  } else {
    current.turns.pop();
  }
  current.addQuestion(text, turn.pictures);
  write(current);
}

/** A question that got no answer went back into the draft, where it is no longer needed. */
function takeBackFailedQuestion(turn) {
  if (answerOf(turn).text || current.draft.text !== turn.text) return;
  const isAsked = ({ id }) => turn.pictures.some((picture) => picture.id === id);
  changeDraft({ text: "", pictures: current.draft.pictures.filter((picture) => !isAsked(picture)) });
}

function choose(index) {
  current.turns.at(-1).chosen = index;
  library.saveTurns(current);
  showTurns();
}

/** Have the last question answered, and resolve to the answer. It goes on while another chat is open. */
async function write(conversation) {
  changeDraft({ model: model?.id ?? conversation.draft.model });
  // Chunks can come faster than the screen shows them.
  const answering = conversation.answer(() => (frame ??= requestAnimationFrame(showTurns)));
  library.saveTurns(conversation);
  showTurns();
  transcript.scrollToTheEnd();
  const saving = setInterval(() => library.saveTurns(conversation), SAVE_EVERY_MS);
  const answer = await answering;
  clearInterval(saving);
  library.saveTurns(conversation);
  showTurns();
  if (conversation === current) byId("spoken").textContent = transcript.lastAnswer.spoken;
  return answer;
}

// Drawing

function showAll() {
  showHistory(library, current.id);
  showDraft();
  showTurns();
}

function showDraft() {
  const { text, pictures, settings } = current.draft;
  if (field.value !== text) field.value = text;
  showAttachments(pictures);
  markSettings(settings);
  showModel();
}

function showModel() {
  if (offer) model = showPicker(offer.models, current.draft.model, offer.defaultModel);
  offerAttachments(model);
}

function showTurns() {
  cancelAnimationFrame(frame);
  frame = null;
  const holdUp = current.isWriting ? watch.holdUpOf(answerOf(current.turns.at(-1)).model) : null;
  if (holdUp) current.notePause();
  transcript.draw(current, holdUp);
  const focused = document.activeElement;
  byId("stop").hidden = !current.isWriting;
  byId("send").hidden = current.isWriting;
  if (focused.hidden) (current.isWriting ? byId("stop") : field).focus();
}
