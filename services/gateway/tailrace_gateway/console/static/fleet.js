// The fleet view, which is drawn from what /health reports each second.

import { byId, element, table } from "./dom.js";

const MAX_SAMPLES = 120;
const MAX_GONE_ENGINES = 8;
const SVG = "http://www.w3.org/2000/svg";
const COUNTERS = ["prompt_tokens", "cached_tokens", "generated_tokens", "failovers", "core_restarts"];
const HEADINGS = ["Engine", "State", "Running", "Waiting", "KV cache", "Cache hits", "Failovers"];

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const sum = (engines, name) => engines.reduce((total, engine) => total + engine[name], 0);

const PLOTS = [
  { name: "speed", title: "Output tokens/s", format: whole },
  { name: "running", title: "Running", format: whole },
  { name: "backlog", title: "Backlog", format: whole },
  { name: "kvUse", title: "KV cache in use", format: percent, isShare: true },
  { name: "hits", title: "Prefix cache hits", format: percent, isShare: true },
  { name: "failovers", title: "Failovers and restarts", format: whole },
];

export class Fleet {
  constructor() {
    this.root = byId("fleet-view");
    this.views = new Map(); // by the model's name
  }

  update(models) {
    for (const [name, health] of Object.entries(models)) {
      if (!this.views.has(name)) {
        this.views.set(name, new ModelView(name));
        this.root.append(this.views.get(name).root);
      }
      this.views.get(name).update(health);
    }
  }

  close() {
    this.views.clear();
    this.root.replaceChildren();
  }
}

class ModelView {
  constructor(name) {
    this.engines = new Map(); // the last report of each, by id, even once it has gone
    this.samples = [];
    this.problem = element("p", { className: "error" });
    this.plots = element("div", { className: "plots" });
    this.table = table([], []);
    const parts = [element("h2", {}, name), this.problem, this.plots, this.table];
    this.root = element("section", {}, ...parts);
  }

  update({ engines, error, engines_differ_in: differences = [] }) {
    this.samples = [...this.samples, this.measure(engines)].slice(-MAX_SAMPLES);
    this.remember(engines);
    const warning = differences.length ? `The engines differ in: ${differences.join(", ")}.` : "";
    this.problem.textContent = error ? `No engine can answer: ${error}` : warning;
    this.plots.replaceChildren(...PLOTS.map((plot) => plotView(plot, this.samples)));
    const rows = [...this.engines.values()].map(cellsOf);
    // Its frame stays, and so does the place that a phone has scrolled it to.
    this.table.replaceChildren(table(HEADINGS.map((text) => [text]), rows).firstChild);
  }

  // Counts go on from the last sample, so that they do not fall when an engine goes.
  measure(engines) {
    const last = this.samples.at(-1);
    const totals = {};
    for (const name of COUNTERS) {
      const gains = engines.map((engine) => engine[name] - (this.engines.get(engine.id)?.[name] ?? 0));
      totals[name] = gains.reduce((total, gain) => total + Math.max(0, gain), last?.totals[name] ?? 0);
    }
    const time = performance.now() / 1000;
    const generated = totals.generated_tokens - last?.totals.generated_tokens;
    return {
      time,
      totals,
      speed: last ? generated / (time - last.time) : 0,
      running: sum(engines, "running"),
      backlog: sum(engines, "waiting") + sum(engines, "backlog"),
      kvUse: sum(engines, "kv_cache_usage") / Math.max(1, engines.length),
      hits: totals.cached_tokens / Math.max(1, totals.prompt_tokens),
      failovers: totals.failovers + totals.core_restarts,
    };
  }

  remember(engines) {
    for (const engine of this.engines.values()) engine.isGone = true;
    for (const engine of engines) this.engines.set(engine.id, engine);
    const gone = [...this.engines.values()].filter((engine) => engine.isGone);
    for (const engine of gone.slice(0, -MAX_GONE_ENGINES)) this.engines.delete(engine.id);
  }
}

function cellsOf(engine) {
  let state = engine.stalled ? "stalled" : "up";
  if (engine.isGone) state = "gone";
  const figures = [
    whole(engine.running),
    whole(engine.waiting + engine.backlog),
    percent(engine.kv_cache_usage),
    percent(engine.cached_tokens / Math.max(1, engine.prompt_tokens)),
    whole(engine.failovers + engine.core_restarts),
  ];
  const badge = element("span", { className: `state ${state}` }, state);
  return [[engine.id], [badge], ...figures.map((text) => [engine.isGone ? "–" : text])];
}

function plotView({ name, title, format, isShare }, samples) {
  const values = samples.map((sample) => sample[name]);
  const top = isShare ? 1 : Math.max(1, ...values);
  const width = Math.max(30, values.length - 1);
  const points = values.map((value, index) => {
    return `${width - values.length + 1 + index},${1 - value / top}`;
  });
  const line = document.createElementNS(SVG, "polyline");
  line.setAttribute("points", points.join(" "));
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 -0.05 ${width} 1.1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.ariaHidden = "true";
  svg.append(line);
  const figure = element("strong", {}, format(values.at(-1)));
  return element("figure", { className: "plot" }, element("figcaption", {}, title), figure, svg);
}
