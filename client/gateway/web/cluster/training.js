// A model's latest training job: how far it is, and its loss by step.

import { element, svg } from "../dom.js";
import { facts, number } from "../format.js";

export function drawTraining({ is_running: isRunning, progress }) {
  const { step, steps, tokens_per_second: speed } = progress;
  const curves = [
    { kind: "loss", label: "loss", points: progress.losses },
    { kind: "validation", label: "validation loss", points: progress.validation_losses },
  ].filter(({ points }) => points.length > 0);
  const ending = step === steps ? "Trained" : "Training stopped";
  const pace = facts(`step ${number(step)} of ${number(steps)}`, isRunning && `${number(Math.round(speed))} tokens/s`);
  return element(
    "section",
    { class: "training", "aria-label": "Training" },
    element(
      "div",
      { class: "heading" },
      element("h3", {}, isRunning ? "Training" : ending),
      element("span", { class: "details" }, pace),
    ),
    curves.length > 0 && [drawChart(curves, steps), element("p", { class: "legend" }, curves.map(drawLatest))],
  );
}

/** The legend says in words where the curves end. */
function drawChart(curves, steps) {
  const losses = curves.flatMap(({ points }) => points.map(([, loss]) => loss));
  const low = Math.min(...losses);
  const high = Math.max(...losses);
  const chart = svg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" });
  for (const { kind, points } of curves) {
    const places = points.map(([step, loss]) => [(1000 * step) / steps, (1000 * (high - loss)) / (high - low || 1)]);
    const dots = kind === "validation" ? places : places.slice(-1);
    chart.append(svg("polyline", { class: kind, points: places.join(" ") }));
    chart.append(svg("path", { class: kind, d: dots.map((place) => `M${place}h0`).join("") }));
  }
  const axis = (name, ...ends) => element("div", { class: name }, ends.map((end) => element("span", {}, end)));
  return element(
    "div",
    { class: "chart", "aria-hidden": "true" },
    axis("losses", high.toFixed(2), low.toFixed(2)),
    chart,
    axis("steps", "0", number(steps)),
  );
}

function drawLatest({ kind, label, points }) {
  const [, loss] = points.at(-1);
  return element("span", { class: kind }, `${label} ${loss.toFixed(4)}`);
}
