// Reads the server's metrics each second: plots them, and notices when it goes or another takes its place.

import { readMetrics, UNREACHABLE } from "./api.js";
import { byId, fromTemplate } from "./dom.js";

const POINTS = 60;

// Gives a function that adds a value. NaN leaves a gap.
function addPlot(name, least, unit) {
  const figure = byId("plots").appendChild(fromTemplate("plot"));
  figure.querySelector(".name").textContent = name;
  const values = Array(POINTS).fill(NaN);
  return (value) => {
    values.push(value);
    values.shift();
    const top = Math.max(least, ...values.filter(Number.isFinite));
    const steps = values.map((each, x) => {
      const pen = Number.isFinite(values[x - 1]) ? "L" : "M";
      return Number.isFinite(each) ? `${pen}${x},${100 - (100 * each) / top}` : "";
    });
    figure.querySelector("path").setAttribute("d", steps.join(""));
    figure.querySelector(".now").textContent = Number.isFinite(value) ? `${Math.round(value)}${unit}` : "no data";
  };
}

// `onConnect` is called at the start, and whenever the server comes back or is another one.
export async function watchServer(onConnect) {
  const plotThroughput = addPlot("Throughput", 10, " tokens/s");
  const plotQueue = addPlot("Queue", 4, " waiting");
  const plotCache = addPlot("Cache", 100, "% in use");
  for (let before = {}; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    const metric = await readMetrics().catch(() => () => NaN);
    const now = { at: performance.now(), tokens: metric("jetllama_generated_tokens_total") };
    now.process = metric("jetllama_process_id");
    const isSame = now.process === before.process && now.tokens >= before.tokens;
    plotThroughput(isSame ? (1000 * (now.tokens - before.tokens)) / (now.at - before.at) : NaN);
    plotQueue(metric("jetstream_prefill_backlog_size"));
    plotCache(metric("kv_cache_utilization_perc"));
    if (Number.isNaN(now.process)) {
      byId("status").textContent = UNREACHABLE;
    } else if (!isSame) {
      if (byId("status").textContent === UNREACHABLE) byId("status").textContent = "";
      onConnect();
    }
    before = now;
  }
}
