// The file viewer's search: steps through the matches on the page, and goes on by itself while it has found none.
"use strict";

(() => {
  // A match among tokens is a mark in each of them, and counts once.
  const continues = (mark) => mark.closest(".tokens") && mark.parentElement.previousElementSibling?.querySelector("mark");
  const marks = [...document.querySelectorAll("#panes mark")].filter((mark) => !continues(mark));
  const bar = document.getElementById("matches");
  let current = 0;

  function show(index, block) {
    marks[current].classList.remove("current");
    current = (index + marks.length) % marks.length;
    marks[current].classList.add("current");
    marks[current].scrollIntoView({ block, inline: "nearest" });
    bar.firstElementChild.textContent = `${current + 1} of ${marks.length} on this page`;
  }

  if (marks.length) {
    const { top, bottom } = marks[0].getBoundingClientRect();
    show(0, top >= 0 && bottom < innerHeight * 0.9 ? "nearest" : "center");
    bar.hidden = marks.length === 1;
    for (const button of bar.querySelectorAll("button")) {
      button.addEventListener("click", () => show(current + Number(button.value), "center"));
    }
  }

  const further = document.querySelector("[data-go-on]");
  if (further) location.replace(further.href);
})();
