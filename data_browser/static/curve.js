// One chart of the dashboard. Vega draws its axes and lines, and the crosshair, the legend and the links are HTML.
"use strict";

const PLOT = { left: 54, right: 12, top: 8, bottom: 40, height: 190 };
const MOST_NAMED = 12;
const MOST_DOTS = 60;
const BLOWN_UP = 2; // times the highest value of the sound runs
const JOINS = { midtrain: "Midtraining", fork: "Fork", cooldown: "Cooldown", ramp: "Larger batch" };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The first colours are in dashboard.css. Later ones go round the wheel by the golden angle, which keeps them apart.
const colorOf = (slot) => (slot < 10 ? `var(--series-${slot})` : `oklch(64% 0.14 ${Math.round(slot * 137.5) % 360})`);

function swatch(color) {
  const dot = element("i", { className: "swatch" });
  dot.style.background = color;
  return dot;
}

const whole = (number) => Math.round(number).toLocaleString("en");
const figureText = (value) => (Math.abs(value) >= 1e4 ? whole(value) : String(Number(value.toPrecision(5))));

function curveSpec(frame, logY) {
  const ink = "#6b7686"; // browser.css gives it the page's own grey
  const y = { scale: "y", field: "value" };
  const look = { domain: false, ticks: false, grid: true, gridColor: "#8892a0", gridOpacity: 0.18, labelColor: ink, labelFontSize: 11, labelPadding: 6, labelOverlap: true };
  const labels = (text) => ({ labels: { update: { text: { signal: text } } } });
  const rule = { x: { field: "x" }, y: { value: 0 } };
  return {
    width: frame.width,
    height: PLOT.height,
    padding: { left: PLOT.left, right: PLOT.right, top: PLOT.top, bottom: PLOT.bottom },
    autosize: "none",
    config: { axis: look },
    signals: [{ name: "xs", value: [1, 2] }, { name: "ys", value: [1, 2] }],
    data: [{ name: "lines" }, { name: "dots" }, { name: "joins" }],
    scales: [
      { name: "x", type: frame.log ? "log" : "linear", domain: { signal: "xs" }, range: "width", zero: false },
      { name: "y", type: logY ? "log" : "linear", domain: { signal: "ys" }, range: "height", zero: false },
    ],
    axes: [
      { scale: "x", orient: "bottom", title: frame.title, titleColor: ink, titleFontWeight: "normal", titleY: 24, format: frame.format, values: frame.ticks, tickCount: Math.ceil(frame.width / 110), tickMinStep: frame.leastTick, labelSeparation: 10, labelBound: PLOT.right, encode: labels("replace(replace(datum.label, 'G', 'B'), '+', '')") },
      { scale: "y", orient: "left", tickCount: 5, encode: labels("format(datum.value, abs(datum.value) >= 1e4 ? '.4~s' : datum.value && abs(datum.value) < 1e-3 ? '.2~e' : '.5~g')") },
    ],
    marks: [
      { type: "rule", from: { data: "joins" }, encode: { update: { ...rule, y2: { signal: "height" }, stroke: { value: ink }, strokeDash: { value: [3, 4] } } } },
      { type: "text", from: { data: "joins" }, encode: { update: { ...rule, text: { field: "text" }, dx: { value: -4 }, align: { value: "right" }, baseline: { value: "top" }, fill: { value: ink } } } },
      {
        type: "group",
        clip: true,
        encode: { update: { width: { signal: "width" }, height: { signal: "height" } } },
        from: { facet: { name: "line", data: "lines", field: "points" } },
        marks: [{ type: "line", aria: false, from: { data: "line" }, encode: { update: { x: { field: "x" }, y, stroke: { signal: "parent.color" }, strokeOpacity: { signal: "parent.opacity" }, strokeWidth: { signal: "parent.weight" }, strokeJoin: { value: "round" } } } }],
      },
      { type: "symbol", aria: false, from: { data: "dots" }, encode: { update: { x: { field: "x" }, y, fill: { field: "color" }, size: { value: 26 } } } },
    ],
  };
}

class Curve {
  constructor({ chart, title, about }) {
    const parts = ["drawing", "marks", "brush", "crosshair", "readout"];
    for (const name of parts) this[name] = element("div", { className: name });
    this.figure = element("figure", { className: "chart curve", tabIndex: 0, ariaLabel: title }, ...parts.map((name) => this[name]));
    this.legend = element("p", { className: "legend" });
    this.section = element("section", {}, element("h2", {}, title), element("p", { className: "soft" }, about), this.figure, this.legend);
    this.section.dataset.chart = chart;
    this.lines = [];
  }

  // `frame` is the x axis, which all charts share. A line has its `run`, `name`, `color` and `series`.
  async draw(lines, frame, { smoothing, logY }) {
    const shows = (value) => !logY || value > 0;
    const inView = (point) => point.x > -0.5 && point.x < frame.width + 0.5;
    const shown = lines.map((line) => {
      const { run, series } = line;
      const pixelOf = (step) => frame.pixelOf(placeOf(run.curves, frame.axis, step));
      const columns = inColumns(inDetail(series, run.tiles), run.first, run.last, pixelOf, shows);
      const points = extremes(columns);
      const mean = smoothing && !series.dots && series.column !== "lr" && columns.length > 2 ? smoothed(columns, smoothing) : null;
      return { ...line, pixelOf, points, mean, visible: points.filter(inView) };
    });
    const paths = (points, color, opacity, weight) => ({ points: points.map(({ x, value }) => ({ x, value })), color, opacity, weight });
    const joins = new Set(lines.map((line) => line.run)).size === 1 ? lines[0].run.curves.joins : [];

    const shape = JSON.stringify([frame.width, frame.log, frame.title, frame.ticks, logY]);
    if (shape !== this.shape) {
      this.embedded?.finalize();
      this.embedded = await window.vegaEmbed(this.drawing, curveSpec(frame, logY), { ...EMBEDDING, mode: "vega", tooltip: false, hover: false });
      this.shape = shape;
    }
    const { view } = this.embedded;
    const [low, high] = valueRange(shown, logY);
    view.signal("xs", frame.domain.map((place) => place / frame.unit)).signal("ys", [low, high]);
    view.data("lines", [
      ...shown.map((line) => paths(line.points, line.color, line.mean ? 0.3 : 1, line.series.dots ? 1.8 : 1.2)),
      ...shown.filter((line) => line.mean).map((line) => paths(line.mean, line.color, 1, 2)),
    ]);
    const dotted = shown.filter(({ series, points, visible }) => (series.dots || points.length < 3) && visible.length <= MOST_DOTS);
    const dots = dotted.flatMap((line) => line.visible.map(({ x, value }) => ({ x, value, color: line.color })));
    view.data("dots", dots.filter(({ value }) => low <= value && value <= high));
    view.data("joins", joins.map((join) => ({ x: shown[0].pixelOf(join.step), text: JOINS[join.kind] })).filter(inView));
    await view.runAsync();

    this.lines = shown;
    this.marks.replaceChildren(...shown.filter((line) => line.series.column === "loss").flatMap((line) => this.spikeLinks(line, inView)));
    for (const line of shown) line.reading = element("b", {}, readingOf(line, null));
    const wrappable = (name) => name.split(/(?<=\/)/).flatMap((piece) => [piece, element("wbr")]);
    const entry = (line) => element("span", {}, swatch(line.color), element("span", {}, ...(line.name ? wrappable(line.name) : [])), line.reading);
    this.legend.replaceChildren(...(shown.length <= MOST_NAMED ? shown.map(entry) : []));
  }

  yOf(value) {
    return Math.max(this.embedded.view.scale("y")(value), 0);
  }

  spikeLinks(line, inView) {
    return line.run.curves.spikes.map((spike) => ({ ...spike, x: line.pixelOf(spike.step) })).filter(inView).map((spike) => {
      const label = `The batch behind the spike at update ${whole(spike.step)} of ${line.run.name}`;
      const link = element("a", { className: "spike", href: spike.batch, title: label, ariaLabel: label });
      Object.assign(link.style, { left: `${PLOT.left + spike.x}px`, top: `${PLOT.top + this.yOf(spike.loss)}px` });
      return link;
    });
  }

  // The drawn point that a pointer means. Height counts for little, but enough to catch the tip of a spike.
  pointNear(x, y) {
    let best = null;
    for (const line of this.lines) {
      for (const point of line.visible) {
        const distance = Math.abs(point.x - x) + Math.abs(this.yOf(point.value) - y) / 8;
        if (!best || distance < best.distance) best = { curve: this, line, point, distance };
      }
    }
    return best;
  }

  // Shows where `aim` is, which may be a point of another chart. The legend gives each line's value there, or its last.
  showAim(aim, width) {
    this.figure.classList.toggle("aimed", Boolean(aim));
    for (const line of this.lines) line.reading.textContent = readingOf(line, aim);
    const own = aim?.curve === this;
    this.readout.ariaLive = own && aim.held ? "polite" : "off";
    this.readout.classList.toggle("held", Boolean(own && aim.held));
    this.readout.replaceChildren();
    if (!aim) return;
    const { line, point } = aim;
    const x = PLOT.left + point.x;
    this.crosshair.style.left = `${x}px`;
    if (!own) return;
    const value = element("div", {}, swatch(line.color), line.name, element("b", {}, figureText(point.value)));
    this.readout.append(element("p", {}, `Update ${whole(point.step)}`), value, batchLine(aim));
    const box = this.readout.offsetWidth;
    this.readout.style.left = `${Math.max(x + 14 + box <= PLOT.left + width + PLOT.right ? x + 14 : x - 14 - box, 0)}px`;
  }

  remove() {
    this.embedded?.finalize();
    this.section.remove();
  }
}

// The value is marked as approximate if it is that of a neighbouring update.
function readingOf({ run, series, points }, aim) {
  if (!aim) return figureText(series.values.at(-1));
  const { x, step } = aim.point;
  if (!points.length || x < points[0].x - 20 || x > points.at(-1).x + 20) return "";
  const point = points.reduce((best, each) => (Math.abs(each.x - x) < Math.abs(best.x - x) ? each : best));
  const isExact = run === aim.line.run ? point.step === step : Math.abs(point.x - x) < 1e-6;
  return (isExact ? "" : "≈ ") + figureText(point.value);
}

// A published site has only the batches of the highest spikes.
function batchOf({ line, point }) {
  const { batch, spikes } = line.run.curves;
  return batch && point.step ? `${batch}&step=${point.step}` : spikes.find((spike) => spike.step === point.step)?.batch;
}

function batchLine(aim) {
  const href = batchOf(aim);
  if (!href) return "";
  return element("p", {}, aim.held ? element("a", { href }, "Open this update's batch") : "Click for its batch");
}

// What the y axis must hold. Beside sound runs, one that blew up is cut off, or it would flatten them.
function valueRange(lines, log) {
  const values = (some) => some.flatMap((line) => (line.visible.length > 1 ? line.visible : line.points).map((point) => point.value));
  const sound = values(lines.filter((line) => !line.run.curves.diverged || line.series.column === "lr"));
  const ceiling = sound.length ? BLOWN_UP * sound.reduce((most, value) => Math.max(most, Math.abs(value)), 0) : Infinity;
  const all = values(lines).filter((value) => Math.abs(value) <= ceiling).map((value) => (log ? Math.log(value) : value));
  const [low, high] = all.length ? [all.reduce((a, b) => Math.min(a, b)), all.reduce((a, b) => Math.max(a, b))] : [0, 1];
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.05 || 0.5;
  return [log || low < 0 ? low - margin : Math.max(low - margin, -margin / 20), high + margin].map((value) => (log ? Math.exp(value) : value));
}
