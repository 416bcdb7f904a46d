// The choice of a model. It never moves to another model by itself once one has been used.

import { byId, element, showMessage, update } from "../dom.js";
import { nameAmong } from "../format.js";

const MARKS = { ready: "", idle: " (on demand)" };

const picker = byId("model");

/** Offer the models that can chat. Return the status of the wanted one, or of the default if none is wanted. */
export function showPicker(served, wanted, defaultModel) {
  const models = served.filter(({ task }) => task === "generate");
  const named = (name) => models.find(({ id, other_names: others }) => id === name || others.includes(name));
  const usable = models.filter(({ state }) => state !== "failed");
  const gone = { id: wanted, state: "unloaded" };
  const chosen = wanted ? (named(wanted) ?? gone) : (named(defaultModel) ?? usable[0] ?? models[0]);
  const offered = chosen === gone ? [gone, ...models] : models;
  update(picker, offered.map((model) => drawOption(model, offered)));
  if (chosen && picker.value !== chosen.id) picker.value = chosen.id;
  picker.hidden = !chosen;
  const advice = chosen ? adviceOn(chosen, nameAmong(chosen.id, offered)) : "No model that can chat is served.";
  showMessage(byId("advice"), advice);
  return chosen;
}

function drawOption({ id, state }, offered) {
  const isUnusable = state === "failed" || state === "unloaded";
  const label = nameAmong(id, offered) + (MARKS[state] ?? ` (${state})`);
  return element("option", { value: id, title: id, disabled: isUnusable && "" }, label);
}

function adviceOn({ state, shards, on_demand: isOnDemand }, name) {
  if (state === "ready") return null;
  if (state === "unloaded") return `${name} is no longer served. Pick another model.`;
  if (state === "failed") return `${name} has failed to load.`;
  if (state === "idle") return `${name} loads on demand, so its first answer waits for that.`;
  if (state === "waiting") return `${name} is waiting for ${isOnDemand ? "room on the " : ""}workers.`;
  return `${name} is still loading${downloaded(shards)}.`;
}

/** How far the slowest download has come, if there is one. */
function downloaded(shards) {
  const downloads = shards.map(({ progress }) => progress).filter((progress) => progress?.phase === "downloading");
  if (downloads.length === 0) return "";
  const shares = downloads.map(({ done, total }) => done / total || 0);
  return `: ${Math.floor(100 * Math.min(...shares))}% downloaded`;
}
