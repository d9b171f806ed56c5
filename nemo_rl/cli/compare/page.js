// The charts and the controls of page.html.
//
// Plotly gets only numbers and colours, because it would interpret HTML and %{...} in a text. The titles, the legend
// and the tooltip are ordinary elements of the page.
"use strict";

const PIXELS_PER_BUCKET = 2; // a long curve is drawn through the lowest and the highest point of each bucket
const MOST_POINTS_WITH_DOTS = 30;
const MOST_RUNS_IN_TOOLTIP = 20;
// The mode bar stays off, as it has links to plotly's site and a button that uploads the chart.
const PLOTLY_CONFIG = { displayModeBar: false, showSendToCloud: false, showTips: false, doubleClick: "autosize" };

const byId = (id) => document.getElementById(id);
const cssValue = (element, name) => getComputedStyle(element).getPropertyValue(name).trim();

const runs = [...byId("runs").children].map((row, number) => {
  const label = row.querySelector(".label");
  const dash = label.classList.contains("dashed") ? "dot" : "solid";
  return { number, label, dash, color: cssValue(label, "--c"), checkbox: row.querySelector("input") };
});
let stepRange = null; // the zoom along the steps, which all charts share

// ---- Curves: {run, steps, values, smoothed, digits}, where a gap is NaN ----

/** Read the curves that `_pack` in charts.py has stored in an element. */
async function unpack(element) {
  const lengths = JSON.parse(element.dataset.lengths);
  const total = lengths.reduce((sum, length) => sum + length, 0);
  const binary = atob(element.textContent);
  const compressed = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) compressed[i] = binary.charCodeAt(i);
  const stream = new Response(compressed).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());

  const isFloat32 = element.dataset.valueBytes === "4";
  const steps = interleave(bytes, total, Float64Array);
  const values = interleave(bytes.subarray(8 * total), total, isFloat32 ? Float32Array : Float64Array);
  for (let i = 1; i < total; i++) steps[i] += steps[i - 1];

  let end = 0;
  const curves = runs.map((run) => {
    const start = end;
    end += lengths[run.number];
    return { run, steps: steps.subarray(start, end), values: values.subarray(start, end), digits: isFloat32 ? 7 : 12 };
  });
  return curves.filter((curve) => curve.steps.length);
}

/** Rebuild `count` numbers from all their first bytes, then all their second bytes, and so on. */
function interleave(planes, count, ArrayType) {
  const size = ArrayType.BYTES_PER_ELEMENT;
  const bytes = new Uint8Array(count * size);
  for (let plane = 0; plane < size; plane++) {
    for (let i = 0; i < count; i++) bytes[i * size + plane] = planes[plane * count + i];
  }
  return new ArrayType(bytes.buffer);
}

/** A moving average in which a value counts `weight ** age`. The age is in steps, so rare validations barely move. */
function smooth({ steps, values }, weight) {
  const smoothed = new Float64Array(values.length).fill(NaN);
  let mean = 0;
  let totalWeight = 0;
  let previousStep = steps[0];
  for (let i = 0; i < values.length; i++) {
    if (Number.isNaN(values[i])) continue;
    const age = steps[i] - previousStep;
    totalWeight = 1 + totalWeight * (age === 1 ? weight : weight ** age);
    mean += (values[i] - mean) / totalWeight;
    smoothed[i] = mean;
    previousStep = steps[i];
  }
  return smoothed;
}

/** The index of the first step that is at least `step`. */
function bisect(steps, step) {
  let low = 0;
  let high = steps.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The points to draw within the zoom: each bucket's lowest and highest, and a gap if it has one. No spike is lost. */
function pointsToDraw(steps, values, buckets) {
  const start = stepRange ? Math.max(0, bisect(steps, stepRange[0]) - 1) : 0;
  const end = stepRange ? Math.min(steps.length, bisect(steps, stepRange[1]) + 1) : steps.length;
  const size = Math.ceil((end - start) / buckets);
  const kept = new Set([start, end - 1]);
  for (let first = start; first < end; first += size) {
    let lowest = -1;
    let highest = -1;
    let gap = -1;
    for (let i = first; i < Math.min(first + size, end); i++) {
      if (Number.isNaN(values[i])) {
        gap = i;
        continue;
      }
      if (lowest < 0 || values[i] < values[lowest]) lowest = i;
      if (highest < 0 || values[i] > values[highest]) highest = i;
    }
    kept.add(lowest).add(highest).add(gap);
  }
  kept.delete(-1);
  const indices = [...kept].sort((a, b) => a - b);
  return { x: indices.map((i) => steps[i]), y: indices.map((i) => (Number.isNaN(values[i]) ? null : values[i])) };
}

// ---- Charts ----

/** A colour mixed with the background. Transparent lines of many runs would add up, and hide the smoothed ones. */
function faded(color) {
  const channels = (hex) => hex.match(/\w\w/g).map((digits) => parseInt(digits, 16));
  const background = channels(cssValue(document.body, "--card"));
  return `rgb(${channels(color).map((channel, i) => Math.round(0.4 * channel + 0.6 * background[i]))})`;
}

/** A curve's traces: its values, its smoothed values over them, and dots where a line alone would show too little. */
function lineTraces(curve, buckets) {
  const { color, dash, number } = curve.run;
  const common = { type: "scatter", mode: "lines", hoverinfo: "none", meta: number };
  const raw = pointsToDraw(curve.steps, curve.values, buckets);
  const traces = [];
  if (curve.smoothed) {
    traces.push({ ...common, ...raw, line: { color: faded(color), width: 1 } });
    const smoothed = pointsToDraw(curve.steps, curve.smoothed, buckets);
    traces.push({ ...common, ...smoothed, line: { color, dash, width: 1.7 } });
  } else {
    traces.push({ ...common, ...raw, line: { color, dash, width: 1.5 } });
  }
  const hasDot = (_, i) => raw.y.length <= MOST_POINTS_WITH_DOTS || (raw.y[i - 1] ?? raw.y[i + 1] ?? null) === null;
  const dots = { x: raw.x.filter(hasDot), y: raw.y.filter(hasDot) };
  if (dots.x.length) traces.push({ ...common, ...dots, mode: "markers", marker: { color, size: 5 } });
  return traces;
}

function barTrace({ run, values }, position) {
  const marker = { color: run.color };
  return { type: "bar", x: [position], y: [values[0]], marker, hoverinfo: "none", meta: run.number };
}

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.plot = figure.querySelector(".plot");
    this.curves = null; // unpacked only while the chart is on or near the screen
    this.valueRange = null; // the zoom along the values
    this.isNear = false;
    this.isStale = true;
    const button = figure.querySelector(".enlarge");
    button.addEventListener("click", () => {
      button.ariaPressed = figure.classList.toggle("large");
      figure.scrollIntoView({ block: "nearest" });
      redraw([this]);
    });
  }

  shownCurves() {
    return this.curves.filter((curve) => curve.run.checkbox.checked);
  }

  async draw() {
    const isNew = !this.curves;
    this.isStale = false;
    this.curves ??= await unpack(byId(this.figure.dataset.curves));
    // Evaluations have one value each, all at step 0, where dots would hide each other.
    this.hasBars = this.curves.every(({ steps }) => steps.length === 1 && steps[0] === 0);
    const weight = this.hasBars ? 0 : byId("smoothing").valueAsNumber;
    const curves = this.shownCurves();
    for (const curve of curves) curve.smoothed = weight ? smooth(curve, weight) : null;

    const buckets = Math.max(50, this.plot.clientWidth / PIXELS_PER_BUCKET);
    const traces = this.hasBars ? curves.map(barTrace) : curves.flatMap((curve) => lineTraces(curve, buckets));
    traces.sort((a, b) => (a.line?.width ?? 2) - (b.line?.width ?? 2)); // the thin lines go underneath
    await Plotly.react(this.plot, traces, this.layout(), PLOTLY_CONFIG);
    if (isNew) {
      this.plot.on("plotly_hover", (event) => showTooltip(this, event));
      this.plot.on("plotly_unhover", hideTooltip);
      this.plot.on("plotly_relayout", (change) => this.zoom(change));
    }
  }

  layout() {
    const [faint, rule, card] = ["--faint", "--rule", "--card"].map((name) => cssValue(document.body, name));
    const axis = (range) => ({
      gridcolor: rule,
      zeroline: false,
      ticklabelstandoff: 4,
      automargin: true,
      fixedrange: this.hasBars,
      ...(range && !this.hasBars ? { range: [...range], autorange: false } : { autorange: true }),
    });
    const [firstStep, lastStep] = stepRange ?? [0, Math.max(...this.curves.map(({ steps }) => steps.at(-1)))];
    return {
      width: this.plot.clientWidth,
      height: this.plot.clientHeight,
      margin: { l: 44, r: 10, t: 8, b: 22 },
      font: { family: "system-ui, sans-serif", size: 11, color: faint },
      paper_bgcolor: card,
      plot_bgcolor: card,
      showlegend: false,
      hovermode: "closest",
      hoverdistance: -1,
      xaxis: {
        ...axis(stepRange),
        type: "linear",
        visible: !this.hasBars,
        showgrid: false,
        tickformat: ",d",
        ...(lastStep - firstStep < 8 ? { dtick: 1 } : { nticks: 7 }),
        showspikes: !this.hasBars,
        spikemode: "across",
        spikethickness: -1,
        spikedash: "dot",
        spikecolor: faint,
      },
      yaxis: {
        ...axis(this.valueRange),
        type: byId("log-scale").checked ? "log" : "linear",
        nticks: 6,
        exponentformat: "e",
        minexponent: 4,
      },
    };
  }

  /** Follow a drag or a double click. The charts are drawn again, with the detail that the new range allows. */
  zoom(change) {
    if (change["xaxis.autorange"] || change["yaxis.autorange"]) return resetZoom();
    if ("yaxis.range[0]" in change) this.valueRange = [...this.plot.layout.yaxis.range];
    if ("xaxis.range[0]" in change) {
      stepRange = [...this.plot.layout.xaxis.range];
      redraw();
    }
  }

  release() {
    Plotly.purge(this.plot);
    this.curves = null;
    this.isStale = true;
  }
}

const chartOf = new Map([...document.querySelectorAll(".chart")].map((figure) => [figure, new Chart(figure)]));
const charts = [...chartOf.values()];
let isDrawing = false;

/** Mark charts as outdated, and draw the ones near the screen. Between two charts, the browser handles input. */
async function redraw(outdated = charts) {
  for (const chart of outdated) chart.isStale = true;
  if (isDrawing) return;
  isDrawing = true;
  document.body.ariaBusy = "true";
  try {
    for (let chart; (chart = charts.find((chart) => chart.isNear && chart.isStale)); ) {
      await chart.draw();
      await new Promise((resolve) => setTimeout(resolve));
    }
    for (const chart of charts) if (chart.curves && !chart.isNear) chart.release();
  } finally {
    isDrawing = false;
    document.body.ariaBusy = "false";
  }
}

function resetZoom() {
  stepRange = null;
  for (const chart of charts) chart.valueRange = null;
  redraw();
}

// ---- The tooltip ----

function formatValue(value, digits) {
  if (Number.isNaN(value)) return "no value";
  if (Number.isSafeInteger(value)) return value.toLocaleString("en-US");
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

function addRow(table, tag, cells) {
  const row = table.insertRow();
  for (const cell of cells) row.appendChild(document.createElement(tag)).append(cell);
  return row;
}

/** Show every run's value at the step of the point that is nearest to the pointer, from the highest value down. */
function showTooltip(chart, { points: [point], event }) {
  const step = chart.hasBars ? 0 : point.x;
  let entries = [];
  for (const { run, steps, values, smoothed, digits } of chart.shownCurves()) {
    const index = bisect(steps, step);
    if (steps[index] === step) entries.push({ run, digits, value: values[index], smoothed: smoothed?.[index] });
  }
  const rank = ({ value }) => (Number.isNaN(value) ? -Number.MAX_VALUE : value);
  entries.sort((a, b) => rank(b) - rank(a));
  const isNearest = (entry) => entry.run.number === point.data.meta;
  const centred = entries.findIndex(isNearest) - MOST_RUNS_IN_TOOLTIP / 2;
  const first = Math.min(centred, entries.length - MOST_RUNS_IN_TOOLTIP);
  entries = entries.slice(Math.max(0, first)).slice(0, MOST_RUNS_IN_TOOLTIP);

  const table = document.createElement("table");
  const isSmoothed = entries.some((entry) => entry.smoothed !== undefined);
  addRow(table, "th", [`Step ${step.toLocaleString("en-US")}`, "Value", ...(isSmoothed ? ["Smoothed"] : [])]);
  for (const entry of entries) {
    const numbers = isSmoothed ? [entry.value, entry.smoothed ?? NaN] : [entry.value];
    const cells = [entry.run.label.cloneNode(true), ...numbers.map((number) => formatValue(number, entry.digits))];
    addRow(table, "td", cells).classList.toggle("nearest", isNearest(entry));
  }

  const tooltip = byId("tooltip");
  tooltip.replaceChildren(table);
  tooltip.hidden = false;
  tooltip.style.left = "0"; // near the right edge, the tooltip would be squeezed before it is measured
  const { width, height } = tooltip.getBoundingClientRect();
  const fitsOnTheRight = event.clientX + width + 40 < innerWidth;
  tooltip.style.left = `${Math.max(0, fitsOnTheRight ? event.clientX + 20 : event.clientX - width - 20)}px`;
  tooltip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - height - 8))}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}

// ---- The controls ----

function applyChoiceOfRuns() {
  for (const element of document.querySelectorAll("[data-run]")) {
    element.hidden = !runs[element.dataset.run].checkbox.checked;
  }
  redraw();
}

function showAllRuns(isShown) {
  for (const run of runs) run.checkbox.checked = isShown;
  applyChoiceOfRuns();
}

function applySmoothing() {
  byId("smoothing-value").value = byId("smoothing").valueAsNumber.toFixed(2);
  redraw();
}

function applyTheme() {
  document.documentElement.classList.toggle("dark", byId("dark").checked);
  redraw();
}

/** Show only the metrics whose names have all the words of the search. */
function applySearch() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const element of document.querySelectorAll(".outside-search")) element.hidden = words.length > 0;
  for (const group of byId("metrics").querySelectorAll(".group")) {
    for (const figure of group.querySelectorAll(".chart")) {
      figure.hidden = !words.every((word) => figure.dataset.metric.toLowerCase().includes(word));
    }
    const matches = group.querySelectorAll(".chart:not([hidden])").length;
    group.querySelector("summary small").textContent = matches;
    group.hidden = !matches;
    if (words.length) group.open = true;
  }
  byId("no-match").hidden = !words.length || byId("metrics").querySelector(".group:not([hidden])") !== null;
}

byId("runs").addEventListener("change", applyChoiceOfRuns);
byId("show-all").addEventListener("click", () => showAllRuns(true));
byId("show-none").addEventListener("click", () => showAllRuns(false));
byId("smoothing").addEventListener("input", applySmoothing);
byId("dark").addEventListener("change", applyTheme);
byId("search").addEventListener("input", applySearch);
byId("reset-zoom").addEventListener("click", resetZoom);
byId("log-scale").addEventListener("change", () => {
  for (const chart of charts) chart.valueRange = null; // a range on a log axis is in powers of ten
  redraw();
});
addEventListener("resize", () => redraw());
addEventListener("scroll", hideTooltip);

// At first, the average spans about a hundredth of the longest run, so a short run is not smoothed.
byId("smoothing").value = Math.max(0, 1 - 100 / Math.max(1, document.body.dataset.lastStep));
byId("dark").checked = matchMedia("(prefers-color-scheme: dark)").matches;
applySmoothing();
applyTheme();
document.body.ariaBusy = "true";

const observer = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) chartOf.get(entry.target).isNear = entry.isIntersecting;
    redraw([]);
  },
  { rootMargin: "200px" },
);
for (const figure of chartOf.keys()) observer.observe(figure);
if (!charts.length) redraw();
