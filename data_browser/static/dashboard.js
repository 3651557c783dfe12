// A chart for every figure of the page's runs, with one x axis, zoom and crosshair. The page's address holds the settings.
// A run is an element with `data-curves`. One that also has `data-off` is left out.
"use strict";

const AXES = {
  steps: { title: "Steps", format: ",d", leastTick: 1 },
  tokens: { title: "Tokens", format: "~s" },
  flops: { title: "Training FLOPs", format: "~e" },
  progress: { title: "Share of the run", format: "~%" },
  time: { title: "Training time", format: "~g" },
};
const TIME_UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
const DOMAINS = { chart: "sets", title: "Loss by domain", about: "Each held-out set. The run's loss is their mean." };
const POWERS_OF_TEN = Array.from({ length: 40 }, (_, index) => Number(`1e${index - 8}`));
const LEAST_DRAG_PX = 6;
const SHOWN_RUNS = "[data-curves]:not([data-off])";

const curves = new Map(); // a chart's id -> its Curve
let dashboard = null; // a live page gains it when its first run starts
let controls = null;
let drawnFor = null;
let shownRuns = [];
let frame = null; // the x axis as it was last drawn
let aim = null; // the point under the crosshair. A click makes it `held`
let drag = null;
let [drawing, isStale] = [false, false];

function settings() {
  const axis = [setting("x"), dashboard.dataset.axis].find((name) => Object.hasOwn(AXES, name));
  const logByDefault = dashboard.hasAttribute("data-log") && ["tokens", "flops"].includes(axis);
  const zoom = ["from", "to"].map((name) => Number.parseFloat(setting(name)));
  return {
    axis,
    log: setting("log") ? setting("log") === "1" : logByDefault,
    logY: setting("logy") === "1",
    smoothing: Math.min(Math.max(Number(setting("smooth")) || 0, 0), 1),
    zoom: zoom.every(Number.isFinite) && zoom[0] < zoom[1] ? zoom : null,
  };
}

function change(values) {
  remember(values);
  redraw();
}

const lastStep = (run) => run.curves.axes.steps[0].at(-1);

function frameOf(runs, { axis, log, zoom }, width) {
  const places = (stepOf) => runs.map((run) => placeOf(run.curves, axis, stepOf(run)));
  const low = log ? Math.min(...places(() => 1)) || 1 : 0;
  const all = [low, Math.max(...places(lastStep), 2 * low) || 1];
  const domain = zoom && zoom[1] > low ? [Math.max(zoom[0], low), zoom[1]] : all;
  const [warp, unwarp] = log ? [Math.log, Math.exp] : [Number, Number];
  const [start, span] = [warp(domain[0]), warp(domain[1]) - warp(domain[0])];
  const [unitName, unit] = axis === "time" ? (TIME_UNITS.find(([, seconds]) => all[1] >= 3 * seconds) ?? TIME_UNITS.at(-1)) : ["", 1];
  return {
    ...AXES[axis], axis, log, width, all, domain, unit,
    ticks: log && domain[1] > 100 * domain[0] ? POWERS_OF_TEN : undefined,
    title: AXES[axis].title + (unitName && `, in ${unitName}`),
    pixelOf: (place) => ((warp(place) - start) / span) * width,
    placeAt: (pixel) => unwarp(start + (pixel / width) * span),
  };
}

// The charts in order, each with its lines. A run on its own has its held-out sets in one chart.
function chartsOf(runs) {
  const charts = new Map();
  const alone = runs.length === 1;
  for (const run of runs) {
    for (const series of run.curves.series) {
      const about = alone && series.set ? { ...DOMAINS, rank: series.rank } : series;
      if (!charts.has(about.chart)) charts.set(about.chart, { ...about, lines: [] });
      const { lines } = charts.get(about.chart);
      const isSet = about !== series;
      lines.push({ run, series, name: isSet ? series.set : alone ? "" : run.name, color: colorOf(isSet ? lines.length : run.slot) });
    }
  }
  const group = ({ set, lines }) => (set ? 2 : lines.length < runs.length ? 1 : 0); // what all runs have is first
  const order = (one, other) => group(one) - group(other) || one.rank - other.rank || one.title.localeCompare(other.title);
  return [...charts.values()].sort(order);
}

async function loadRuns(problems) {
  const loading = [...main.querySelectorAll(SHOWN_RUNS)].map(async ({ dataset }) => {
    try {
      return { name: dataset.name, slot: Number(dataset.slot ?? 0), curves: await loadData(dataset.curves) };
    } catch (error) {
      problems.push(`${dataset.name} is left out: ${error.message}.`);
    }
  });
  return (await Promise.all(loading)).filter(Boolean).sort((one, other) => one.slot - other.slot);
}

async function draw() {
  const [chosen, problems, grid] = [settings(), [], dashboard.querySelector(".charts")];
  Object.assign(controls.smooth, { value: chosen.smoothing });
  controls.x.value = chosen.axis;
  controls.log.checked = chosen.log;
  controls.logy.checked = chosen.logY;
  controls.reset.disabled = controls.out.disabled = !chosen.zoom;

  [shownRuns] = await Promise.all([loadRuns(problems), loadVega()]);
  const charts = chartsOf(shownRuns);
  for (const [id, curve] of curves) {
    if (!charts.some(({ chart }) => chart === id)) curves.delete(id) && curve.remove();
  }
  charts.forEach((about, index) => {
    if (!curves.has(about.chart)) curves.set(about.chart, new Curve(about));
    const { section } = curves.get(about.chart);
    if (grid.children[index] !== section) grid.insertBefore(section, grid.children[index] ?? null);
  });
  dashboard.querySelector(".unchosen").hidden = charts.length > 0 || problems.length > 0;
  report(problems.join(" "));
  if (!charts.length) return;

  const width = grid.querySelector("figure").clientWidth - PLOT.left - PLOT.right;
  if (width <= 0) return;
  frame = frameOf(shownRuns, chosen, width);
  await Promise.all(shownRuns.map(async (run) => {
    [run.first, run.last] = frame.domain.map((place) => stepAt(run.curves, frame.axis, place));
    run.tiles = chosen.zoom ? await loadTiles(run.curves, run.first, run.last) : [];
  }));
  const offScreen = ({ chart }) => Math.abs(curves.get(chart).figure.getBoundingClientRect().top - innerHeight / 3);
  for (const { chart, lines } of charts.toSorted((one, other) => offScreen(one) - offScreen(other))) {
    await curves.get(chart).draw(lines, frame, chosen);
    await new Promise((resolve) => setTimeout(resolve)); // so that the page answers between charts
    if (isStale) return;
  }
  keepAim();
}

function report(problem) {
  if (problem) drawnFor = null; // a live page then tries again
  Object.assign(dashboard.querySelector(".note"), { textContent: problem, hidden: !problem });
}

// Draws once at a time. What changes meanwhile is drawn next.
async function redraw() {
  isStale = true;
  if (drawing) return;
  drawing = true;
  dashboard.ariaBusy = "true";
  while (isStale) {
    isStale = false;
    await draw().catch((error) => report(`The charts could not be drawn: ${error.message}.`));
  }
  drawing = false;
  dashboard.ariaBusy = "false";
}

function aimAt(next) {
  aim = next;
  for (const curve of curves.values()) curve.showAim(aim, frame.width);
}

// After a redraw, the crosshair stays on its update if that is still in view.
function keepAim() {
  const line = aim?.curve.lines.find((each) => each.run.name === aim.line.run.name && each.name === aim.line.name);
  const x = line?.pixelOf(aim.point.step);
  aimAt(x >= 0 && x <= frame.width && aim.curve.section.isConnected ? { ...aim, line, point: { ...aim.point, x } } : null);
}

function zoomTo(left, right) {
  const [from, to] = [Math.max(frame.placeAt(left), frame.all[0]), Math.min(frame.placeAt(right), frame.all[1])];
  const updates = Math.max(...shownRuns.map((run) => stepAt(run.curves, frame.axis, to) - stepAt(run.curves, frame.axis, from)));
  if (from <= frame.all[0] && to >= frame.all[1]) change({ from: null, to: null });
  else if (updates >= 2) change({ from: Number(from.toPrecision(9)), to: Number(to.toPrecision(9)) });
}

function zoomBy(factor) {
  const centre = aim?.point.x ?? frame.width / 2;
  zoomTo(centre - centre / factor, centre + (frame.width - centre) / factor);
}

// Another axis shows the same updates of the longest run.
function changeAxis(x) {
  const { axis, zoom } = settings();
  const longest = shownRuns.toSorted((one, other) => lastStep(other) - lastStep(one))[0]?.curves;
  const [from, to] = zoom && longest ? zoom.map((place) => Number(placeOf(longest, x, stepAt(longest, axis, place)).toPrecision(9))) : [];
  change({ x, from, to });
}

function pointerIn(event) {
  const curve = [...curves.values()].find((each) => each.figure.contains(event.target));
  if (!curve?.embedded || event.target.closest("a")) return {};
  const box = curve.figure.getBoundingClientRect();
  const x = Math.min(Math.max(event.clientX - box.left - PLOT.left, 0), frame.width);
  return { curve, x, y: event.clientY - box.top - PLOT.top };
}

function showBrush(from, to) {
  for (const { brush } of curves.values()) {
    Object.assign(brush.style, { left: `${PLOT.left + Math.min(from, to)}px`, width: `${Math.abs(to - from)}px` });
  }
}

function endDrag() {
  drag = null;
  showBrush(0, 0);
}

function onKey(event) {
  const curve = [...curves.values()].find((each) => each.figure === event.target);
  if (!curve || event.ctrlKey || event.metaKey || event.altKey) return;
  const line = aim?.curve === curve ? aim.line : curve.lines.find((each) => each.visible.length);
  const along = (direction) => {
    const points = direction > 0 ? line?.visible : line?.visible.toReversed();
    const from = aim ? aim.point.x + direction * (event.shiftKey ? 20 : 0) : -direction * Infinity;
    const point = points?.find(({ x }) => (x - from) * direction > 0);
    if (point) aimAt({ curve, line, point, held: true });
  };
  const action = {
    ArrowRight: () => along(1),
    ArrowLeft: () => along(-1),
    "+": () => zoomBy(2),
    "-": () => zoomBy(1 / 2),
    Enter: () => curve.readout.querySelector("a")?.click(),
    Escape: () => (aim ? aimAt(null) : change({ from: null, to: null })),
  }[event.key];
  if (action) event.preventDefault();
  action?.();
}

function listen() {
  const on = (type, listener) => dashboard.addEventListener(type, listener);
  on("pointerdown", (event) => {
    const { curve, x } = pointerIn(event);
    if (!curve || event.button) return;
    drag = { x };
    curve.figure.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => {
    const { curve, x, y } = pointerIn(event);
    if (curve && drag) showBrush(drag.x, x);
    else if (!aim?.held && frame && (curve || aim)) aimAt(curve?.pointNear(x, y));
  });
  on("pointerup", (event) => {
    const { curve, x, y } = pointerIn(event);
    if (curve && drag && Math.abs(x - drag.x) >= LEAST_DRAG_PX) zoomTo(Math.min(x, drag.x), Math.max(x, drag.x));
    else if (curve && drag) {
      const near = curve.pointNear(x, y);
      aimAt(near && { ...near, held: !aim?.held || event.pointerType === "touch" });
    }
    endDrag();
  });
  on("pointercancel", endDrag);
  on("pointerleave", () => aim && !aim.held && aimAt(null));
  on("dblclick", (event) => pointerIn(event).curve && change({ from: null, to: null }));
  on("keydown", onKey);
  controls.x.onchange = () => changeAxis(controls.x.value);
  controls.smooth.oninput = () => change({ smooth: Number(controls.smooth.value) || null });
  controls.log.onchange = () => change({ log: Number(controls.log.checked) });
  controls.logy.onchange = () => change({ logy: controls.logy.checked ? 1 : null });
  controls.in.onclick = () => frame && zoomBy(2);
  controls.out.onclick = () => frame && zoomBy(1 / 2);
  controls.reset.onclick = () => change({ from: null, to: null });
}

function followPage() {
  if (dashboard !== document.getElementById("dashboard")) {
    dashboard = document.getElementById("dashboard");
    controls = dashboard?.querySelector("form").elements;
    drawnFor = null;
    if (dashboard) listen();
  }
  if (!dashboard) return;
  const runs = [...main.querySelectorAll(SHOWN_RUNS)].map(({ dataset }) => [dataset.curves, dataset.name, dataset.slot]);
  const state = JSON.stringify([dashboard.clientWidth, runs.sort()]);
  if (state !== drawnFor) redraw();
  drawnFor = state;
}

for (const type of ["DOMContentLoaded", "resize", "refreshed", "chosen"]) addEventListener(type, followPage);
