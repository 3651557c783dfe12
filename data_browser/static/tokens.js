// Gives a token's id to those who cannot point at it: a tap chooses a token, and so do the arrow keys.
"use strict";

for (const block of document.querySelectorAll("pre.tokens")) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const tokens = [...block.querySelectorAll("span[title]")];
  const readout = make("span", { role: "status" });
  const everyId = make("input", { type: "checkbox", onchange: () => block.classList.toggle("with-ids", everyId.checked) });
  const [bar, label, frame] = [make("div", { className: "token-bar" }), make("label"), make("div")];
  let chosen = -1;

  const choose = (index) => {
    tokens[chosen]?.classList.remove("chosen");
    chosen = Math.max(0, Math.min(index, tokens.length - 1));
    const token = tokens[chosen];
    token.classList.add("chosen");
    readout.textContent = `${JSON.stringify(token.textContent)} has the id${token.title.includes("+") ? "s" : ""} ${token.title}`;
    return token;
  };

  // The first token of the next line, or the last of the line before.
  const acrossLines = (by) => {
    const top = (index) => tokens[index].getBoundingClientRect().top;
    let index = Math.max(chosen, 0);
    const from = top(index);
    while (tokens[index + by] && top(index) === from) index += by;
    return index;
  };

  const moves = {
    ArrowRight: () => chosen + 1,
    ArrowLeft: () => chosen - 1,
    ArrowDown: () => acrossLines(1),
    ArrowUp: () => acrossLines(-1),
    Home: () => 0,
    End: () => tokens.length - 1,
  };

  if (!tokens.length) continue;
  label.append(everyId, "Show every id");
  bar.append(readout, label);
  block.replaceWith(frame);
  frame.append(block, bar);
  Object.assign(block, { tabIndex: 0, role: "application", ariaLabel: "Tokens. The arrow keys read their ids." });
  block.addEventListener("click", (event) => {
    const token = event.target.closest("span[title]");
    if (token) choose(tokens.indexOf(token));
  });
  block.addEventListener("focus", () => chosen < 0 && choose(0));
  block.addEventListener("keydown", (event) => {
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    choose(moves[event.key]()).scrollIntoView({ block: "nearest" });
  });
}
