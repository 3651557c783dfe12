// Pages are complete as they come from the server. This draws their charts, and keeps a live page up to date.
"use strict";

const REFRESH_MS = 2000;
const NARROW_PX = 420;
const LETTER_PX = 7;
const LEGEND_GAP_PX = 40;
const SCROLLERS = ".scroll, pre";
const CONTROLS = "a, button, summary, input, [tabindex]";
// `ast` interprets Vega's expressions, and the styles are in browser.css: the policy allows no eval or inline style.
const EMBEDDING = { ast: true, renderer: "svg", actions: false, defaultStyle: false };

const main = document.querySelector("main");
const connection = document.getElementById("connection");
const sources = new WeakMap(); // a part of the page -> its HTML as the server sent it
const charts = new Map(); // a figure -> its Vega view and the width that it was drawn for
let vegaLoaded;

function loadVega() {
  vegaLoaded ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "static/vega.js", onload: resolve });
    script.onerror = () => {
      vegaLoaded = undefined;
      reject(new Error("the chart library did not load"));
    };
    document.head.append(script);
  });
  return vegaLoaded;
}

// Runs may be many, and their names long. Once colours repeat, only the tooltips can tell them apart.
function fitLegend(spec, width) {
  const names = [...new Set(spec.data.values.map((row) => row.series))];
  const color = spec.encoding.color;
  if (names.length > color.scale.range.length) color.legend = null;
  const entry = LEGEND_GAP_PX + LETTER_PX * Math.max(...names.map((name) => name.length));
  spec.config.legend.columns = Math.max(1, Math.min(spec.config.legend.columns, Math.floor(width / entry)));
  if (color.legend) color.legend.labelLimit = width - 2 * LEGEND_GAP_PX;
}

async function drawChart(figure) {
  const width = figure.clientWidth;
  if (charts.get(figure)?.width === width) return;
  const chart = { width, view: charts.get(figure)?.view };
  charts.set(figure, chart);
  const spec = { ...JSON.parse(figure.dataset.spec), width, background: "transparent", padding: 2 };
  spec.autosize = { type: "fit-x", contains: "padding" };
  spec.config.font = getComputedStyle(figure).fontFamily;
  spec.config.legend.columns = width < NARROW_PX ? 2 : 4;
  if (spec.data) fitLegend(spec, width);
  try {
    await loadVega();
    chart.view?.finalize();
    chart.view = await window.vegaEmbed(figure, spec, { ...EMBEDDING, mode: "vega-lite", tooltip: { disableDefaultStyle: true } });
  } catch (error) {
    figure.textContent = `This chart could not be drawn: ${error.message}`;
  }
}

function drawCharts() {
  for (const [figure, chart] of charts) {
    if (!figure.isConnected) {
      chart.view?.finalize();
      charts.delete(figure);
    }
  }
  return Promise.all([...main.querySelectorAll(".chart[data-spec]")].map(drawChart));
}

// Settings live in the page's address, so that a link shares them. An empty value takes one out.
const setting = (name) => new URLSearchParams(location.search).get(name) ?? "";

function remember(values) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const each of [value ?? []].flat()) query.append(name, each);
  }
  query.sort();
  const search = `?${String(query).replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
  if (search !== location.search) history.replaceState(null, "", search + location.hash);
}

function prepare(part) {
  if (main.hasAttribute("data-live")) sources.set(part, part.outerHTML);
  for (const time of part.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

function showEnds(part) {
  for (const log of part.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
  for (const graph of part.querySelectorAll(".graph:not(.tiles)")) {
    graph.scrollLeft = (graph.scrollWidth - graph.clientWidth) / 2;
  }
}

// The reader keeps their place: scroll positions, open details and the focus.
function replacePart(old, fresh) {
  const all = (part, selector) => [...part.querySelectorAll(selector)];
  const pairs = (selector) => {
    const others = all(fresh, selector);
    return all(old, selector).map((each, index) => [each, others[index]]).filter(([, other]) => other);
  };
  const scrolled = pairs(SCROLLERS).map(([before, after]) => {
    const following = before.matches(".log") && before.scrollHeight - before.scrollTop - before.clientHeight < 20;
    return [after, before.scrollLeft, following ? Number.MAX_SAFE_INTEGER : before.scrollTop];
  });
  for (const [before, after] of pairs("details")) after.open = before.open;
  for (const [before, after] of pairs(".chart")) {
    if (before.dataset.spec === after.dataset.spec) after.replaceWith(before);
    else after.replaceChildren(...before.childNodes); // the old drawing stays until the new one is ready
  }
  const active = document.activeElement;
  const href = active.getAttribute("href");
  const twin = old.contains(active) && href && all(fresh, "a").find((link) => link.getAttribute("href") === href);
  const focus = twin || pairs(CONTROLS).find(([before]) => before === active)?.[1];
  old.replaceWith(fresh);
  showEnds(fresh);
  for (const [scroller, left, top] of scrolled) scroller.scrollTo(left, Math.min(top, scroller.scrollHeight));
  focus?.focus({ preventScroll: true });
}

function isInUse(part) {
  const selection = getSelection();
  const edited = (input) => (input.type === "checkbox" ? input.checked !== input.defaultChecked : input.value !== input.defaultValue);
  return [...part.querySelectorAll("input")].some(edited) || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

// A part with `data-keep` is left to its own script. Other scripts hear of each part that is "arriving".
function update(freshMain) {
  const parts = [...freshMain.children];
  const find = (id) => [...main.children].find((part) => part.id === id);
  for (const old of [...main.children]) if (!parts.some((part) => part.id === old.id)) old.remove();
  parts.forEach((fresh, index) => {
    const old = find(fresh.id);
    if (old && ("keep" in old.dataset || sources.get(old) === fresh.outerHTML || isInUse(old))) return;
    prepare(fresh);
    dispatchEvent(new CustomEvent("arriving", { detail: fresh }));
    if (old) replacePart(old, fresh);
    else main.insertBefore(fresh, main.children[index] ?? null);
  });
  main.toggleAttribute("data-live", freshMain.hasAttribute("data-live"));
}

function say(text, state) {
  if (connection.textContent !== text) connection.textContent = text;
  connection.dataset.state = state;
}

async function refresh() {
  const began = performance.now();
  try {
    const response = await fetch(location.href);
    if (!response.ok) throw new Error(response.statusText);
    update(new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main"));
    say("Live", "running");
    dispatchEvent(new Event("refreshed"));
    await drawCharts();
  } catch {
    say("Not updating. Trying again…", "failed");
  }
  return performance.now() - began;
}

async function follow() {
  let took = 0;
  say("Live", "running");
  while (main.hasAttribute("data-live")) {
    // A page that is slow to make is asked for less often.
    await new Promise((resolve) => setTimeout(resolve, Math.max(REFRESH_MS, Math.min(3 * took, 60000))));
    if (!document.hidden) took = await refresh();
  }
  say("", "");
}

function traceEdges(event) {
  const graph = event.target.closest?.(".graph");
  if (!graph) return;
  const name = event.target.closest("[data-step]")?.dataset.step;
  for (const edge of graph.querySelectorAll("path")) {
    edge.classList.toggle("traced", edge.dataset.from === name || edge.dataset.to === name);
  }
}

main.addEventListener("mouseover", traceEdges);
main.addEventListener("focusin", traceEdges);
main.addEventListener("submit", () => say("Loading…", "queued"));
main.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([download], [href*='#'], [rel])");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) say("Loading…", "queued");
});
addEventListener("pageshow", (event) => event.persisted && say("", ""));
addEventListener("resize", drawCharts);

for (const part of main.children) prepare(part);
showEnds(main);
drawCharts();
follow();
