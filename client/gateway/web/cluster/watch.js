// The recent statuses, compared to find how busy each shard is and what has changed.

import { shortName } from "../format.js";

const RATE_SECONDS = 2;
export const HISTORY_SECONDS = 60;

/** The CSS class that colours a model's state. */
export const toneOf = (state) => ({ ready: "good", idle: "plain", failed: "bad" })[state] ?? "warn";

/** What a model that is waiting lacks. An on-demand one may only be waiting for another to give way. */
const lackOf = (model, workers) => (model.on_demand && workers.length > 0 ? "room on the workers" : "workers");

export class Watch {
  /** The last minute's `{ time, status }`, oldest first. */
  readings = [];
  #news = [];
  #isLost = false;
  #recovering = new Set();

  get status() {
    return this.readings.at(-1).status;
  }

  see(status, time) {
    const before = this.readings.at(-1)?.status;
    if (this.#isLost) this.#tell("good", "The cluster answers again.");
    this.#isLost = false;
    if (before) {
      this.#compareWorkers(before, status);
      this.#compareModels(before, status);
    }
    this.readings = [...this.readings.filter((old) => time - old.time <= HISTORY_SECONDS), { time, status }];
  }

  miss() {
    if (!this.#isLost) this.#tell("bad", "The cluster does not answer.");
    this.#isLost = true;
  }

  /** The `{ tone, text }` of what has happened since the last call. */
  takeNews() {
    return this.#news.splice(0);
  }

  /** The model's own state, or "recovering" while it is being loaded again after a failover. */
  stateOf(model) {
    return model.state === "loading" && this.#recovering.has(model.id) ? "recovering" : model.state;
  }

  /** The share of the last moments that a worker spent on this shard, and what a step took, if it made any. */
  paceOf(model, shard) {
    const now = this.readings.at(-1).time;
    const { time, status } = this.readings.findLast((old) => now - old.time >= RATE_SECONDS) ?? this.readings[0];
    const shards = status.models.find(({ id }) => id === model.id)?.shards ?? [];
    const before = shards.find(({ worker, replica }) => worker === shard.worker && replica === shard.replica);
    // One that has been placed again counts from zero.
    if (!before || shard.steps <= before.steps) return { busy: 0, stepSeconds: null };
    const seconds = Math.max(shard.busy_seconds - before.busy_seconds, 0);
    return { busy: Math.min(seconds / (now - time), 1), stepSeconds: seconds / (shard.steps - before.steps) };
  }

  /** What an answer of this model has to wait for, if anything. */
  holdUpOf(id) {
    if (this.#isLost) return "the cluster";
    const model = this.readings.at(-1)?.status.models.find((served) => served.id === id);
    if (model?.state === "waiting") return lackOf(model, this.status.workers);
    return ["idle", "opening", "loading"].includes(model?.state) ? "the model to load" : null;
  }

  #compareWorkers(before, after) {
    const states = (status) => new Map(status.workers.map(({ name, state }) => [name, state]));
    const [was, is] = [states(before), states(after)];
    for (const [name, state] of was) {
      if (!is.has(name)) this.#tell(state === "draining" ? "plain" : "bad", `${name} left.`);
    }
    for (const [name, state] of is) {
      if (!was.has(name)) this.#tell("good", `${name} joined.`);
      else if (state === "draining" && was.get(name) !== state) this.#tell("plain", `${name} is draining.`);
    }
  }

  #compareModels(before, after) {
    const hasFailedOver = after.totals.failovers > before.totals.failovers;
    for (const { id } of before.models) {
      if (!after.models.some((model) => model.id === id)) this.#tell("plain", `${shortName(id)} was unloaded.`);
    }
    if (hasFailedOver) this.#tell("warn", "Failover: the layers are being placed again.");
    for (const model of after.models) {
      const old = before.models.find(({ id }) => id === model.id);
      if (hasFailedOver && old?.state === "ready" && model.state !== "ready") this.#recovering.add(model.id);
      if (["ready", "idle"].includes(model.state)) this.#recovering.delete(model.id);
      if (!old || describe(old) !== describe(model)) this.#tell(toneOf(model.state), describe(model));
    }
  }

  #tell(tone, text) {
    this.#news.push({ tone, text });
  }
}

function describe({ id, state, shards }) {
  const workers = [...new Set(shards.map(({ worker }) => worker))].join(", ");
  return `${shortName(id)} ${state === "failed" ? "has" : "is"} ${state}${workers && ` on ${workers}`}.`;
}
