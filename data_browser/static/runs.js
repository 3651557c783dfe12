// The table of runs: which are drawn and in what colour, and the order of its rows. The page's address holds all three.
// It names a run as NAME:KEY, so that a link means the same runs after any later launch.
"use strict";

const formerSlots = new Map(); // a run's label -> its colour, which it gets back when it is ticked again
let isFollowing = !setting("run") && !setting("chosen"); // until a choice is made, new runs join as they start

const rowsOf = (part) => [...part.querySelectorAll("tr[data-label]")];

// The chosen rows, each with its colour's slot.
function choiceIn(rows) {
  const query = new URLSearchParams(location.search);
  const slots = (query.get("colors") ?? "").split("-").map((slot) => Number.parseInt(slot));
  const choice = new Map();
  query.getAll("run").forEach((label, index) => {
    const row = rows.find(({ dataset }) => JSON.parse(dataset.names).includes(label));
    if (row && !choice.has(row)) choose(choice, row, slots[index]);
  });
  if (isFollowing) for (const row of rows) if ("first" in row.dataset && !choice.has(row)) choose(choice, row);
  return choice;
}

function choose(choice, row, wanted = formerSlots.get(row.dataset.label)) {
  const taken = new Set(choice.values());
  let slot = wanted >= 0 && !taken.has(wanted) ? wanted : 0;
  while (taken.has(slot)) slot++;
  choice.set(row, slot);
  formerSlots.set(row.dataset.label, slot);
}

function showChoice(part, choice) {
  const rows = rowsOf(part);
  remember({ chosen: 1, run: [...choice.keys()].map((row) => row.dataset.label), colors: [...choice.values()].join("-") || null });
  const only = setting("only") === "1";
  const tick = (box, checked) => Object.assign(box, { checked, defaultChecked: checked });
  for (const row of rows) {
    tick(row.querySelector("input"), choice.has(row)).style.accentColor = choice.has(row) ? colorOf(choice.get(row)) : "";
    row.toggleAttribute("data-off", !choice.has(row));
    row.dataset.slot = choice.get(row) ?? "";
    row.hidden = only && !choice.has(row);
  }
  tick(part.querySelector("[name=only]"), only);
  const listed = rows.filter((row) => !row.hidden);
  for (const heading of part.querySelectorAll("th.setting")) {
    const cellOf = (row) => row.cells[heading.cellIndex];
    heading.hidden = only && new Set(listed.map((row) => cellOf(row).dataset.value)).size < 2;
    for (const row of rows) cellOf(row).hidden = heading.hidden;
  }
}

// `sort` is a column's name, with a minus in front to descend. Empty cells come last either way.
function showOrder(part) {
  const [, minus, name] = setting("sort").match(/^(-?)(.*)$/s);
  const headings = [...part.querySelectorAll("th[data-column]")];
  const heading = headings.find((each) => each.dataset.column === name);
  for (const each of headings) each.ariaSort = each !== heading ? null : minus ? "descending" : "ascending";
  if (!heading) return;
  const valueOf = (row) => JSON.parse(row.cells[heading.cellIndex].dataset.value);
  const compare = (one, other) => {
    if (one === null || other === null) return (one === null) - (other === null);
    const order = typeof one === "number" && typeof other === "number" ? one - other : String(one).localeCompare(other, "en", { numeric: true });
    return minus ? -order : order;
  };
  part.querySelector("tbody").append(...rowsOf(part).sort((one, other) => compare(valueOf(one), valueOf(other))));
}

function arrange(part) {
  if (part?.id !== "table") return;
  showOrder(part);
  showChoice(part, choiceIn(rowsOf(part)));
}

function changeChoice(edit) {
  const part = document.getElementById("table");
  const choice = choiceIn(rowsOf(part));
  isFollowing = false;
  edit(choice, rowsOf(part));
  showChoice(part, choice);
  dispatchEvent(new Event("chosen"));
}

main.addEventListener("change", ({ target }) => {
  const row = target.closest("tr[data-label]");
  if (row) changeChoice((choice) => (target.checked ? choose(choice, row) : choice.delete(row)));
  if (target.name === "only") changeChoice(() => remember({ only: target.checked ? 1 : null }));
});
main.addEventListener("click", ({ target }) => {
  const column = target.closest("th[data-column] button")?.parentElement.dataset.column;
  if (column) {
    remember({ sort: setting("sort") === column ? `-${column}` : column });
    showOrder(document.getElementById("table"));
  }
  if (target.name === "none") changeChoice((choice) => choice.clear());
  if (target.name === "all") changeChoice((choice, rows) => rows.forEach((row) => choice.has(row) || choose(choice, row)));
});
addEventListener("arriving", (event) => arrange(event.detail));
arrange(document.getElementById("table"));
