// The system prompt and the sampling settings. Fields have the names of the API's parameters.

import { byId } from "../dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

export function startSettings({ current, onChange }) {
  byId("open-settings").addEventListener("click", () => {
    for (const field of fields) field.value = current()[field.name] ?? "";
    dialog.showModal();
  });
  form.addEventListener("input", () => onChange(read()));
  form.addEventListener("reset", () => onChange({}));
  dialog.addEventListener("cancel", (event) => form.reportValidity() || event.preventDefault());
}

export function markSettings(settings) {
  byId("open-settings").classList.toggle("changed", Object.keys(settings).length > 0);
}

/** An empty field leaves the choice to the model. */
function read() {
  const given = fields.filter((field) => field.value.trim() && field.validity.valid);
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}
