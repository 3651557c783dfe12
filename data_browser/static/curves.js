// The arithmetic of the dashboard: loading a run's curves (see curves.py), and reducing a line to what a chart can show.
"use strict";

const COLUMN_PX = 2;
const WIDEST_SMOOTHING_PX = 60; // to each side
const MOST_TILES = 6; // a wider view is drawn from the outline
const KEPT_FILES = 200;

const dataFiles = new Map(); // a URL -> the promise of its data, least recently used first

function loadData(url) {
  const loading = dataFiles.get(url) ?? new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: url });
    script.onload = script.onerror = () => {
      script.remove();
      if (script.data) return resolve(script.data);
      dataFiles.delete(url);
      reject(new Error("its curves did not load"));
    };
    document.head.append(script);
  });
  dataFiles.delete(url);
  dataFiles.set(url, loading);
  if (dataFiles.size > KEPT_FILES) dataFiles.delete(dataFiles.keys().next().value);
  return loading;
}

// The index of the first of some sorted numbers that is not below `value`.
function firstFrom(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Reads a value off straight lines through the points (xs, ys), which go on beyond both ends.
function interpolate(xs, ys, x) {
  const right = Math.min(Math.max(firstFrom(xs, x), 1), xs.length - 1);
  const share = (x - xs[right - 1]) / (xs[right] - xs[right - 1]);
  return Number.isFinite(share) ? ys[right - 1] + share * (ys[right] - ys[right - 1]) : 0;
}

const placeOf = (curves, axis, step) => interpolate(...curves.axes[axis], step);
const stepAt = (curves, axis, place) => interpolate(...curves.axes[axis].toReversed(), place);

// Every update between two steps, in tiles. There are none if the run is short, or the view is wide.
function loadTiles(curves, first, last) {
  const tiles = curves.tiles.filter((tile) => tile.last >= first - 1 && tile.first <= last + 1);
  return Promise.all(tiles.length > MOST_TILES ? [] : tiles.map((tile) => loadData(tile.url)));
}

function inDetail(series, tiles) {
  if (!series.column || !tiles.length) return series;
  const [steps, values] = [[], []];
  for (const tile of tiles) {
    tile.values[series.column]?.forEach((value, index) => {
      if (value === null) return;
      steps.push(tile.steps[index]);
      values.push(value);
    });
  }
  return { steps, values };
}

// A line between two steps, with a point beyond each end, in narrow columns of pixels. A column keeps its lowest point
// and its highest, so no spike is lost. `pixelOf` places a step, and `shows` says whether the y axis can hold a value.
function inColumns({ steps, values, means = values }, first, last, pixelOf, shows) {
  const columns = [];
  const end = Math.min(firstFrom(steps, last) + 1, steps.length);
  for (let index = Math.max(firstFrom(steps, first) - 1, 0); index < end; index++) {
    const point = { step: steps[index], value: values[index], x: pixelOf(steps[index]) };
    if (!Number.isFinite(point.x) || !shows(point.value)) continue;
    const number = Math.floor(point.x / COLUMN_PX);
    if (columns.at(-1)?.number !== number) columns.push({ number, x: point.x, low: point, high: point, sum: 0, count: 0 });
    const column = columns.at(-1);
    if (point.value < column.low.value) column.low = point;
    if (point.value >= column.high.value) column.high = point;
    column.sum += means[index];
    column.count++;
  }
  return columns;
}

function extremes(columns) {
  return columns.flatMap(({ low, high }) => (low === high ? [low] : low.step < high.step ? [low, high] : [high, low]));
}

// The mean about each column. The window narrows at the left edge, where a loss falls so fast that a lopsided one would lie.
function smoothed(columns, strength) {
  const xs = columns.map((column) => column.x);
  const sums = [0];
  for (const column of columns) sums.push(sums.at(-1) + column.sum / column.count);
  return xs.map((x) => {
    const reach = Math.min(strength * WIDEST_SMOOTHING_PX, x - xs[0]) + 1e-6;
    const [from, to] = [firstFrom(xs, x - reach), firstFrom(xs, x + reach)];
    return { x, value: (sums[to] - sums[from]) / (to - from) };
  });
}
