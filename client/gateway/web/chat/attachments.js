// The pictures that wait to go with the next message: chosen, pasted or dropped.

import { byId, element, showMessage } from "../dom.js";
import { bytes, shortName } from "../format.js";
import { newId } from "./store.js";

// The gateway's limits for one request. It checks them too, but only after the upload.
const MAX_PICTURES = 32;
const MAX_BYTES = 48e6;

const chooser = byId("chooser");

let model = null; // the status of the one that is chosen
let pictures = []; // `{ id, name, size, url }`
let onChange = null; // is given the new list, and has it shown
let reading = Promise.resolve(); // files are read one after another, so that they keep their order

export function startAttachments(listener) {
  onChange = listener;
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attach([...chooser.files]);
    chooser.value = ""; // or the same file could not be chosen again
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside it.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  // Anywhere on the page, because the browser would otherwise leave the chat to show the file.
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, followDrag);
}

export function offerAttachments(chosenModel) {
  model = chosenModel;
  byId("attach").hidden = !model?.can_see;
}

/** Resolves once the files that have been given so far are read. */
export const attachmentsRead = () => reading;

export function showAttachments(waiting) {
  if (waiting === pictures) return;
  pictures = waiting;
  byId("attachments").replaceChildren(...pictures.map(removableThumbnail));
  complain("");
}

export const thumbnail = ({ name, url }) => element("img", { class: "thumbnail", src: url, alt: name, title: name });

function followDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("composer").classList.toggle("target", event.type === "dragover" && Boolean(model?.can_see));
  if (event.type === "drop") attach([...event.dataTransfer.files]);
}

function attach(files) {
  reading = reading.then(async () => {
    const problems = new Set();
    for (const file of files) {
      try {
        check(file);
        const url = await readAsDataUrl(file);
        onChange([...pictures, { id: newId(), name: file.name, size: file.size, url }]);
      } catch (error) {
        problems.add(error.message);
      }
    }
    complain([...problems].join(" "));
  });
}

function check({ name, type, size }) {
  const total = pictures.reduce((sum, picture) => sum + picture.size, size);
  if (!model?.can_see) throw new Error(`${model ? shortName(model.id) : "This cluster"} cannot see pictures.`);
  if (type && !type.startsWith("image/")) throw new Error(`${name} is not a picture.`);
  if (pictures.length >= MAX_PICTURES) throw new Error(`A chat may have ${MAX_PICTURES} pictures.`);
  if (total > MAX_BYTES) throw new Error(`With ${name}, the pictures would be over the limit of ${bytes(MAX_BYTES)}.`);
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function removableThumbnail(picture) {
  const button = element("button", { type: "button", "aria-label": `Remove ${picture.name}` }, "×");
  button.addEventListener("click", () => {
    onChange(pictures.filter((other) => other !== picture));
    byId("message").focus();
  });
  return element("li", {}, thumbnail(picture), button);
}

function complain(message) {
  showMessage(byId("unattached"), message);
}
