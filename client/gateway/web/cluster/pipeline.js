// A model as its replicas, a replica as a chain of stages, and a stage as the workers that hold its layers.

import { element, unbroken, withCommands } from "../dom.js";
import { bytes, count, duration, facts, layers, nameAmong, number, shortName } from "../format.js";
import { drawTraining } from "./training.js";
import { toneOf } from "./watch.js";

const COLOURS = 6;

// A worker keeps its colour, so that the eye can follow layers from one to another.
const colours = new Map();

export function drawModel(model, watch, isOperator) {
  const state = watch.stateOf(model);
  const name = nameAmong(model.id, watch.status.models);
  const unload = { type: "button", class: "small", "data-action": "unload", "data-model": model.id };
  const replicas = groups(model.shards, (shard) => shard.replica);
  const cache = model.kv_tokens_running + model.kv_tokens_cached;
  const isRenamed = model.base && shortName(model.base) !== shortName(model.id);
  const details = facts(
    { embed: "embeds", rerank: "reranks" }[model.task],
    model.can_see && "sees pictures",
    isRenamed && `from ${shortName(model.base)}`,
    model.adapter && `adapter ${shortName(model.adapter)}`,
    model.on_demand && "on demand",
    model.dtype,
    model.layers && count(model.layers, "layer"),
    model.context && `context ${number(model.context)}`,
    cache > 0 && `${count(cache, "token")} in cache`,
    state === "ready" && model.expires_in > 0 && `idle in ${duration(model.expires_in)}`,
  );
  return element(
    "article",
    { class: "model" },
    element(
      "div",
      { class: "heading" },
      element("h2", { title: model.id }, name),
      element("span", { class: `state ${toneOf(state)}` }, state),
      isOperator && element("button", { ...unload, "aria-label": `Unload ${name}` }, "Unload"),
    ),
    element("p", { class: "details" }, unbroken(details)),
    replicas.length === 0 && model.layers && drawLayers(model, []),
    replicas.map((shards) => [
      replicas.length > 1 && element("h3", { class: "caption" }, `Replica ${shards[0].replica}`),
      drawLayers(model, shards),
      drawStages(model, shards, watch),
    ]),
    model.training && drawTraining(model.training),
    model.problem && element("p", { class: `problem ${toneOf(state)}` }, withCommands(model.problem.message)),
    model.note && element("p", { class: "note", role: "note" }, withCommands(model.note)),
  );
}

export function drawIdleWorkers(watch) {
  const { workers, models } = watch.status;
  const placed = new Set(models.flatMap(({ shards }) => shards.map(({ worker }) => worker)));
  const idle = workers.filter(({ name }) => !placed.has(name));
  return (
    idle.length > 0 && [
      element("h2", { class: "caption" }, "Idle workers"),
      element("div", { class: "idle" }, idle.map(drawIdleWorker)),
    ]
  );
}

/** A cell for each layer, in the colour of the worker that holds it. The cards below say the same in words. */
function drawLayers(model, shards) {
  const cells = Array.from({ length: model.layers }, (_, layer) => {
    const holders = shards.filter(({ layers: [start, end] }) => start <= layer && layer < end);
    const parts = holders.map(({ worker, state }) => element("i", { class: `${colourOf(worker)} ${state}` }));
    return element("span", {}, parts);
  });
  return element("div", { class: "layers", "aria-hidden": "true" }, cells);
}

function drawStages(model, shards, watch) {
  const isFlowing = model.state === "ready" && (model.kv_tokens_running > 0 || model.training?.is_running);
  const stages = groups(shards, (shard) => shard.layers[0]).map((ranks) => {
    const inOrder = ranks.toSorted((a, b) => a.rank - b.rank);
    return element("li", {}, inOrder.map((shard) => drawShard(model, shard, ranks.length, watch)));
  });
  return element("ol", { class: isFlowing ? "stages flowing" : "stages", "aria-label": "Stages" }, stages);
}

function drawShard(model, shard, ranks, watch) {
  const worker = watch.status.workers.find(({ name }) => name === shard.worker);
  if (!worker) return null; // it has just left, and the next status has the new plan
  const held = facts(layers(shard.layers), ranks > 1 && `rank ${shard.rank}`);
  const activity = shard.state === "ready" ? drawPace(watch.paceOf(model, shard)) : drawProgress(shard.progress);
  const gauges = element("div", { class: `gauges ${shard.state}` }, drawMemory(worker), activity);
  return card(worker, colourOf(worker.name), held, gauges);
}

function drawIdleWorker(worker) {
  return card(worker, "", `${bytes(worker.memory_bytes - worker.used_bytes)} free`);
}

function card({ name, state, engine, device, threads }, colour, held, gauges) {
  const hardware = facts(engine, device !== engine && device, count(threads, "thread"));
  return element(
    "div",
    { class: `worker ${colour}`, role: "group", "aria-label": `Worker ${name}` },
    element(
      "div",
      { class: "heading" },
      element("strong", {}, name),
      state !== "ready" && element("span", { class: "state warn" }, state),
      element("span", { class: "held" }, held),
    ),
    element("p", { class: "details" }, hardware),
    gauges,
  );
}

function drawMemory({ used_bytes: used, memory_bytes: total }) {
  return gauge("memory", `${bytes(used)} of ${bytes(total)}`, used / total);
}

function drawPace({ busy, stepSeconds }) {
  const speed = stepSeconds !== null && `${(stepSeconds * 1000).toFixed(stepSeconds < 0.1 ? 1 : 0)} ms/step`;
  return gauge("busy", facts(`${Math.round(busy * 100)}%`, speed), busy);
}

function drawProgress(progress) {
  if (!progress) return gauge("loading", "", 0);
  const { phase, done, total } = progress;
  const counted = { compiling: `${done} of ${count(total, "kernel")}`, linking: count(total, "rank") };
  const amount = counted[phase] ?? `${bytes(done)} of ${bytes(total)}`;
  return gauge(phase, amount, done / total);
}

function gauge(label, reading, share) {
  const bar = element("progress", { value: share || 0, "aria-hidden": "true" });
  return element("div", { class: "gauge" }, element("span", {}, label), element("span", {}, reading), bar);
}

function colourOf(name) {
  if (!colours.has(name)) colours.set(name, `colour-${colours.size % COLOURS}`);
  return colours.get(name);
}

/** The items that share a number, in the order of that number. */
function groups(items, numberOf) {
  const numbers = [...new Set(items.map(numberOf))].sort((a, b) => a - b);
  return numbers.map((wanted) => items.filter((item) => numberOf(item) === wanted));
}
