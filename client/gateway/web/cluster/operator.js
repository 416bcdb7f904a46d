// What only an operator may do: load and unload models, and see and cancel requests.

import { cancelRequest, isOperatorKey, loadModel, unloadModel } from "../api.js";
import { byId, element, onActions, showMessage, update } from "../dom.js";
import { count, duration, facts, shortName } from "../format.js";
import { keepKey } from "../key.js";

export function startOperator() {
  onActions(byId("cluster"), {
    "open-loader": () => byId("loader").showModal(),
    "open-promotion": () => byId("promotion").showModal(),
    unload: ({ dataset: { model } }) => confirm(`Unload ${model}?`) && attempt(byId("refused"), unloadModel(model)),
    cancel: ({ dataset: { id } }) => attempt(byId("refused"), cancelRequest(Number(id))),
  });
  startDialog(byId("loader"), load);
  startDialog(byId("promotion"), useClusterKey);
}

export function showOperator(isOperator, requests) {
  byId("open-loader").hidden = !isOperator;
  byId("open-promotion").hidden = isOperator;
  byId("requests").hidden = requests.length === 0;
  showRequests(requests);
}

/** A row stays with its request, so that a Cancel button never comes to mean another. */
function showRequests(requests) {
  const list = byId("requests").querySelector("ol");
  const rows = new Map([...list.children].map((row) => [Number(row.dataset.id), row]));
  for (const request of requests) {
    update(rows.get(request.id) ?? list.appendChild(element("li", { "data-id": request.id })), drawRequest(request));
    rows.delete(request.id);
  }
  for (const row of rows.values()) row.remove();
}

function drawRequest({ id, model, state, age_seconds: age, prompt_tokens: read, generated_tokens: written }) {
  const details = facts(`${state} for ${duration(age)}`, `${count(read, "token")} in`, `${written} out`);
  const cancel = { type: "button", class: "small", "data-action": "cancel", "data-id": id };
  return [
    element("div", {}, `#${id} ${shortName(model)}`, element("p", { class: "details" }, details)),
    element("button", { ...cancel, "aria-label": `Cancel request ${id}` }, "Cancel"),
  ];
}

/** The dialog closes once `act` has succeeded with its fields, and otherwise says why not. */
function startDialog(dialog, act) {
  const form = dialog.querySelector("form");
  onActions(form, { close: () => dialog.close() });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = form.querySelector(".primary");
    button.disabled = true;
    const hasSucceeded = await attempt(form.querySelector(".problem"), act(form.elements));
    button.disabled = false;
    if (!hasSucceeded) return;
    form.reset();
    dialog.close();
  });
}

function load({ model, name, dtype, on_demand: onDemand }) {
  return loadModel({
    model: model.value.trim(),
    name: name.value.trim() || undefined,
    dtype: dtype.value,
    on_demand: onDemand.checked,
  });
}

async function useClusterKey({ key }) {
  const entered = key.value.trim();
  if (!(await isOperatorKey(entered))) throw new Error("That is not the cluster key.");
  keepKey(entered);
}

/** Resolve to whether `action` succeeded, and show its failure in `node`. */
async function attempt(node, action) {
  const problem = await action.then(() => null, (error) => error.message);
  showMessage(node, problem);
  return !problem;
}
