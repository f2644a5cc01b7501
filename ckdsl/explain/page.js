// A click marks everything that comes from one line of source, and brings that line into view in both panes.
function reveal(pane, selector) {
  const line = pane.querySelector(selector);
  if (line) pane.scrollTop = line.offsetTop - pane.clientHeight / 4;
}

document.addEventListener("click", (event) => {
  const key = event.target.closest("[data-line]")?.dataset.line;
  if (key === undefined) return;
  for (const element of document.querySelectorAll("[data-line]")) {
    element.classList.toggle("marked", element.dataset.line === key);
  }
  for (const pane of document.querySelectorAll(".pane")) {
    if (!pane.contains(event.target)) reveal(pane, ".marked");
  }
});

for (const pane of document.querySelectorAll(".pane + .pane")) reveal(pane, "[data-line]");
