// The cluster's half of the page: its health, its totals, the pipelines and the list of events.

import { byId, element, showMessage, svg, update } from "../dom.js";
import { count, facts, number } from "../format.js";
import { drawIdleWorkers, drawModel } from "./pipeline.js";
import { HISTORY_SECONDS, toneOf } from "./watch.js";

const EVENTS_SHOWN = 8;

export function showCluster(watch, isOperator) {
  const { models, workers, standby } = watch.status;
  const states = models.map((model) => watch.stateOf(model));
  const state = states.find((state) => state !== "ready" && state !== "idle") ?? "ready";
  if (models.length) showHealth(toneOf(state), facts(state, count(workers.length, "worker")));
  else showHealth("plain", "no model");
  byId("outage").hidden = true;
  update(
    byId("picture"),
    drawTotals(watch),
    models.map((model) => drawModel(model, watch, isOperator)),
    models.length === 0 && element("p", { class: "hint" }, "No model is served."),
    drawIdleWorkers(watch),
    standby && drawStandby(standby),
  );
  showNews(watch);
}

/** The last picture stays, dimmed. */
export function showOutage(watch, message) {
  showHealth("bad", "unreachable");
  showMessage(byId("outage"), message);
  showNews(watch);
}

function showHealth(tone, text) {
  update(byId("health"), element("span", { class: `state ${tone}` }, text));
}

function showNews(watch) {
  const list = byId("events");
  for (const { tone, text } of watch.takeNews()) {
    const time = element("time", {}, new Date().toLocaleTimeString([], { hourCycle: "h23" }));
    list.prepend(element("li", { class: tone }, time, element("span", {}, text)));
  }
  while (list.children.length > EVENTS_SHOWN) list.lastChild.remove();
}

function drawTotals(watch) {
  const { tokens_per_second: speed, requests, totals } = watch.status;
  const acceptance = totals.accepted_tokens / totals.drafted_tokens;
  const total = (label, ...value) => element("div", {}, element("dt", {}, label), element("dd", {}, value));
  return element(
    "dl",
    { class: "totals" },
    total("tokens/s", speed.toFixed(1), drawSpeedHistory(watch.readings)),
    total("running", number(requests.running)),
    total("queued", number(requests.queued)),
    total("drafts accepted", totals.drafted_tokens ? `${Math.round(100 * acceptance)}%` : "–"),
    total("failovers", number(totals.failovers)),
  );
}

function drawStandby({ address, state, problem }) {
  const text = `The standby broker at ${address} is ${state}.${problem ? ` ${problem}` : ""}`;
  return element("p", { id: "standby", class: state === "ready" ? "hint" : "problem warn" }, text);
}

function drawSpeedHistory(readings) {
  const now = readings.at(-1).time;
  const peak = Math.max(1, ...readings.map(({ status }) => status.tokens_per_second));
  const points = readings.map(({ time, status }) => [time - now, -status.tokens_per_second / peak]);
  const chart = svg("svg", { viewBox: `${-HISTORY_SECONDS} -1 ${HISTORY_SECONDS} 1`, preserveAspectRatio: "none" });
  chart.ariaHidden = "true";
  chart.append(svg("polygon", { points: [[points[0][0], 0], ...points, [0, 0]].join(" ") }));
  chart.append(svg("polyline", { points: points.join(" ") }));
  return chart;
}
