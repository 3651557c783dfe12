// Conveniences for the table of documents and for a document's page. Both work without them.
"use strict";

{
  const main = document.querySelector("main");
  const narrow = matchMedia("(max-width: 860px)").matches;

  // On a phone the filters would push the first match off the screen.
  if (narrow) main.querySelector(".finder details")?.removeAttribute("open");

  main.addEventListener("change", (event) => event.target.matches(".finder select") && event.target.form.requestSubmit());
  main.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
  });
  main.addEventListener("click", (event) => {
    if (getSelection().isCollapsed) event.target.closest(".documents .own")?.closest("tr").querySelector("th a").click();
  });

  for (const pane of main.querySelectorAll(".pair .reading")) {
    pane.scrollTop = (pane.querySelector(".shared, .differs")?.offsetTop ?? 0) - pane.clientHeight / 4;
  }

  const bar = main.querySelector(".matches");
  const marks = [...main.querySelectorAll(".reading mark")];
  let current = 0;

  const show = (index) => {
    marks[current].classList.remove("current");
    current = (index + marks.length) % marks.length;
    marks[current].classList.add("current");
    const { top, bottom } = marks[current].getBoundingClientRect();
    const hidden = top < bar.offsetHeight || bottom > innerHeight || bar.closest(".pair");
    if (hidden) marks[current].scrollIntoView({ block: "center" });
    bar.querySelector(".place").textContent = `${current + 1} of ${marks.length}`;
  };

  if (bar && marks.length) {
    const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
    const step = (label, arrow, by) => make("button", { textContent: arrow, ariaLabel: label, onclick: () => show(current + by) });
    const place = make("span", { className: "place soft", hidden: marks.length === 1 });
    bar.append(...(marks.length > 1 ? [step("Previous match", "↑", -1), step("Next match", "↓", 1)] : []), place);
    if (!location.hash) show(0);
  }
}
