// What the browser keeps, in IndexedDB. Version 1 has three stores:
//
//   chats     { id, revision, updatedAt, turns }
//   drafts    { id, updatedAt, text, pictures, model, settings }, under the id of its chat
//   pictures  { id, name, size, url }, under [store, record's id, picture's id]
//
// In a stored record, every list called `pictures` holds only ids, so that a keystroke does not write megabytes.

const NAME = "shardctl";
export const VERSION = 1;
const RECORD_STORES = ["chats", "drafts"];

let opening = null;

/** Another tab has written this chat since this one read it. */
export class ConflictError extends Error {}

/** Not `crypto.randomUUID`, which a page lacks over plain HTTP. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Every record of a store, without its pictures. */
export function readAll(store) {
  return transact([store], "readonly", (records) => resultOf(records.getAll()));
}

export function read(store, id) {
  return transact([store, "pictures"], "readonly", async (records, pictures) => {
    const record = await resultOf(records.get(id));
    const found = await resultOf(pictures.getAll(picturesOf(store, id)));
    return record && mapPictures(record, (wanted) => found.find((picture) => picture.id === wanted));
  });
}

/** A record that has a `revision` may replace only the revision before it. */
export function write(store, record) {
  const used = new Map();
  const bare = mapPictures(record, (picture) => {
    used.set(picture.id, picture);
    return picture.id;
  });
  return transact([store, "pictures"], "readwrite", async (records, pictures) => {
    const old = await resultOf(records.get(bare.id));
    if (old?.revision && old.revision !== bare.revision - 1) throw new ConflictError();
    records.put(bare);
    for (const key of await resultOf(pictures.getAllKeys(picturesOf(store, bare.id)))) {
      const isStillUsed = used.delete(key.at(-1));
      if (!isStillUsed) pictures.delete(key);
    }
    for (const [id, picture] of used) pictures.put(picture, [store, bare.id, id]);
  });
}

/** Remove a chat, its draft and their pictures. */
export function remove(id) {
  return transact(["pictures", ...RECORD_STORES], "readwrite", (pictures, ...stores) => {
    for (const records of stores) {
      records.delete(id);
      pictures.delete(picturesOf(records.name, id));
    }
  });
}

/** Resolve to what `work` gives, once it is all written. A full disk shows only then. */
async function transact(stores, mode, work) {
  opening ??= open();
  const transaction = (await opening).transaction(stores, mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("The browser gave up the write."));
  });
  const [result] = await Promise.all([work(...stores.map((name) => transaction.objectStore(name))), ended]);
  return result;
}

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    for (const store of RECORD_STORES) request.result.createObjectStore(store, { keyPath: "id" });
    request.result.createObjectStore("pictures");
  };
  const database = await resultOf(request);
  database.onversionchange = () => database.close(); // or a newer page in another tab would wait for ever
  return database;
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Among keys, a list sorts after every string. */
const picturesOf = (store, id) => IDBKeyRange.bound([store, id], [store, id, []]);

function mapPictures(record, change) {
  const mapped = (holder) => (holder.pictures ? { ...holder, pictures: holder.pictures.map(change) } : holder);
  return structuredClone(record.turns ? { ...record, turns: record.turns.map(mapped) } : mapped(record));
}
