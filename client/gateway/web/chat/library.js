// All conversations of this browser. It keeps them stored, and in step with other tabs.

import { Conversation } from "./conversation.js";
import * as store from "./store.js";

const TITLE_LENGTH = 80;

const REASONS = {
  QuotaExceededError: "This browser's storage is full. Delete some chats to make room.",
  SecurityError: "This browser blocks the page's storage.",
  VersionError: "This browser's chats were stored by a newer shardctl.",
};

/** It fires `change` for its list and its problem, and `replace` and `fork` with a conversation as their detail. */
export class Library extends EventTarget {
  problem = null; // why something could not be read or stored
  latestSettings = {}; // those of the draft that was stored last
  #summaries = new Map(); // `{ id, title, updatedAt }` by id
  #opened = new Map(); // conversations by id
  #unsaved = { chats: new Set(), drafts: new Set() }; // conversations, by the store that is behind
  #queue = Promise.resolve(); // the store is used by one job at a time, so that revisions follow each other
  #jobs = 0;
  #otherTabs = new BroadcastChannel("shardctl-chats");

  /** Newest first. */
  get summaries() {
    return [...this.#summaries.values()].sort((a, b) => b.updatedAt - a.updatedAt);
  }

  /** Whether closing the tab now would lose anything. */
  get hasUnsaved() {
    return this.#jobs > 0 || [...this.#opened.values()].some((conversation) => this.#isAhead(conversation));
  }

  start() {
    this.#otherTabs.onmessage = ({ data }) => this.#enqueue(() => this.#follow(data));
    return this.#enqueue(async () => {
      const chats = await store.readAll("chats");
      const drafts = (await store.readAll("drafts")).sort((a, b) => a.updatedAt - b.updatedAt);
      this.latestSettings = drafts.at(-1)?.settings ?? {};
      for (const draft of drafts) this.#list({ ...draft, turns: [], draft });
      for (const chat of chats) this.#list(chat);
    });
  }

  /** Resolve to the conversation of that id, or to nothing. */
  async open(id) {
    if (!this.#opened.has(id)) {
      await this.#enqueue(async () => {
        const conversation = Object.assign(new Conversation(), { id });
        if (await this.#read(conversation)) this.#opened.set(id, conversation);
      });
    }
    return this.#opened.get(id);
  }

  saveTurns(conversation) {
    this.#save("chats", conversation);
  }

  saveDraft(conversation) {
    this.#save("drafts", conversation);
  }

  remove(id) {
    const conversation = this.#opened.get(id);
    this.#forget(id);
    if (conversation) {
      conversation.isRemoved = true;
      conversation.stop();
    }
    return this.#enqueue(async () => {
      await store.remove(id);
      this.#otherTabs.postMessage(id);
      await this.#flush(); // there may be room now
    });
  }

  /** The conversations that exist only in this tab, as a file. */
  exportUnsaved() {
    const unsaved = new Set([...this.#unsaved.chats, ...this.#unsaved.drafts]);
    const chats = [...unsaved].map(({ id, turns, draft }) => ({ id, turns, draft }));
    return new Blob([JSON.stringify({ version: store.VERSION, chats }, null, 2)], { type: "application/json" });
  }

  #save(name, conversation) {
    if (conversation.isRemoved) return;
    this.#opened.set(conversation.id, conversation);
    this.#unsaved[name].add(conversation);
    this.#list(conversation);
    this.#tell("change");
    this.#enqueue(() => this.#flush());
  }

  /** Write all that is unsaved. One that does not fit keeps no other from being tried. */
  async #flush() {
    let failure = null;
    for (const [name, unsaved] of Object.entries(this.#unsaved)) {
      for (const conversation of [...unsaved]) {
        if (!unsaved.delete(conversation)) continue; // it was removed meanwhile
        try {
          await (name === "chats" ? this.#writeTurns(conversation) : this.#writeDraft(conversation));
          this.#otherTabs.postMessage(conversation.id);
        } catch (error) {
          unsaved.add(conversation);
          failure = error;
        }
      }
    }
    if (failure) throw failure;
    this.problem = null;
  }

  async #writeTurns(conversation) {
    const { id, revision, updatedAt, turns } = conversation;
    try {
      await store.write("chats", { id, revision: revision + 1, updatedAt, turns });
      conversation.revision += 1;
    } catch (error) {
      if (!(error instanceof store.ConflictError)) throw error;
      this.#fork(conversation);
      await this.#writeTurns(conversation);
      await this.#follow(id);
    }
  }

  #writeDraft({ id, draft }) {
    return store.write("drafts", { ...draft, id, updatedAt: Date.now() });
  }

  /** Two tabs have changed one chat at once. Both versions stay, and this tab's gets a new id. */
  #fork(conversation) {
    this.#opened.delete(conversation.id);
    conversation.id = store.newId();
    conversation.revision = 0;
    this.saveDraft(conversation);
    this.#tell("fork", conversation);
  }

  /** Take over what another tab has stored, unless this tab has something newer. */
  async #follow(id) {
    const stored = Object.assign(new Conversation(), { id });
    const exists = await this.#read(stored);
    const opened = this.#opened.get(id);
    if (opened && this.#isAhead(opened)) return;
    if (exists) this.#list(stored);
    else this.#forget(id);
    if (!opened) return;
    if (opened.revision !== stored.revision) Object.assign(opened, stored);
    opened.draft = stored.draft;
    this.#tell("replace", opened);
  }

  /** Fill a conversation in from the store, and resolve to whether anything of it was there. */
  async #read(conversation) {
    const chat = await store.read("chats", conversation.id);
    const draft = await store.read("drafts", conversation.id);
    Object.assign(conversation, draft && { draft, updatedAt: draft.updatedAt }, chat);
    return Boolean(chat || draft);
  }

  #isAhead(conversation) {
    return conversation.isWriting || Object.values(this.#unsaved).some((unsaved) => unsaved.has(conversation));
  }

  #list({ id, updatedAt, turns, draft }) {
    const { text, pictures } = turns[0] ?? draft;
    const title = text.trim().slice(0, TITLE_LENGTH) || (pictures.length > 0 && "Pictures");
    if (title) this.#summaries.set(id, { id, updatedAt, title: turns.length > 0 ? title : `Draft: ${title}` });
    else this.#summaries.delete(id);
  }

  #forget(id) {
    for (const unsaved of Object.values(this.#unsaved)) unsaved.delete(this.#opened.get(id));
    this.#opened.delete(id);
    this.#summaries.delete(id);
  }

  #enqueue(job) {
    this.#jobs += 1;
    this.#queue = this.#queue
      .then(job)
      .catch((error) => {
        this.problem = REASONS[error.name] ?? `This browser's storage has failed: ${error.message}`;
      })
      .then(() => {
        this.#jobs -= 1;
        this.#tell("change");
      });
    return this.#queue;
  }

  #tell(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
